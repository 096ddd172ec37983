// SPDX-License-Identifier: MIT
#include "pool/block.h"

#include <stdlib.h>

#include "pool/arena.h"
#include "pool/view.h"

int block_find(struct pinned_pool *pool, uintptr_t addr, struct block **found)
{
	struct block *block = block_lookup(pool, addr, SIZE_MAX);
	const struct heap_range *range = block ? NULL : heap_find(&pool->heap, addr);
	const struct view *view = block || range ? NULL : view_find(pool, addr);

	if (!block && !range && !view)
		return error_set(EINVAL, "%p was not allocated from this pool", (void *)addr);
	if (range && !range->bin)
		block = range->user;
	else if (view)
		block = view->block;

	if (!block || block_state(block) == BLOCK_IDLE || addr - block_addr(block) >= block->size)
		return error_set(EINVAL, "%p is not in a live block; was it freed already?",
				 (void *)addr);
	*found = block;
	return 0;
}

int block_find_tracked(struct pinned_pool *pool, uintptr_t addr, struct block **block)
{
	for (;;) {
		int err = block_find(pool, addr, block);

		/* The swap fails if another thread has just freed the block into its cache. */
		if (err || block_state(*block) == BLOCK_TRACKED ||
		    block_swap_state(*block, block_addr(*block), BLOCK_SIMPLE, BLOCK_TRACKED))
			return err;
	}
}

struct use *block_use(struct block *block, struct lane *lane)
{
	unsigned int kept = 0;

	for (unsigned int i = 0; i < block->use_count; i++) {
		if (block->uses[i].lane == lane)
			return &block->uses[i];
	}

	/* A block that lives long may see many streams come and go. */
	for (unsigned int i = 0; i < block->use_count; i++) {
		struct use *use = &block->uses[i];

		if (use->open || use->stamp > use->lane->done)
			block->uses[kept++] = *use;
		else
			lane_put(use->lane);
	}
	block->use_count = kept;

	if (block->use_count == block->use_capacity) {
		unsigned int capacity = 2 * block->use_capacity + 2;
		struct use *uses = reallocarray(block->uses, capacity, sizeof(*uses));

		if (!uses) {
			(void)error_no_memory();
			return NULL;
		}
		block->uses = uses;
		block->use_capacity = capacity;
	}
	block->uses[block->use_count] = (struct use){ .lane = lane_hold(lane) };
	return &block->uses[block->use_count++];
}

int block_wait_for(struct block *block, struct lane *lane)
{
	struct use *use = block_use(block, lane);

	if (!use)
		return -ENOMEM;
	use->open = true;
	return 0;
}

void block_stamp(struct block *block)
{
	for (unsigned int i = 0; i < block->use_count; i++) {
		struct use *use = &block->uses[i];

		if (use->open)
			use->stamp = lane_stamp(use->lane);
	}
	if (block->lane)
		block->stamp = lane_stamp(block->lane);
}

static void range_return(struct pinned_pool *pool, const struct block *block,
			 struct heap_range *range)
{
	if (block->lane)
		lane_keep(pool, block->lane, range, block->stamp);
	else
		arena_keep(block->arena, range);
}

static void block_return(struct pinned_pool *pool, struct block *block)
{
	struct view *view = block->view;

	if (view) {
		for (size_t i = 0; i < view->part_count; i++)
			range_return(pool, block, view->parts[i].range);
		view_vacate(pool, view, block->lane, block->stamp);
	} else {
		range_return(pool, block, block->range);
	}
	arena_put(block->arena);
	block_destroy(pool, block);
}

/* Stream order already puts the lane that gets the block behind its own earlier work. */
static bool use_is_over(const struct block *block, const struct use *use)
{
	if (use->stamp <= use->lane->done)
		return true;
	return block->lane && !lane_is_captured(block->lane) &&
	       block->lane->stream_id == use->lane->stream_id && block->lane->ctx == use->lane->ctx;
}

/* The block waits for one use at a time. */
static void block_advance(struct pinned_pool *pool, struct block *block)
{
	while (block->use_count) {
		struct use *use = &block->uses[block->use_count - 1];
		struct lane *lane = use->lane;

		if (!use_is_over(block, use)) {
			tree_insert(&lane->waiters, &block->waiting, use->stamp, (uintptr_t)block);
			lane->waiting_bytes += block->size;
			pool->pending += block->size;
			pool->peak_pending = MAX(pool->peak_pending, pool->pending);
			return;
		}
		lane_put(lane);
		block->use_count--;
	}
	block_return(pool, block);
}

void block_retire(struct pinned_pool *pool, struct block *block)
{
	block_stamp(block);
	/* Every stream should get its fence at its next call, not only the first waited for. */
	for (unsigned int i = 0; i < block->use_count; i++) {
		struct use *use = &block->uses[i];

		if (use_is_over(block, use))
			continue;
		use->lane->last_waiter = MAX(use->lane->last_waiter, use->stamp);
		if (block->lane)
			block->lane->last_waiter = block->stamp;
	}
	block_advance(pool, block);
}

void block_resume(struct pinned_pool *pool, struct block *block, struct lane *lane)
{
	tree_remove(&lane->waiters, &block->waiting);
	lane->waiting_bytes -= block->size;
	pool->pending -= block->size;
	block_advance(pool, block);
}
