// SPDX-License-Identifier: MIT
/* The events that tell how far a lane's stream has got. */
#include <stdlib.h>

#include "pool/lane.h"

/* A lane is polled once it has this many fences, so that they do not pile up. */
#define FENCES_POLL_AT 4
/* Behind this many, a lane that no block waits for moves its last fence rather than add one. */
#define FENCES_MAX 256
#define LINGER_SPIN_NS (20 * NS_PER_US)
#define LINGER_STEP_NS (100 * NS_PER_US)

struct fence {
	struct list link;
	CUcontext ctx;
	CUevent event;
	uint64_t number;
	bool recorded;
};

/* The event is made later, outside the lock. */
static struct fence *fence_get(struct pinned_pool *pool, struct lane *lane)
{
	struct fence *fence;

	list_for_each(fence, &pool->spare_fences, link) {
		if (fence->ctx == lane->ctx) {
			list_del(&fence->link);
			break;
		}
	}
	if (!fence)
		fence = calloc(1, sizeof(*fence));
	if (!fence)
		return NULL;
	list_init(&fence->link);
	fence->ctx = lane->ctx;
	fence->number = lane->next++;
	fence->recorded = false;
	return fence;
}

static void fence_put(struct pinned_pool *pool, struct fence *fence)
{
	list_del(&fence->link);
	list_add_after(&pool->spare_fences, &fence->link);
}

static void fence_retire(struct pinned_pool *pool, struct lane *lane, struct fence *fence)
{
	fence_put(pool, fence);
	lane->fence_count--;
}

static int fence_enter(struct fence *fence, struct cuda_scope *scope)
{
	int err = cuda_enter(scope, fence->ctx);

	if (err || fence->event)
		return err;
	err = cuda_check(cuda.event_create(&fence->event, CU_EVENT_DISABLE_TIMING),
			 "cuEventCreate");
	if (err) {
		fence->event = NULL;
		cuda_leave(scope);
	}
	return err;
}

static int fence_record(struct fence *fence, CUstream handle)
{
	CUstreamCaptureStatus status;
	struct cuda_scope scope;
	int err = fence_enter(fence, &scope);

	if (err)
		return err;
	/* While a blocking stream captures, recording on the legacy one would invalidate that. */
	if (stream_is_legacy(handle))
		err = cuda.stream_is_capturing(handle, &status) ==
				      CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ?
			      -EBUSY :
			      0;
	if (!err)
		err = cuda_check(cuda.event_record(fence->event, handle), "cuEventRecord");
	cuda_leave(&scope);
	return err;
}

/* A failure loses nothing: the lane is left to a later fence. */
static int lane_record(struct pinned_pool *pool, struct lane *lane, CUstream handle)
{
	struct fence *fence = list_last(&lane->fences, struct fence, link);
	uint64_t before = lane->fenced;
	size_t unfenced = lane->unfenced_bytes;
	int err;

	if (lane->fence_count >= FENCES_MAX && !lane->waiting_bytes && fence && fence->recorded) {
		fence_retire(pool, lane, fence);
		before = lane->done;
	}
	fence = fence_get(pool, lane);
	if (!fence) {
		lane->fenced = before;
		return error_no_memory();
	}
	list_add_tail(&lane->fences, &fence->link);
	lane->fence_count++;
	lane->fenced = fence->number;
	lane->unfenced_bytes = 0;

	pool_unlock(pool);
	err = fence_record(fence, handle);
	pool_lock(pool);

	fence->recorded = !err;
	if (err) {
		fence_retire(pool, lane, fence);
		fence = list_last(&lane->fences, struct fence, link);
		lane->fenced = fence ? fence->number : lane->done;
		lane->unfenced_bytes += unfenced;
	}
	return err;
}

int lane_fence(struct pinned_pool *pool, struct lane *lane, const struct stream *stream)
{
	if (lane_is_captured(lane))
		return 0;
	if (lane->fence_count >= FENCES_POLL_AT)
		lane_poll(pool, lane);
	return lane_record(pool, lane, stream->handle);
}

void lane_tend(struct pinned_pool *pool, struct lane *lane, const struct stream *stream)
{
	bool hoards = lane->unfenced_bytes > LANE_UNFENCED_MAX && stream->id != STREAM_ID_LEGACY;

	if (hoards || lane_is_awaited(lane))
		lane_fence(pool, lane, stream);
}

bool lane_needs_fence(const struct lane *lane)
{
	return !lane_is_captured(lane) && lane->used > MAX(lane->fenced, lane->done);
}

bool lane_has_fence(const struct lane *lane)
{
	return lane->fence_count || lane->context_fence;
}

/* It stands apart from the stream's own fences, as any stream of the context can hold it up. */
static int lane_fence_context(struct pinned_pool *pool, struct lane *lane, bool may_block)
{
	struct fence *fence = fence_get(pool, lane);
	struct cuda_scope scope;
	int err;

	if (!fence)
		return error_no_memory();
	lane->context_fence = fence;

	pool_unlock(pool);
	err = fence_enter(fence, &scope);
	if (!err) {
		err = context_fence(fence->ctx, fence->event, may_block);
		cuda_leave(&scope);
	}
	pool_lock(pool);

	fence->recorded = !err;
	if (err) {
		lane->context_fence = NULL;
		fence_put(pool, fence);
	}
	return err;
}

int lane_fence_blind(struct pinned_pool *pool, struct lane *lane, enum fence_effort effort)
{
	if (!lane_needs_fence(lane))
		return -EALREADY;
	if (lane->stream_id == STREAM_ID_LEGACY)
		return lane_record(pool, lane, CU_STREAM_LEGACY);
	if (effort == FENCE_HARMLESS || lane->context_fence)
		return -EBUSY;
	return lane_fence_context(pool, lane, effort == FENCE_BLOCKING);
}

static bool lane_matters(const struct lane *lane, const struct heap_bins *keep)
{
	return !keep || lane_withheld(lane, keep) || lane->last_waiter > lane->done;
}

bool lanes_fence(struct pinned_pool *pool, enum fence_effort effort, const struct heap_bins *keep)
{
	struct lane *lane;
	bool any = false;

	list_for_each(lane, &pool->lanes, link) {
		if (!lane_matters(lane, keep))
			continue;
		lane_hold(lane);
		any |= !lane_fence_blind(pool, lane, effort);
		lane_put(lane);
	}
	return any;
}

void lanes_linger(struct pinned_pool *pool, const struct heap_bins *keep, uint64_t ns)
{
	uint64_t start = clock_ns();

	for (;;) {
		bool outstanding = false;
		struct lane *lane;
		uint64_t elapsed;

		lanes_poll(pool, keep);
		list_for_each(lane, &pool->lanes, link)
			outstanding |= lane_has_fence(lane) && lane_matters(lane, keep);
		elapsed = clock_ns() - start;
		if (!outstanding || elapsed >= ns || !cuda_usable())
			return;
		if (elapsed >= LINGER_SPIN_NS)
			pool_sleep(pool, LINGER_STEP_NS);
	}
}

void lane_finish(struct pinned_pool *pool, struct lane *lane)
{
	const struct fence *last = list_last(&lane->fences, struct fence, link);
	bool covered = lane->fenced >= lane->used;
	struct cuda_scope scope;

	if (!lane_has_fence(lane) || lane->done >= lane->used || cuda_enter(&scope, NULL))
		return;
	pool_unlock(pool);
	if (last)
		cuda.event_sync(last->event);
	if (lane->context_fence && !covered)
		cuda.event_sync(lane->context_fence->event);
	cuda_leave(&scope);
	pool_lock(pool);
	fences_poll(pool, lane);
}

/* An error means that the context is broken. Nothing is then known to be done. */
static bool fence_passed(struct lane *lane, const struct fence *fence)
{
	CUresult result;

	if (!fence->recorded)
		return false;
	result = fence->number > lane->done ? cuda.event_query(fence->event) : CUDA_SUCCESS;
	lane->failure = result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result;
	if (result)
		return false;
	lane->done = MAX(lane->done, fence->number);
	return true;
}

void fences_poll(struct pinned_pool *pool, struct lane *lane)
{
	struct cuda_scope scope;
	struct fence *fence;

	if (!lane_has_fence(lane) || !cuda_usable() || cuda_enter(&scope, NULL))
		return;
	while ((fence = list_first(&lane->fences, struct fence, link)) && fence_passed(lane, fence))
		fence_retire(pool, lane, fence);
	if (lane->context_fence && fence_passed(lane, lane->context_fence)) {
		fence_put(pool, lane->context_fence);
		lane->context_fence = NULL;
	}
	cuda_leave(&scope);
	if (lane->done >= lane->used)
		lane->unfenced_bytes = 0;
}

void fences_forget(struct pinned_pool *pool, struct lane *lane)
{
	struct fence *fence;

	while ((fence = list_first(&lane->fences, struct fence, link)))
		fence_retire(pool, lane, fence);
	if (lane->context_fence)
		fence_put(pool, lane->context_fence);
}

void fences_destroy(struct pinned_pool *pool)
{
	struct fence *fence, *next;
	struct cuda_scope scope;
	bool entered = !list_empty(&pool->spare_fences) && !cuda_enter(&scope, NULL);

	list_for_each_safe(fence, next, &pool->spare_fences, link) {
		if (entered && fence->event)
			cuda.event_destroy(fence->event);
		free(fence);
	}
	if (entered)
		cuda_leave(&scope);
}
