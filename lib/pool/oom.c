// SPDX-License-Identifier: MIT
/* What a request does when the pool cannot grow: the cheapest step first, then an error. */
#include <stdio.h>

#include "base/size.h"
#include "pool/arena.h"
#include "pool/cache.h"
#include "pool/request.h"

#define CALLBACKS_MAX 3
#define WAIT_STEP_MIN_NS (20 * NS_PER_US)
#define WAIT_STEP_MAX_NS NS_PER_MS

struct rescue {
	struct request *request;
	struct supply supply;
	uint64_t deadline;
	unsigned int callbacks;
	bool asked_extension, released, waited, merged;
	char cause[ERROR_MAX];
};

/* Whether the idle memory of @lane, in another arena, is in stream order for the request. */
static bool lane_is_sibling(const struct request *request, const struct lane *lane)
{
	const struct lane *own = request->lane;

	return own && lane != own && !lane_is_captured(own) && lane->stream_id == own->stream_id &&
	       lane->ctx == own->ctx;
}

static bool rescue_borrow(struct request *request)
{
	struct pinned_pool *pool = request->pool;
	struct block *block = request->block;
	struct pinned_private *lender;
	struct lane *lane;

	list_for_each(lender, &pool->privates, link) {
		struct heap_bins bins = { { &lender->clean }, 1 };
		struct lane *sibling = NULL;

		if (!lender->refs || !(lender->flags & PINNED_LEND) || lender->captured ||
		    lender == block->arena)
			continue;
		list_for_each(lane, &pool->lanes, link) {
			if (lane->arena == lender && lane_is_sibling(request, lane))
				sibling = lane;
		}
		if (sibling)
			bins.bin[bins.count++] = &sibling->idle;
		if (!request_reuse(request, &bins))
			continue;

		/* The block goes back to the lender when it is freed, unless a graph holds it. */
		if (request->stream->capture ||
		    (request->lane && lane_get(pool, request->stream, lender, &lane)))
			return true;
		if (request->lane) {
			lane_put(request->lane);
			request->lane = lane;
		}
		arena_put(block->arena);
		block->arena = arena_hold(lender);
		return true;
	}
	return false;
}

static void lane_take_over(struct pinned_pool *pool, struct lane *lane, struct heap_bin *bin)
{
	lane->unfenced_bytes += bin->bytes;
	heap_move(&pool->heap, bin, UINT64_MAX, &lane->idle, lane_stamp(lane));
}

/* A grain that lies partly in each of two bins can be remapped once they are one. */
static bool rescue_merge(struct rescue *rescue)
{
	struct request *request = rescue->request;
	struct pinned_pool *pool = request->pool;
	struct lane *lane = request->general_lane;

	if (rescue->merged || !pool->on_device || !lane || lane_is_captured(lane) ||
	    !lane->idle.bytes || !pool->general.clean.bytes)
		return false;
	rescue->merged = true;
	lane_take_over(pool, lane, &pool->general.clean);
	return true;
}

/* Takes over the idle memory of users' private pools. This needs no driver call. */
static bool rescue_privates(struct request *request)
{
	struct pinned_pool *pool = request->pool;
	bool any = arenas_surrender(pool);
	struct lane *lane;

	list_for_each(lane, &pool->lanes, link) {
		if (!lane->idle.bytes || !lane->arena->id || !lane_is_sibling(request, lane) ||
		    (lane->arena->captured && lane->arena->refs))
			continue;
		lane_take_over(pool, request->general_lane, &lane->idle);
		any = true;
	}
	return any;
}

/* Idle memory that could not be remapped may make room for new. */
static bool rescue_release(struct rescue *rescue)
{
	struct pinned_pool *pool = rescue->request->pool;
	size_t before = pool->reserved, size = rescue->request->block->size;

	if (rescue->released)
		return false;
	rescue->released = true;
	lanes_poll(pool, NULL);
	pool_release(pool, sub_or_zero(before, round_up(size, pool->appetite.unit)));
	return pool->reserved < before;
}

static bool rescue_extension(struct rescue *rescue)
{
	if (rescue->asked_extension)
		return false;
	rescue->asked_extension = true;
	return pool_extension_trim(rescue->request->pool);
}

/* A busy stream would keep reusing its idle memory, which then never got clear of its fences. */
static void lanes_freeze(struct request *request, const struct heap_bins *keep, bool freeze)
{
	struct pinned_pool *pool = request->pool;
	struct lane *lane;

	list_for_each(lane, &pool->lanes, link) {
		if (!freeze)
			heap_move(&pool->heap, &lane->frozen, UINT64_MAX, &lane->idle, lane->used);
		else if (!lane_is_captured(lane) && !heap_bins_have(keep, &lane->idle))
			heap_move(&pool->heap, &lane->idle, UINT64_MAX, &lane->frozen, lane->used);
	}
}

/* Bytes behind fences that have been recorded. */
static size_t lanes_expected(struct pinned_pool *pool, const struct heap_bins *keep)
{
	struct lane *lane;
	size_t bytes = 0;

	list_for_each(lane, &pool->lanes, link)
		bytes += lane_has_fence(lane) && !lane->failure ? lane_withheld(lane, keep) : 0;
	return bytes;
}

/* Returns true once any memory has come clear of its fences. */
static bool rescue_wait_for(struct rescue *rescue, const struct heap_bins *keep)
{
	struct request *request = rescue->request;
	struct pinned_pool *pool = request->pool;
	size_t expected, left;

	lanes_freeze(request, keep, true);
	if (request->lane && lane_withheld(request->lane, keep) && lane_needs_fence(request->lane))
		lane_fence(pool, request->lane, request->stream);
	lanes_fence(pool, request->stream->capture ? FENCE_HARMLESS : FENCE_BLOCKING, keep);

	expected = lanes_expected(pool, keep);
	left = expected;
	for (uint64_t step = WAIT_STEP_MIN_NS; left && left >= expected;
	     step = MIN(2 * step, WAIT_STEP_MAX_NS)) {
		pool_sleep(pool, step);
		lanes_poll(pool, keep);
		left = lanes_expected(pool, keep);
		if (clock_ns() >= rescue->deadline || !cuda_usable())
			break;
	}
	lanes_freeze(request, keep, false);
	return left < expected;
}

static bool rescue_wait(struct rescue *rescue)
{
	struct request *request = rescue->request;
	struct pinned_pool *pool = request->pool;
	/* The stream's own idle memory is worth a wait only if it must be released to serve. */
	bool own_too = request->no_views || !pool->obtained.remappable;

	if (rescue->waited && clock_ns() >= rescue->deadline)
		return false;
	rescue->waited = true;
	if (!rescue_wait_for(rescue, own_too ? &(struct heap_bins){ 0 } : &request->bins))
		return false;
	rescue->released = false;
	return true;
}

static bool rescue_callback(struct rescue *rescue)
{
	struct request *request = rescue->request;
	struct pinned_pool *pool = request->pool;
	pinned_oom_fn fn = pool->oom_fn;
	void *arg = pool->oom_arg;
	bool again;

	/* What a callback does to free memory is seldom allowed during a capture. */
	if (!fn || request->stream->capture || rescue->callbacks++ == CALLBACKS_MAX)
		return false;
	pool_unlock(pool);
	again = fn(pool, request->block->requested, arg);
	pool_lock(pool);
	rescue->released = false;
	rescue->waited = false;
	return again;
}

/* Whether the request would fit if all that is not live were given up. */
static bool rescue_has_hope(struct rescue *rescue)
{
	struct pinned_pool *pool = rescue->request->pool;

	if (pool_supply(pool, &rescue->supply))
		rescue->supply = (struct supply){ 0 };
	caches_fold(pool);
	return sub_or_zero(pool->reserved + pool->growing, pool_live(pool)) +
		       rescue->supply.available >=
	       rescue->request->block->size;
}

/* Returns true if it has changed something, so that another try is worth it. */
static bool rescue_step(struct rescue *rescue)
{
	struct pinned_pool *pool = rescue->request->pool;

	if (rescue_has_hope(rescue)) {
		/* Another thread's growth or release may be what the request is short of. */
		if ((pool->growing || pool->releasing) && clock_ns() < rescue->deadline) {
			pool_await(pool);
			return true;
		}
		if (rescue_privates(rescue->request) || rescue_release(rescue) ||
		    rescue_wait(rescue) || rescue_merge(rescue))
			return true;
	}
	return rescue_extension(rescue) || rescue_callback(rescue);
}

static int rescue_fail(const struct rescue *rescue)
{
	const struct pinned_pool *pool = rescue->request->pool;
	size_t live = pool_live(pool), pending = 0;
	struct lane *lane;

	list_for_each(lane, &pool->lanes, link)
		pending += lane_withheld(lane, &rescue->request->bins);
	return error_set(
		ENOMEM,
		"out of %s memory: %s requested, %s live, %s cached, %s pending, %s free: %s",
		pool->on_device ? "device" : "pinned host",
		SIZE_TEXT(rescue->request->block->requested), SIZE_TEXT(live),
		SIZE_TEXT(sub_or_zero(pool->reserved, live + pending)), SIZE_TEXT(pending),
		SIZE_TEXT(rescue->supply.available), rescue->cause);
}

int request_rescue(struct request *request)
{
	struct rescue rescue = {
		.request = request,
		.deadline = clock_ns() + (uint64_t)request->pool->settings.max_wait_ms * NS_PER_MS,
	};
	int err = -ENOMEM;

	while (err == -ENOMEM) {
		snprintf(rescue.cause, sizeof(rescue.cause), "%s", pinned_last_error());
		if (rescue_borrow(request))
			return 0;
		/* Other threads may have freed something while the step had the lock dropped. */
		if (!rescue_step(&rescue))
			return request_reuse(request, &request->bins) ? 0 : rescue_fail(&rescue);
		err = request_try(request);
	}
	return err;
}
