/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * A reserve of zeroed huge pages per NUMA node, leased to user space.
 *
 *              take            give back           last reference
 *       free -------> leased -----------> pinned ----------------> dirty
 *        ^                                                          |
 *        +------------------------- scrub --------------------------+
 *
 * A page joins the reserve dirty and leaves it dirty or free. The reserve keeps
 * one reference to it throughout; any other is a mapping, a pin or I/O.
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

#include "pinned_uapi.h"

#define PINNED_SHIFT 21
#define PINNED_ORDER (PINNED_SHIFT - PAGE_SHIFT)
#define PINNED_UNLIMITED ULONG_MAX

/* More than this only compete for the node's memory bandwidth. */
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
	struct pinned_user *user; /* until zeroed, so that churn is bounded by the quota too */
	unsigned long pinned_at; /* jiffies */
	bool stuck; /* pinned for longer than a request waits */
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

	unsigned long target;
	unsigned long free, leased, pinned;
	unsigned long dirty; /* on dirty_list, or being zeroed */
	struct list_head free_list, dirty_list;

	unsigned int nr_scrubbers;
	struct pinned_scrubber scrubbers[PINNED_MAX_SCRUBBERS];
};

struct pinned_reserve {
	struct mutex lock; /* every list and count, in nodes, owners and users too */
	struct workqueue_struct *wq;
	struct list_head pinned_list;
	struct delayed_work pin_poll;
	struct list_head owners; /* those that have pages */
	struct list_head waiters; /* requests, oldest first */
	struct mutex names_lock; /* names, and changes to each owner's named */
	struct list_head names;
	DECLARE_HASHTABLE(users, 8);
	unsigned long user_quota;
	unsigned long wait; /* jiffies that a request waits for returning pages */
	nodemask_t node_mask;
	struct pinned_node *nodes[]; /* by id; NULL outside node_mask */
};

/* What the quota applies to. */
struct pinned_user {
	struct hlist_node link;
	kuid_t uid;
	unsigned long pages; /* leased or pinned */
	unsigned long dirty;
	unsigned long nr_owners;
};

/* The account of one lease. It outlives the lease until the last pin drops. */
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
		unsigned long stuck; /* of the pinned */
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
	struct pinned_node *awaited; /* whose scrub is all that it waits for */
};

static inline unsigned long pinned_node_held(const struct pinned_node *node)
{
	return node->free + node->leased + node->pinned + node->dirty;
}

/* What an unfinished shrink has yet to drop. */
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
