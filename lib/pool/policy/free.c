// SPDX-License-Identifier: MIT
/* A free's slow path: which lane gets the block, and which streams it waits for. */
#include "pool/policy/streams.h"

void pool_free_cached(struct pinned_pool *pool, struct cache *cache, struct block *block,
		      CUstream handle)
{
	struct lane *lane = lane_hold(block->lane);

	cache_overflow(cache, block);
	dump_hide_idle(pool);
	/*
	 * The fast path compared only handles, and a new stream may have the handle of a destroyed
	 * one. So check the id before recording an event on it.
	 */
	if (!stream_is_default(handle) && lane_hoards(lane) &&
	    stream_quick_id(handle) == lane->timeline->stream_id)
		stream_fence(pool, lane->timeline, handle);
	lane_put(lane);
}

/*
 * Notes what a block that is freed on @stream must wait for. A host block waits for that stream. A
 * device block goes to that stream's lane, and waits for the stream that it was allocated on.
 *
 * A block that was allocated in a capture and is freed outside one is the exception: it stays in
 * the capture's lane, and waits for the freeing stream.
 */
static int block_hand_over(struct pinned_pool *pool, struct block *block,
			   const struct stream *stream, struct timeline *timeline)
{
	struct lane *lane = NULL;
	int err;

	if (!pool->on_device ||
	    (block->lane && timeline_is_captured(block->lane->timeline) && !stream->capture))
		return block_use(block, timeline, USE_UNTIL_FREE);

	err = lane_get(arena_or_general(block->arena), stream, &lane);
	if (!err && block->lane && block->lane->timeline != lane->timeline)
		err = block_use(block, block->lane->timeline, USE_UNTIL_FREE);
	lane_put(err ? lane : block->lane);
	if (!err)
		block->lane = lane;
	return err;
}

static int block_find_freeable(struct pinned_pool *pool, uintptr_t addr, struct block **block)
{
	int err = block_find_tracked(&pool->blocks, addr, block);

	if (err)
		return err;
	if (block_is_region(*block))
		return error_set(EINVAL, "%p is in a shared region; use pinned_shared_close()",
				 (void *)addr);
	if (block_addr(*block) != addr)
		return error_set(EINVAL,
				 "%p is not the start of a block, but lies in the one at %p",
				 (void *)addr, (void *)block_addr(*block));
	return 0;
}

static bool block_has_stream(const struct block *block)
{
	return block->named || block->lane;
}

bool pool_would_hold(struct pinned_pool *pool, uintptr_t addr)
{
	const struct block *block = block_holding(&pool->blocks, addr);

	return block && !block_has_stream(block);
}

/* Returns whether the block completes the batch of held ones. */
static bool block_give_up(struct pinned_pool *pool, struct block *block, enum free_kind kind)
{
	bool completes = false;

	if (kind == FREE_IDLE)
		block_retire(&pool->blocks, block);
	else if (kind == FREE_PLAIN && pool->supply.ctx && !block_has_stream(block))
		completes = held_add(&pool->held, block, HOLD_TRACKED);
	else
		held_for_children(pool, block);
	pool_note_pending(pool);
	return completes;
}

int pool_free(struct pinned_pool *pool, uintptr_t addr, const struct stream *stream,
	      enum free_kind kind, struct freed *freed)
{
	struct timeline *timeline = NULL;
	struct block *block = NULL;
	int err =
		block_find_freeable(pool, addr, &block) ?: stream_timeline(pool, stream, &timeline);

	if (timeline)
		err = block_hand_over(pool, block, stream, timeline);
	if (!err) {
		struct lane *lane = lane_hold(block->lane);

		freed->requested = block->requested;
		if (lane && block->size > LANE_UNFENCED_MAX && pool->fences_owed)
			pool->fences_owed--;
		block_set_state(block, BLOCK_IDLE);
		block->arena->allocated -= block->arena->id ? block->size : 0;
		pool->caches.frees++;
		usage_add(&pool->caches, -(int64_t)block->requested, -(int64_t)block->size);
		freed->completes_batch = block_give_up(pool, block, kind);
		stream_tend(pool, timeline, lane && lane->timeline == timeline ? lane : NULL,
			    stream->handle);
		lane_put(lane);
		dump_hide_idle(pool);
	}
	timeline_put(timeline);
	return err;
}

static void block_cut_slack(struct block *block, void *arg)
{
	struct pinned_pool *pool = arg;
	size_t size;

	if (block_state(block) != BLOCK_TRACKED)
		return;
	size = pool_round(pool, block->requested);
	if (size >= block->size || heap_stock(&pool->supply.heap, 1))
		return;
	block->arena->allocated -= block->arena->id ? block->size - size : 0;
	pool->caches.live.allocated -= (int64_t)(block->size - size);
	block_shorten(&pool->blocks, block, size);
}

bool pool_cut_slack(struct pinned_pool *pool)
{
	int64_t before = pool->caches.live.allocated;

	if (pool->slack.given)
		blocks_visit(&pool->blocks, block_cut_slack, pool);
	slack_forget(&pool->slack);
	return pool->caches.live.allocated < before;
}
