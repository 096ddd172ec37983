/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * A reserve of zeroed huge pages per NUMA node, leased to user space.
 *
 *              take            give back           last reference
 *       free -------> leased -----------> pinned ----------------> dirty
 *        ^                                                          |
 *        +------------------------- scrub --------------------------+
 *
 * free    zeroed, and ready to be taken
 * leased  part of a lease, which is a file that a process can map
 * pinned  given back, but a driver or I/O may still refer to it
 * dirty   no longer in use, and waiting for a scrubber (a worker) to zero it
 *
 * A page joins the reserve dirty and leaves it dirty or free. The reserve keeps
 * one reference to it throughout. Any other reference comes from a mapping, a
 * pin or I/O.
 *
 * Lock order:
 *   node->resize_lock -> reserve->lock
 *   lease->lock -> folio lock, i_mmap_rwsem
 * No other lock is taken with reserve->names_lock held.
 * A fault takes only the xarray's lock and the folio's.
 */
#ifndef PINNED_INTERNAL_H
#define PINNED_INTERNAL_H

#undef pr_fmt
#define pr_fmt(fmt) "pinned: " fmt

#include <linux/hashtable.h>
#include <linux/list.h>
#include <linux/mm.h>
#include <linux/mutex.h>
#include <linux/nodemask.h>
#include <linux/workqueue.h>

#include "compat.h"
#include "pinned_uapi.h"

#define PINNED_SHIFT 21
#define PINNED_ORDER (PINNED_SHIFT - PAGE_SHIFT)
#define PINNED_UNLIMITED ULONG_MAX

/* More scrubbers than this would only compete for the node's memory bandwidth. */
#define PINNED_MAX_SCRUBBERS 8

static_assert(BIT_ULL(PINNED_SHIFT) == PINNED_PAGE_SIZE);
static_assert(BITS_PER_LONG == 64);

/* Every count below is in pages of PINNED_PAGE_SIZE. */
static inline u64 pinned_bytes(unsigned long pages)
{
	return (u64)pages << PINNED_SHIFT;
}

struct pinned_page {
	struct list_head link;
	struct folio *folio;
	struct pinned_node *node;
	struct pinned_owner *owner; /* while leased or pinned */
	struct pinned_user *user; /* kept until zeroed: dirty pages count against the quota */
	unsigned long pinned_at; /* jiffies */
	bool stuck; /* pinned for longer than reserve->wait, so requests no longer wait for it */
};

struct pinned_scrubber {
	struct work_struct work;
	struct pinned_node *node;
	int cpu;
};

struct pinned_node {
	struct pinned_reserve *reserve;
	struct kobject *kobj;
	int id;
	struct mutex resize_lock; /* one grow or shrink at a time */

	unsigned long target; /* the size asked for; the node holds more until a shrink completes */
	unsigned long free, leased, pinned;
	unsigned long dirty; /* on dirty_list, or being zeroed */
	struct list_head free_list, dirty_list;

	unsigned int nr_scrubbers;
	struct pinned_scrubber scrubbers[PINNED_MAX_SCRUBBERS];
};

struct pinned_reserve {
	struct mutex lock; /* protects every list and count, also in nodes, owners and users */
	struct workqueue_struct *wq;
	struct list_head pinned_list;
	struct delayed_work pin_poll;
	struct list_head owners; /* only the owners that have pages */
	struct list_head waiters; /* requests, oldest first */
	struct mutex names_lock; /* protects @names, and writes to owner->named */
	struct list_head names;
	DECLARE_HASHTABLE(users, 8);
	unsigned long user_quota;
	unsigned long wait; /* jiffies that a request waits for returning pages */
	nodemask_t node_mask;
	struct pinned_node *nodes[]; /* by id; NULL outside node_mask */
};

/* All the pages charged to one user ID. The quota applies to these. */
struct pinned_user {
	struct hlist_node link;
	kuid_t uid;
	unsigned long pages; /* leased or pinned */
	unsigned long dirty;
	unsigned long nr_owners;
};

/* Counts the pages of one lease. It outlives the lease until the last of them is unpinned. */
struct pinned_owner {
	struct list_head link;
	struct pinned_reserve *reserve;
	struct pinned_user *user;
	struct pid *creator;
	unsigned long id;
	unsigned long pages;
	unsigned long orphaned_at; /* jiffies when the creator was first seen dying or gone */
	bool orphaned, sealed, closed, named;
	struct {
		unsigned long leased, pinned;
		unsigned long stuck; /* how many of @pinned are stuck */
	} on_node[];
};

struct pinned_name {
	struct list_head link;
	struct file *file; /* a reference to the lease */
	struct pinned_owner *owner;
	kuid_t scope, uid;
	kgid_t gid;
	umode_t mode;
	char text[PINNED_NAME_SIZE];
};

struct pinned_request {
	struct pinned_owner *owner;
	nodemask_t nodes;
	int near; /* nodes are used in order of distance from this one */
	unsigned long count;
	unsigned long available; /* out */
	struct list_head pages; /* out */

	struct list_head link;
	struct pinned_node *awaited; /* set while it waits only for this node's scrubbers */
};

static inline unsigned long pinned_node_held(const struct pinned_node *node)
{
	return node->free + node->leased + node->pinned + node->dirty;
}

/* How many pages an unfinished shrink has yet to free. */
static inline unsigned long pinned_node_surplus(const struct pinned_node *node)
{
	return max(pinned_node_held(node), node->target) - node->target;
}

/* parse.c */
int pinned_parse_size(const char *text, unsigned long *pages);
int pinned_parse_quota(const char *text, unsigned long *pages);
const char *pinned_parse_reserve(const char *text, const nodemask_t *nodes, unsigned long *pages);

/* reserve.c */
struct pinned_reserve *pinned_reserve_create(void);
void pinned_reserve_destroy(struct pinned_reserve *reserve);
int pinned_node_resize(struct pinned_node *node, unsigned long target);
void pinned_node_shed(struct pinned_node *node);
bool pinned_page_is_poisoned(const struct pinned_page *page);
void pinned_page_destroy(struct pinned_page *page);

/* take.c */
int pinned_take(struct pinned_request *req);

/* scrub.c */
void pinned_give_back(struct pinned_reserve *reserve, struct list_head *pages);
void pinned_scrub_queue(struct pinned_page *page);
void pinned_scrub_wait(struct pinned_node *node);
void pinned_scrub_work(struct work_struct *work);
void pinned_pin_poll_work(struct work_struct *work);

/* owner.c */
struct pinned_owner *pinned_owner_create(struct pinned_reserve *reserve, kuid_t uid);
void pinned_owner_close(struct pinned_owner *owner);
void pinned_owner_charge(struct pinned_owner *owner, struct pinned_page *page);
void pinned_owner_mark_pinned(struct pinned_page *page);
void pinned_owner_mark_stuck(struct pinned_page *page);
void pinned_owner_uncharge(struct pinned_page *page);
void pinned_user_uncharge(struct pinned_page *page);
unsigned long pinned_owner_returning(struct pinned_owner *owner, int node_id);

/* names.c */
kuid_t pinned_current_scope(void);
long pinned_name_link(struct pinned_owner *owner, struct file *file,
		      struct pinned_name_args __user *uargs);
long pinned_name_open(struct pinned_reserve *reserve, struct pinned_name_args __user *uargs);
long pinned_name_unlink(struct pinned_reserve *reserve, struct pinned_name_args __user *uargs);

/* lease.c */
long pinned_lease_create(struct pinned_reserve *reserve, struct pinned_lease_args __user *uargs);

/* sysfs.c */
int pinned_sysfs_create(struct pinned_reserve *reserve);
void pinned_sysfs_remove(void);

#endif /* PINNED_INTERNAL_H */
