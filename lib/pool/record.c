// SPDX-License-Identifier: MIT
/* Noting which streams use a live block, and waiting for them. */
#include "pool/cache.h"
#include "pool/request.h"
#include "pool/view.h"

#define WAIT_SPIN_NS (30 * NS_PER_US)
#define WAIT_STEP_MAX_NS (500 * NS_PER_US)

static int record_locked(struct pinned_pool *pool, uintptr_t addr, const struct stream *stream,
			 bool until_free)
{
	struct lane *lane = NULL;
	struct block *block;
	struct use *use;
	int err;

	err = block_find_tracked(pool, addr, &block);
	if (err || !stream_is_named(stream))
		return err;
	/* Within a capture, the stream that the block was allocated on is in order already. */
	if (stream->capture && block->lane && lane_is_captured(block->lane) &&
	    block->handle == stream->handle && !stream_is_default(stream->handle) &&
	    lane_holds_graph(block->lane, stream->capture))
		return 0;
	err = lane_get(pool, stream, &pool->general, &lane);
	if (err)
		return err;

	use = block_use(block, lane);
	if (!use) {
		err = -ENOMEM;
	} else if (until_free) {
		use->open = true;
		lane_tend(pool, lane, stream);
	} else {
		use->stamp = lane_stamp(lane);
		/* If this fails the use stands all the same, and a later fence ends it. */
		lane_fence(pool, lane, stream);
	}
	lane_put(lane);
	return err;
}

static int record(struct pinned_pool *pool, const void *ptr, CUstream handle, bool until_free)
{
	struct stream stream;
	int err;

	if (!pool)
		return error_null("the pool");
	if (!ptr || pool->inherited)
		return 0;
	err = pool_stream_open(pool, handle, 0, &stream);
	if (err)
		return err;
	pool_lock(pool);
	err = record_locked(pool, (uintptr_t)ptr, &stream, until_free);
	pool_unlock(pool);
	stream_close(&stream);
	return err;
}

int pinned_record_stream(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream)
{
	return record(pool, ptr, stream, true);
}

int pinned_record_work(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream)
{
	return record(pool, ptr, stream, false);
}

/* 0 if the noted work is done, -EAGAIN if not. Unlocks. */
static int block_poll(struct pinned_pool *pool, uintptr_t addr)
{
	struct block *block;
	int err = block_find(pool, addr, &block);

	for (unsigned int i = 0; !err && i < block->use_count; i++) {
		struct lane *lane = block->uses[i].lane;
		uint64_t stamp = block->uses[i].stamp;

		if (stamp > lane->done)
			lane_poll(pool, lane);
		if (stamp <= lane->done)
			continue;
		err = cuda_check(lane->failure, "work on the stream") ?: -EAGAIN;
		if (err == -EAGAIN && stamp > lane->fenced) {
			lane_hold(lane);
			err = lane_fence_blind(pool, lane, FENCE_BLOCKING);
			lane_put(lane);
			if (!err || err == -EALREADY || err == -EBUSY)
				err = -EAGAIN;
		}
	}
	return err;
}

static int block_wait(struct pinned_pool *pool, uintptr_t addr, int timeout_ms)
{
	uint64_t start = clock_ns();
	int err;

	while ((err = block_poll(pool, addr)) == -EAGAIN) {
		uint64_t elapsed = clock_ns() - start;

		if (cuda_exiting())
			return error_set(ENODEV, "CUDA has shut down");
		if (timeout_ms >= 0 && elapsed >= (uint64_t)timeout_ms * NS_PER_MS)
			return error_set(ETIMEDOUT, "work that uses %p is not done after %d ms",
					 (void *)addr, timeout_ms);
		pool_sleep(pool, elapsed < WAIT_SPIN_NS ? 0 : MIN(elapsed / 8, WAIT_STEP_MAX_NS));
	}
	return err;
}

int pinned_wait(struct pinned_pool *pool, const void *ptr, int timeout_ms)
{
	int err = pool_check(pool);

	if (err || !ptr)
		return err;
	pool_lock(pool);
	err = ERROR_IF_FAILED(block_wait(pool, (uintptr_t)ptr, timeout_ms));
	pool_unlock(pool);
	return err;
}

int pinned_find(struct pinned_pool *pool, const void *ptr, void **base, size_t *size)
{
	int err = pool_check(pool);
	struct block *block;

	if (err)
		return err;
	pool_lock(pool);
	err = block_find(pool, (uintptr_t)ptr, &block);
	if (!err && base)
		*base = (void *)block_addr(block);
	if (!err && size)
		*size = block->requested;
	pool_unlock(pool);
	return err;
}

/* A graph could keep the caller waiting for ever. */
static bool block_is_in_graph(struct pinned_pool *pool, const struct block *block)
{
	for (unsigned int i = 0; i < block->use_count; i++) {
		struct lane *lane = block->uses[i].lane;

		lane_poll(pool, lane);
		if (lane->graph_count)
			return true;
	}
	return false;
}

/* Fences the block's streams, and says whether a capture has barred that. Unlocks. */
static bool block_is_unreachable(struct pinned_pool *pool, const struct block *block)
{
	for (unsigned int i = 0; i < block->use_count; i++) {
		struct lane *lane = block->uses[i].lane;

		if (block->uses[i].stamp > MAX(lane->fenced, lane->done) &&
		    lane_fence_blind(pool, lane, FENCE_BLOCKING) == -EBUSY && !lane->context_fence)
			return true;
	}
	return false;
}

int pool_disown(struct pinned_pool *pool, uintptr_t addr)
{
	uint64_t deadline = clock_ns() + GRAPH_LINGER_NS;
	struct block *block;
	int err;

	pool_lock(pool);
	err = block_find(pool, addr, &block);
	while (!err && !cuda_exiting() && block_is_in_graph(pool, block)) {
		if (clock_ns() >= deadline)
			err = error_set(EBUSY,
					"a CUDA graph uses the region; destroy the graph first");
		pool_sleep(pool, NS_PER_MS);
	}
	if (!err)
		block_stamp(block);
	if (!err && !cuda_exiting() && block_is_unreachable(pool, block))
		err = error_set(
			EBUSY,
			"the streams that use the region cannot be waited for during a graph capture");
	if (!err) {
		/* It fails only if the context is broken or gone, when no work runs any more. */
		block_wait(pool, addr, -1);
		usage_add(pool, -(int64_t)block->size, -(int64_t)block->size);
		view_destroy(pool, block->view);
		block_destroy(pool, block);
	}
	pool_unlock(pool);
	return err;
}
