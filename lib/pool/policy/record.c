// SPDX-License-Identifier: MIT
/* Noting which streams use a live block, and waiting for them. */
#include "pool/policy/streams.h"

#define WAIT_SPIN_NS (30 * NS_PER_US)
#define WAIT_STEP_MAX_NS (500 * NS_PER_US)

int pool_record(struct pinned_pool *pool, uintptr_t addr, const struct stream *stream,
		enum use_kind kind)
{
	struct timeline *timeline = NULL;
	struct block *block;
	int err = block_find_tracked(&pool->blocks, addr, &block);

	if (err)
		return err;
	/*
	 * In a capture, work on the stream that allocated the block needs no record: stream order
	 * already covers it.
	 */
	if (stream->capture && block->lane && block->handle == stream->handle &&
	    !stream_is_default(stream->handle) &&
	    timeline_has_graph(block->lane->timeline, stream->capture))
		return 0;
	err = stream_timeline(pool, stream, &timeline);
	if (!timeline)
		return err;

	err = block_use(block, timeline, kind);
	/* If the fence fails, the use is still recorded, and a later fence will cover it. */
	if (!err && kind != USE_UNTIL_FREE)
		stream_fence(pool, timeline, stream->handle);
	else if (!err)
		stream_tend(pool, timeline, NULL, stream->handle);
	timeline_put(timeline);
	return err;
}

/* Returns 0 if the work recorded on the block is done, and -EAGAIN if it is not yet. Unlocks. */
static int block_poll(struct pinned_pool *pool, uintptr_t addr, bool may_block)
{
	struct block *block;
	int err = block_find(&pool->blocks, addr, &block);

	for (unsigned int i = 0; !err && i < block->use_count; i++) {
		struct timeline *timeline = block->uses[i].timeline;
		uint64_t point = block->uses[i].point;

		if (point > timeline->passed)
			stream_poll(pool, timeline);
		if (point <= timeline->passed)
			continue;
		err = cuda_check(timeline->failure, "work on the stream");
		if (!err && timeline_lacks_fence(timeline, point) &&
		    !timeline_fence_blind(timeline)) {
			if (may_block)
				err = pool_wait_for_gpu(pool, NULL);
			else if (!pool->waiter.running)
				waiter_ask(pool);
		}
		err = err ?: -EAGAIN;
	}
	return err;
}

int pool_wait(struct pinned_pool *pool, uintptr_t addr, int timeout_ms)
{
	uint64_t start = clock_ns();
	int err;

	while ((err = block_poll(pool, addr, timeout_ms < 0)) == -EAGAIN) {
		uint64_t elapsed = clock_ns() - start;

		if (cuda_exiting())
			return error_set(ENODEV, "CUDA has shut down");
		if (timeout_ms >= 0 && elapsed >= (uint64_t)timeout_ms * NS_PER_MS)
			return error_set(ETIMEDOUT, "work that uses %p is not done after %d ms",
					 (void *)addr, timeout_ms);
		monitor_sleep(&pool->monitor,
			      elapsed < WAIT_SPIN_NS ? 0 : MIN(elapsed / 8, WAIT_STEP_MAX_NS));
	}
	return err;
}
