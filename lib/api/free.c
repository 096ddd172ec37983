// SPDX-License-Identifier: MIT
/* The calls that free, and their fast path into the thread's cache. */
#include "api/call.h"

static __attribute__((noinline)) void free_overflow(struct pinned_pool *pool, struct cache *cache,
						    struct block *block, CUstream handle)
{
	monitor_lock(&pool->monitor);
	pool_free_cached(pool, cache, block, handle);
	monitor_unlock(&pool->monitor);
}

/* Frees a simple block, or returns NULL. */
static inline struct block *block_claim(struct pinned_pool *pool, const void *ptr)
{
	uintptr_t addr = (uintptr_t)ptr;
	struct block *block = block_lookup(&pool->blocks, addr, LOOKUP_STEPS);

	if (unlikely(!block || !block_swap_state(block, addr, BLOCK_SIMPLE, BLOCK_IDLE)))
		return NULL;
	return block;
}

static inline __attribute__((always_inline)) int
free_cached(struct pinned_pool *pool, struct cache *cache, struct block *block, CUstream handle)
{
	owner_add(&cache->frees, 1);
	owner_add(&cache->net.requested, -(int64_t)block->requested);
	owner_add(&cache->net.allocated, -(int64_t)block->size);
	if (unlikely(block->epoch != cache->epoch ||
		     atomic_load_explicit(&cache->asleep, memory_order_relaxed) ||
		     !cache_put(cache, block)))
		free_overflow(pool, cache, block, handle);
	return 0;
}

static __attribute__((noinline)) int free_slow(struct pinned_pool *pool, void *ptr, bool on_stream,
					       CUstream handle)
{
	struct stream stream = { 0 };
	size_t size = 0;
	bool traced;
	int err;

	if (!ptr)
		return 0;
	if (!pool)
		return error_null("the pool");
	/* Once the driver is gone, nothing could tell when the block is safe to reuse. */
	if (pool->caches.inherited || (on_stream && cuda_exiting()))
		return 0;
	err = on_stream ? call_stream_open(pool, handle, 0, &stream) : 0;
	if (err)
		return cuda_exiting() ? 0 : err;

	/* The trace's lock keeps the row ahead of that of the address's next allocation. */
	traced = pool->trace.on;
	if (traced)
		pthread_mutex_lock(&pool->trace.lock);
	err = LOCKED(&pool->monitor, pool_free(pool, (uintptr_t)ptr, &stream, &size));
	if (traced && !err)
		trace_write(&pool->trace, "free", ptr, size, handle);
	if (traced)
		pthread_mutex_unlock(&pool->trace.lock);
	stream_close(&stream);
	return err;
}

int pinned_free(struct pinned_pool *pool, void *ptr)
{
	struct cache *cache = likely(pool) ? cache_if_open(&pool->caches) : NULL;
	struct block *block = likely(cache) ? block_claim(pool, ptr) : NULL;

	return likely(block) ? free_cached(pool, cache, block, NULL) :
			       free_slow(pool, ptr, false, NULL);
}

/*
 * Comparing handles saves asking for the id. If the handle now names a new
 * stream, the block goes to the dead one's lane, which only a fence of the whole
 * context can end; that covers the new stream too, unless it is a peer's. While
 * streams compete for memory, a large block takes the slow path, which records an event.
 */
static inline bool block_stays_on(struct pinned_pool *pool, const struct block *block,
				  CUstream handle)
{
	if (stream_is_legacy(handle))
		return block->stream_id == STREAM_ID_LEGACY;
	if (block->handle != handle ||
	    (block->size > LANE_UNFENCED_MAX &&
	     atomic_load_explicit(&pool->fences_owed, memory_order_relaxed)))
		return false;
	if (unlikely(atomic_load_explicit(&pool->has_peers, memory_order_relaxed)))
		return stream_quick_id(handle) == block->stream_id;
	return stream_is_eager(handle);
}

int pinned_free_async(struct pinned_pool *pool, void *ptr, struct CUstream_st *stream)
{
	struct cache *cache = likely(pool) ? cache_if_open(&pool->caches) : NULL;
	struct block *block;

	if (likely(cache && pool->on_device && cuda_usable() && (block = block_claim(pool, ptr)))) {
		if (likely(block_stays_on(pool, block, stream)))
			return free_cached(pool, cache, block, stream);
		block_set_state(block, BLOCK_SIMPLE);
	}
	return free_slow(pool, ptr, true, stream);
}
