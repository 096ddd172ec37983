// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The way back to the free list: wait out every other reference, then zero. */
#include "internal.h"

#include <linux/highmem.h>
#include <linux/sched/signal.h>

/* Nothing tells us when a pin drops. */
#define PIN_POLL_MS 50

/*
 * The page is in no lease, so nobody can newly map it, and a reference can only
 * be copied from another. A speculative one (fast GUP, a PFN walker) is dropped
 * without touching the data. So once ours is the last, it stays the last.
 */
static bool page_is_ours_alone(const struct pinned_page *page)
{
	if (folio_ref_count(page->folio) != 1)
		return false;
	/* Zero after the last holder's writes; pairs with its folio_put(). */
	smp_acquire__after_ctrl_dep();
	return true;
}

/* Hands a page that is on no list, and in no count, to its node's scrubbers. */
void pinned_scrub_queue(struct pinned_page *page)
{
	struct pinned_node *node = page->node;
	struct pinned_scrubber *scrubber = &node->scrubbers[node->dirty % node->nr_scrubbers];

	lockdep_assert_held(&node->reserve->lock);
	list_add_tail(&page->link, &node->dirty_list);
	node->dirty++;
	queue_work_node(node->id, node->reserve->wq, &scrubber->work);
}

/* Queues those of @pages that nobody refers to, and watches the rest. */
static void pages_sort(struct pinned_reserve *reserve, struct list_head *pages)
{
	struct pinned_page *page, *next;

	list_for_each_entry_safe(page, next, pages, link) {
		if (page_is_ours_alone(page)) {
			list_del(&page->link);
			pinned_owner_uncharge(page);
			pinned_scrub_queue(page);
		}
		cond_resched();
	}
	if (list_empty(pages))
		return;
	list_splice_tail_init(pages, &reserve->pinned_list);
	queue_delayed_work(reserve->wq, &reserve->pin_poll, msecs_to_jiffies(PIN_POLL_MS));
}

/* Takes back leased @pages, which no fault can find any more. */
void pinned_give_back(struct pinned_reserve *reserve, struct list_head *pages)
{
	struct pinned_page *page;

	mutex_lock(&reserve->lock);
	list_for_each_entry(page, pages, link)
		pinned_owner_mark_pinned(page);
	pages_sort(reserve, pages);
	mutex_unlock(&reserve->lock);
}

void pinned_pin_poll_work(struct work_struct *work)
{
	struct pinned_reserve *reserve = container_of(work, struct pinned_reserve, pin_poll.work);
	LIST_HEAD(pages);

	mutex_lock(&reserve->lock);
	list_splice_init(&reserve->pinned_list, &pages);
	pages_sort(reserve, &pages);
	mutex_unlock(&reserve->lock);
}

static bool node_scrub_one(struct pinned_node *node)
{
	struct pinned_page *page;
	long i;

	mutex_lock(&node->reserve->lock);
	page = list_first_entry_or_null(&node->dirty_list, struct pinned_page, link);
	if (page)
		list_del(&page->link);
	mutex_unlock(&node->reserve->lock);
	if (!page)
		return false;

	for (i = 0; i < folio_nr_pages(page->folio); i++)
		clear_highpage(folio_page(page->folio, i));
	flush_dcache_folio(page->folio);

	mutex_lock(&node->reserve->lock);
	list_add_tail(&page->link, &node->free_list);
	node->dirty--;
	node->free++;
	mutex_unlock(&node->reserve->lock);
	return true;
}

void pinned_scrub_work(struct work_struct *work)
{
	struct pinned_node *node = container_of(work, struct pinned_scrubber, work)->node;

	do {
		pinned_node_shed(node);
		cond_resched();
	} while (node_scrub_one(node));
}

/* Lets a grow return with its pages free, unless that takes long or a signal comes. */
void pinned_scrub_wait(struct pinned_node *node)
{
	unsigned long deadline = jiffies + node->reserve->wait;

	while (READ_ONCE(node->dirty) && time_before(jiffies, deadline) && !signal_pending(current))
		schedule_timeout_interruptible(1);
}
