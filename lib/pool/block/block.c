// SPDX-License-Identifier: MIT
#include "pool/block/block.h"

#include <stdlib.h>

#include "base/error.h"

/* Returns whether @addr is in the pool. If so, *@block is the block that contains it, or NULL. */
static bool block_search(struct blocks *set, uintptr_t addr, struct block **block)
{
	const struct heap_range *range = heap_find(&set->views->supply->heap, addr);
	const struct view *view = range ? NULL : view_find(set->views, addr);

	if (range || view) {
		/* If the range is part of a view, no block starts there, and this gives NULL. */
		*block = view ? view->user : block_lookup(set, range->addr, SIZE_MAX);
		return true;
	}
	*block = tree_item(tree_floor(&set->regions, addr, 0), struct block, node);
	return *block && addr - block_addr(*block) < (*block)->size;
}

struct block *block_holding(struct blocks *set, uintptr_t addr)
{
	struct block *block = block_lookup(set, addr, SIZE_MAX);

	if (!block && !block_search(set, addr, &block))
		return NULL;
	if (!block || block_state(block) == BLOCK_IDLE || addr - block_addr(block) >= block->size)
		return NULL;
	return block;
}

int block_find(struct blocks *set, uintptr_t addr, struct block **found)
{
	struct block *block = block_holding(set, addr);

	if (!block) {
		if (!block_search(set, addr, &block))
			return error_set(EINVAL, "%p was not allocated from this pool",
					 (void *)addr);
		return error_set(EINVAL, "%p is not in a live block; was it freed already?",
				 (void *)addr);
	}
	*found = block;
	return 0;
}

int block_find_tracked(struct blocks *set, uintptr_t addr, struct block **block)
{
	for (;;) {
		int err = block_find(set, addr, block);

		/* The swap fails if another thread has just freed the block into its cache. */
		if (err || block_state(*block) == BLOCK_TRACKED ||
		    block_swap_state(*block, block_addr(*block), BLOCK_SIMPLE, BLOCK_TRACKED))
			return err;
	}
}

static struct use *use_get(struct block *block, struct timeline *timeline)
{
	unsigned int kept = 0;

	for (unsigned int i = 0; i < block->use_count; i++) {
		if (block->uses[i].timeline == timeline)
			return &block->uses[i];
	}

	/* Drop the uses that are over, as a long-lived block may see many streams come and go. */
	for (unsigned int i = 0; i < block->use_count; i++) {
		struct use *use = &block->uses[i];

		if (use->open || use->point > use->timeline->passed)
			block->uses[kept++] = *use;
		else
			timeline_put(use->timeline);
	}
	block->use_count = kept;

	if (block->use_count == block->use_capacity) {
		unsigned int capacity = 2 * block->use_capacity + 2;
		struct use *uses = reallocarray(block->uses, capacity, sizeof(*uses));

		if (!uses)
			return NULL;
		block->uses = uses;
		block->use_capacity = capacity;
	}
	block->uses[block->use_count] = (struct use){ .timeline = timeline_hold(timeline) };
	return &block->uses[block->use_count++];
}

int block_use(struct block *block, struct timeline *timeline, enum use_kind kind)
{
	struct use *use = use_get(block, timeline);

	if (!use)
		return error_no_memory();
	/* A graph names no stream, since it runs on any. */
	block->named |= kind != USE_BORROWED && !timeline_is_captured(timeline);
	if (kind == USE_UNTIL_FREE)
		use->open = true;
	else
		use->point = timeline_mark(timeline);
	return 0;
}

void block_close_uses(struct block *block)
{
	for (unsigned int i = 0; i < block->use_count; i++) {
		if (block->uses[i].open)
			block->uses[i].point = timeline_mark(block->uses[i].timeline);
	}
	if (block->lane)
		block->point = timeline_mark(block->lane->timeline);
}

static void range_return(const struct block *block, struct heap_range *range)
{
	if (block->lane)
		lane_keep(block->lane, range, block->point);
	else
		arena_keep(block->arena, range);
}

void block_shorten(struct blocks *set, struct block *block, size_t size)
{
	struct view *view = block->view;

	/* Work that was queued before the block was allocated may still use its end. */
	if (block->lane)
		block->point = timeline_mark(block->lane->timeline);
	while (block->size > size) {
		struct heap_range *last =
			view ? view->parts[view->part_count - 1].range : block->range;
		size_t excess = block->size - size;

		if (!view || last->size > excess)
			last = heap_split(&set->views->supply->heap, last, last->size - excess);
		else
			view->part_count--;
		block->size -= last->size;
		range_return(block, last);
	}
}

static void block_return(struct blocks *set, struct block *block)
{
	struct view *view = block->view;

	if (view) {
		for (size_t i = 0; i < view->part_count; i++)
			range_return(block, view->parts[i].range);
		view_vacate(set->views, view, block->lane ? block->lane->timeline : NULL,
			    block->point);
	} else {
		range_return(block, block->range);
	}
	block_destroy(set, block);
}

/*
 * A use is over once its point has passed. A use on the stream whose lane gets the block need not
 * be waited for, since that stream runs its work in order. That does not hold in a capture.
 */
static bool use_is_over(const struct block *block, const struct use *use)
{
	return use->point <= use->timeline->passed ||
	       (block->lane && block->lane->timeline == use->timeline &&
		!timeline_is_captured(use->timeline));
}

/* Queues a freed block on its next unfinished use. With none left, returns its memory. */
static void block_advance(struct blocks *set, struct block *block)
{
	while (block->use_count) {
		struct use *use = &block->uses[block->use_count - 1];

		if (!use_is_over(block, use)) {
			tree_insert(&set->waiting, &block->node, (uintptr_t)use->timeline,
				    use->point);
			set->pending += block->size;
			return;
		}
		timeline_put(use->timeline);
		block->use_count--;
	}
	block_return(set, block);
}

void block_retire(struct blocks *set, struct block *block)
{
	block_close_uses(block);
	/*
	 * Mark all the block's streams as awaited now, so that each gets a fence at its next call,
	 * and not only once the block has finished waiting for the one before.
	 */
	for (unsigned int i = 0; i < block->use_count; i++) {
		struct use *use = &block->uses[i];

		if (use_is_over(block, use))
			continue;
		use->timeline->awaited = MAX(use->timeline->awaited, use->point);
		if (block->lane)
			block->lane->timeline->awaited = block->point;
	}
	block_advance(set, block);
}

void blocks_resume(struct blocks *set, struct timeline *timeline)
{
	struct block *block;

	tree_for_each_with(block, &set->waiting, node, (uintptr_t)timeline) {
		if (block->node.minor > timeline->passed)
			break;
		tree_remove(&set->waiting, &block->node);
		set->pending -= block->size;
		block_advance(set, block);
	}
}
