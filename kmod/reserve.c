// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The reserve's nodes, and how pages pass between them and the page allocator. */
#include "internal.h"

#include <linux/sched/signal.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/topology.h>
#include <linux/vmstat.h>

/*
 * Reclaims and compacts, but fails rather than call the OOM killer. The pages are
 * not movable, because they will be pinned for a long time.
 */
#define GFP_GROW (GFP_KERNEL | __GFP_RETRY_MAYFAIL | __GFP_NOMEMALLOC | __GFP_NOWARN)

/*
 * If we took the node's last pages, the next process to fault would wake the OOM
 * killer. So leave a sixteenth of the node, but at least 64 MiB and at most 1 GiB,
 * free or in the page cache.
 */
static bool node_has_headroom(int id)
{
	unsigned long total = 0, spare = 0;
	int i;

	for (i = 0; i <= ZONE_NORMAL; i++) {
		struct zone *zone = &NODE_DATA(id)->node_zones[i];
		unsigned long kept = high_wmark_pages(zone) + zone->lowmem_reserve[ZONE_NORMAL];
		unsigned long usable = zone_page_state(zone, NR_FREE_PAGES) +
				       zone_page_state(zone, NR_ZONE_INACTIVE_FILE) +
				       zone_page_state(zone, NR_ZONE_ACTIVE_FILE);

		total += zone_managed_pages(zone);
		spare += usable - min(usable, kept);
	}
	return spare > clamp_t(unsigned long, total / 16, SZ_64M / PAGE_SIZE, SZ_1G / PAGE_SIZE);
}

static struct pinned_page *page_create(struct pinned_node *node)
{
	struct pinned_page *page;

	if (!node_has_headroom(node->id))
		return NULL;
	page = kzalloc(sizeof(*page), GFP_GROW);
	if (!page)
		return NULL;
	page->node = node;
	page->folio = __folio_alloc_node(GFP_GROW | __GFP_THISNODE, PINNED_ORDER, node->id);
	if (!page->folio) {
		kfree(page);
		return NULL;
	}
	return page;
}

/* The kernel marks a page that had a hardware error, but cannot take it out of the reserve. */
bool pinned_page_is_poisoned(const struct pinned_page *page)
{
	long i;

	for (i = 0; i < folio_nr_pages(page->folio); i++)
		if (PageHWPoison(folio_page(page->folio, i)))
			return true;
	return false;
}

void pinned_page_destroy(struct pinned_page *page)
{
	/* Leak a poisoned folio, since the page allocator would hand it out again. */
	if (pinned_page_is_poisoned(page))
		pr_warn("node %d: retiring a huge page with a memory error\n", page->node->id);
	else
		folio_put(page->folio);
	kfree(page);
	cond_resched();
}

static struct pinned_page *node_pop_surplus(struct pinned_node *node)
{
	struct pinned_page *page = NULL;

	mutex_lock(&node->reserve->lock);
	if (!pinned_node_surplus(node))
		goto out;
	/* Dirty ones first, to save zeroing them. */
	if (!list_empty(&node->dirty_list)) {
		page = list_first_entry(&node->dirty_list, struct pinned_page, link);
		node->dirty--;
		pinned_user_uncharge(page);
	} else if (!list_empty(&node->free_list)) {
		page = list_first_entry(&node->free_list, struct pinned_page, link);
		node->free--;
	}
	if (page)
		list_del(&page->link);
out:
	mutex_unlock(&node->reserve->lock);
	return page;
}

/* Returns free and dirty pages to the kernel until the node is down to its target. */
void pinned_node_shed(struct pinned_node *node)
{
	struct pinned_page *page;

	while ((page = node_pop_surplus(node)))
		pinned_page_destroy(page);
}

/* Returns how many pages the node is short of @target. */
static unsigned long node_set_target(struct pinned_node *node, unsigned long target)
{
	unsigned long held;

	mutex_lock(&node->reserve->lock);
	held = pinned_node_held(node);
	/* node_grow() raises the target page by page, so a failed grow keeps what it got. */
	node->target = min(target, held);
	mutex_unlock(&node->reserve->lock);
	return target - min(target, held);
}

static int node_grow(struct pinned_node *node, unsigned long count)
{
	while (count--) {
		struct pinned_page *page;

		if (signal_pending(current))
			return -EINTR;
		page = page_create(node);
		if (!page)
			return -ENOMEM;

		mutex_lock(&node->reserve->lock);
		node->target++;
		pinned_scrub_queue(page);
		mutex_unlock(&node->reserve->lock);
		cond_resched();
	}
	return 0;
}

/* A shrink always succeeds: the scrubbers finish it as pages come back. */
int pinned_node_resize(struct pinned_node *node, unsigned long target)
{
	int err;

	if (mutex_lock_interruptible(&node->resize_lock))
		return -EINTR;
	err = node_grow(node, node_set_target(node, target));
	pinned_node_shed(node);
	mutex_unlock(&node->resize_lock);
	return err;
}

static struct pinned_node *node_create(struct pinned_reserve *reserve, int id)
{
	struct pinned_node *node = kzalloc(sizeof(*node), GFP_KERNEL);
	unsigned int cpus = nr_cpus_node(id), i;

	if (!node)
		return NULL;
	node->reserve = reserve;
	node->id = id;
	mutex_init(&node->resize_lock);
	INIT_LIST_HEAD(&node->free_list);
	INIT_LIST_HEAD(&node->dirty_list);
	node->nr_scrubbers = clamp_t(unsigned int, cpus, 1, PINNED_MAX_SCRUBBERS);
	for (i = 0; i < node->nr_scrubbers; i++) {
		/* Spread them over the node's CPU caches, or use a near CPU if it has none. */
		node->scrubbers[i].cpu = cpumask_local_spread(i * cpus / node->nr_scrubbers, id);
		node->scrubbers[i].node = node;
		INIT_WORK(&node->scrubbers[i].work, pinned_scrub_work);
	}
	return node;
}

/* An empty reserve on each node that has memory, or NULL. */
struct pinned_reserve *pinned_reserve_create(void)
{
	struct pinned_reserve *reserve;
	int id;

	reserve = kzalloc(struct_size(reserve, nodes, nr_node_ids), GFP_KERNEL);
	if (!reserve)
		return NULL;
	mutex_init(&reserve->lock);
	INIT_LIST_HEAD(&reserve->pinned_list);
	INIT_DELAYED_WORK(&reserve->pin_poll, pinned_pin_poll_work);
	INIT_LIST_HEAD(&reserve->owners);
	INIT_LIST_HEAD(&reserve->waiters);
	mutex_init(&reserve->names_lock);
	INIT_LIST_HEAD(&reserve->names);
	hash_init(reserve->users);
	reserve->user_quota = PINNED_UNLIMITED;

	reserve->wq = alloc_workqueue("pinned_scrub", WQ_UNBOUND, 0);
	if (!reserve->wq) {
		kfree(reserve);
		return NULL;
	}
	for_each_node_state(id, N_MEMORY) {
		reserve->nodes[id] = node_create(reserve, id);
		if (!reserve->nodes[id]) {
			pinned_reserve_destroy(reserve);
			return NULL;
		}
		node_set(id, reserve->node_mask);
	}
	return reserve;
}

/* No lease is left by now, but pages may still be pinned. Each is freed when its last pin drops. */
void pinned_reserve_destroy(struct pinned_reserve *reserve)
{
	struct pinned_page *page, *next;
	int id;

	cancel_delayed_work_sync(&reserve->pin_poll);
	for_each_node_mask(id, reserve->node_mask)
		node_set_target(reserve->nodes[id], 0);
	destroy_workqueue(reserve->wq);

	mutex_lock(&reserve->lock);
	list_for_each_entry_safe(page, next, &reserve->pinned_list, link) {
		pinned_owner_uncharge(page);
		pinned_user_uncharge(page);
		pinned_page_destroy(page);
	}
	mutex_unlock(&reserve->lock);

	for_each_node_mask(id, reserve->node_mask) {
		pinned_node_shed(reserve->nodes[id]);
		WARN_ON(pinned_node_held(reserve->nodes[id]));
		kfree(reserve->nodes[id]);
	}
	WARN_ON(!hash_empty(reserve->users));
	kfree(reserve);
}
