// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Returns pages to the free list: waits until nothing else refers to them, then zeroes them. */
#include "internal.h"

#include <linux/highmem.h>
#include <linux/sched/signal.h>

/*
 * The kernel does not tell us when a pin drops, so we poll. A poll holds the lock,
 * and therefore stops after it has found PIN_POLL_BATCH pages still pinned.
 */
#define PIN_POLL_MS 50
#define PIN_POLL_BATCH 4096

/*
 * Once our reference is the only one, nobody can reach the data again. The page is
 * in no lease, so it cannot be newly mapped, and there is no other reference to
 * copy. The kernel may still take a speculative one (in get_user_pages_fast(), or
 * when it scans physical memory), but drops that without touching the data.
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
	queue_work_on(scrubber->cpu, node->reserve->wq, &scrubber->work);
}

/* Hands @page to the scrubbers or, if it is still pinned, moves it to the end of pinned_list. */
static bool page_try_queue(struct pinned_page *page)
{
	struct pinned_reserve *reserve = page->node->reserve;

	cond_resched();
	if (page_is_ours_alone(page)) {
		list_del(&page->link);
		pinned_owner_uncharge(page);
		pinned_scrub_queue(page);
		return true;
	}
	if (time_after_eq(jiffies, page->pinned_at + reserve->wait))
		pinned_owner_mark_stuck(page);
	list_move_tail(&page->link, &reserve->pinned_list);
	queue_delayed_work(reserve->wq, &reserve->pin_poll, msecs_to_jiffies(PIN_POLL_MS));
	return false;
}

/* Takes back leased @pages, which no fault can find any more. */
void pinned_give_back(struct pinned_reserve *reserve, struct list_head *pages)
{
	struct pinned_page *page, *next;

	mutex_lock(&reserve->lock);
	list_for_each_entry_safe(page, next, pages, link) {
		pinned_owner_mark_pinned(page);
		page_try_queue(page);
	}
	mutex_unlock(&reserve->lock);
}

void pinned_pin_poll_work(struct work_struct *work)
{
	struct pinned_reserve *reserve = container_of(work, struct pinned_reserve, pin_poll.work);
	struct pinned_page *page, *next;
	unsigned int passed = 0;
	LIST_HEAD(pages);

	mutex_lock(&reserve->lock);
	list_splice_init(&reserve->pinned_list, &pages);
	list_for_each_entry_safe(page, next, &pages, link)
		if (!page_try_queue(page) && ++passed == PIN_POLL_BATCH)
			break;
	list_splice(&pages, &reserve->pinned_list);
	mutex_unlock(&reserve->lock);
}

static void page_zero(struct pinned_page *page)
{
	long i;

	for (i = 0; i < folio_nr_pages(page->folio); i++)
		clear_highpage(folio_page(page->folio, i));
	flush_dcache_folio(page->folio);
}

static bool node_scrub_one(struct pinned_node *node)
{
	struct pinned_page *page;
	bool sound;

	mutex_lock(&node->reserve->lock);
	page = list_first_entry_or_null(&node->dirty_list, struct pinned_page, link);
	if (page)
		list_del(&page->link);
	mutex_unlock(&node->reserve->lock);
	if (!page)
		return false;

	sound = !pinned_page_is_poisoned(page);
	if (sound)
		page_zero(page);

	mutex_lock(&node->reserve->lock);
	pinned_user_uncharge(page);
	node->dirty--;
	if (sound) {
		list_add_tail(&page->link, &node->free_list);
		node->free++;
	} else {
		node->target = min(node->target, pinned_node_held(node));
	}
	mutex_unlock(&node->reserve->lock);
	if (!sound)
		pinned_page_destroy(page);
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

/* Waits until the node's dirty pages are zeroed, for at most reserve->wait or until a signal. */
void pinned_scrub_wait(struct pinned_node *node)
{
	unsigned long deadline = jiffies + node->reserve->wait;

	while (READ_ONCE(node->dirty) && time_before(jiffies, deadline) && !signal_pending(current))
		schedule_timeout_interruptible(1);
}
