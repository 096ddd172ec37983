// SPDX-License-Identifier: MIT
/* The calls that free, and their fast path into the thread's cache. */
#include "pool/arena.h"
#include "pool/cache.h"
#include "pool/request.h"
#include "pool/view.h"

/* A longer chain is left to the slow path, as one that is being changed may have no end. */
#define LOOKUP_STEPS 8

/* @handle is the freeing stream's, or NULL. */
static __attribute__((noinline)) void cache_overflow(struct cache *cache, struct block *block,
						     CUstream handle)
{
	struct pinned_pool *pool = cache->pool;
	struct lane *lane;

	pool_lock(pool);
	lane = lane_hold(block->lane);
	if (pool->on_device && block->size > CACHE_SMALL_MAX)
		cache_begin_epoch(cache);
	else if (block->epoch == cache->epoch)
		cache_make_room(cache, block);
	if (block->epoch != cache->epoch || !cache_put(cache, block))
		block_retire(pool, block);

	/* The fast path has only compared handles, and two streams may have had the same one. */
	if (!stream_is_default(handle) && lane->unfenced_bytes > LANE_UNFENCED_MAX &&
	    stream_quick_id(handle) == lane->stream_id)
		lane_fence(pool, lane, &(struct stream){ .handle = handle });
	lane_put(lane);
	pool_unlock(pool);
}

/* Frees a simple block, or returns NULL. */
static inline struct block *block_claim(struct pinned_pool *pool, const void *ptr)
{
	uintptr_t addr = (uintptr_t)ptr;
	struct block *block = block_lookup(pool, addr, LOOKUP_STEPS);

	if (unlikely(!block || !block_swap_state(block, addr, BLOCK_SIMPLE, BLOCK_IDLE)))
		return NULL;
	return block;
}

static inline __attribute__((always_inline)) int free_cached(struct cache *cache,
							     struct block *block, CUstream handle)
{
	owner_add(&cache->frees, 1);
	owner_add(&cache->net.requested, -(int64_t)block->requested);
	owner_add(&cache->net.allocated, -(int64_t)block->size);
	if (unlikely(block->epoch != cache->epoch || !cache_put(cache, block)))
		cache_overflow(cache, block, handle);
	return 0;
}

/*
 * Device memory passes to the freeing stream's lane, and waits for the one that
 * it was allocated on. A graph's memory stays with the graph, the other way round.
 */
static int block_hand_over(struct pinned_pool *pool, struct block *block,
			   const struct stream *stream, struct lane *general)
{
	struct lane *lane = NULL;
	int err;

	if (!pool->on_device || (block->lane && lane_is_captured(block->lane) && !stream->capture))
		return block_wait_for(block, general);

	err = lane_get(pool, stream, arena_heir(block->arena), &lane);
	if (!err && block->lane && block->lane != lane)
		err = block_wait_for(block, block->lane);
	if (err) {
		lane_put(lane);
		return err;
	}
	lane_put(block->lane);
	block->lane = lane;
	return 0;
}

static int block_find_freeable(struct pinned_pool *pool, uintptr_t addr, struct block **block)
{
	int err = block_find_tracked(pool, addr, block);

	if (err)
		return err;
	if ((*block)->view && !(*block)->view->extent_count)
		return error_set(EINVAL, "%p is in a shared region; use pinned_shared_close()",
				 (void *)addr);
	if (block_addr(*block) != addr)
		return error_set(EINVAL,
				 "%p is not the start of a block, but lies in the one at %p",
				 (void *)addr, (void *)block_addr(*block));
	return 0;
}

static int free_locked(struct pinned_pool *pool, uintptr_t addr, const struct stream *stream)
{
	struct lane *general = NULL, *home;
	struct block *block = NULL;
	int err;

	err = block_find_freeable(pool, addr, &block);
	if (!err && stream_is_named(stream))
		err = lane_get(pool, stream, &pool->general, &general) ?:
			      block_hand_over(pool, block, stream, general);
	if (err) {
		lane_put(general);
		return err;
	}

	block_set_state(block, BLOCK_IDLE);
	block->arena->allocated -= block->arena->id ? block->size : 0;
	pool->frees++;
	usage_add(pool, -(int64_t)block->requested, -(int64_t)block->size);
	home = lane_hold(block->lane);
	block_retire(pool, block);

	if (general)
		lane_tend(pool, general, stream);
	if (general && home && home != general && home->stream_id == stream->id)
		lane_tend(pool, home, stream);
	lane_put(home);
	lane_put(general);
	return 0;
}

/* The row must be written before the address can be handed out again. */
static void free_trace(struct pinned_pool *pool, void *ptr, CUstream handle)
{
	size_t size;
	void *base;

	if (!pinned_find(pool, ptr, &base, &size) && base == ptr)
		trace_write(&pool->trace, "free", ptr, size, handle);
}

static __attribute__((noinline)) int free_slow(struct pinned_pool *pool, void *ptr, bool on_stream,
					       CUstream handle)
{
	struct stream stream = { 0 };
	int err;

	if (!ptr)
		return 0;
	if (!pool)
		return error_null("the pool");
	/* Once the driver is gone, nothing could tell when the block is safe to reuse. */
	if (pool->inherited || (on_stream && cuda_exiting()))
		return 0;

	err = on_stream ? pool_stream_open(pool, handle, 0, &stream) : 0;
	if (err)
		return cuda_exiting() ? 0 : err;
	if (atomic_load(&pool->trace.on))
		free_trace(pool, ptr, handle);

	pool_lock(pool);
	err = free_locked(pool, (uintptr_t)ptr, &stream);
	pool_unlock(pool);
	stream_close(&stream);
	return err;
}

int pinned_free(struct pinned_pool *pool, void *ptr)
{
	struct cache *cache = cache_if_open(pool);
	struct block *block = likely(cache) ? block_claim(pool, ptr) : NULL;

	return likely(block) ? free_cached(cache, block, NULL) : free_slow(pool, ptr, false, NULL);
}

/*
 * Comparing handles saves asking for the id. If the handle now names a new
 * stream, the block goes to the dead one's lane, which only a fence of the whole
 * context can end; that covers the new stream too, unless it is a peer's. A
 * block too large to leave unfenced takes the slow path, which records an event.
 */
static inline bool block_stays_on(struct pinned_pool *pool, const struct block *block,
				  CUstream handle)
{
	if (stream_is_legacy(handle))
		return block->stream_id == STREAM_ID_LEGACY;
	if (block->handle != handle || block->size > LANE_UNFENCED_MAX)
		return false;
	if (unlikely(atomic_load_explicit(&pool->has_peers, memory_order_relaxed)))
		return stream_quick_id(handle) == block->stream_id;
	return stream_is_eager(handle);
}

int pinned_free_async(struct pinned_pool *pool, void *ptr, struct CUstream_st *stream)
{
	struct cache *cache = cache_if_open(pool);
	struct block *block;

	if (likely(cache && pool->on_device && cuda_usable() && (block = block_claim(pool, ptr)))) {
		if (likely(block_stays_on(pool, block, stream)))
			return free_cached(cache, block, stream);
		block_set_state(block, BLOCK_SIMPLE);
	}
	return free_slow(pool, ptr, true, stream);
}
