// SPDX-License-Identifier: MIT
/*
 * What a request does when the pool cannot grow. It tries each way to find memory, cheapest first,
 * and fails when none is left.
 */
#include <stdio.h>

#include "base/size.h"
#include "pool/policy/request.h"

#define CALLBACKS_MAX 3
#define RELEASES_MAX 4
#define WAIT_STEP_MIN_NS (20 * NS_PER_US)
#define WAIT_STEP_MAX_NS NS_PER_MS

struct rescue {
	struct request *request;
	struct availability memory;
	uint64_t deadline;
	unsigned int callbacks, releases;
	bool cut_slack, asked_clients, waited, merged;
	char cause[ERROR_MAX];
};

/* Returns @arena's lane for the request's stream, whose memory it can use at once. Or NULL. */
static struct lane *lane_in(const struct request *request, const struct arena *arena)
{
	return request->general_lane ? lane_find(arena, request->timeline) : NULL;
}

/* Serves the request from the idle memory of a private pool that has PINNED_LEND. */
static bool rescue_borrow(struct request *request)
{
	struct block *block = request->block;
	struct arena *lender;

	list_for_each(lender, &request->pool->arenas.privates, link) {
		struct heap_bins bins = { { &lender->clean }, 1 };
		struct lane *lane = lane_in(request, lender);

		if (!lender->refs || !lender->lends || lender->captured || lender == block->arena)
			continue;
		if (lane)
			bins.bin[bins.count++] = &lane->idle;
		if (!request_reuse(request, &bins))
			continue;

		/* The block goes back to the lender when it is freed, unless a graph holds it. */
		if (request->stream->capture ||
		    (request->lane && lane_get(lender, request->stream, &lane)))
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

/*
 * A piece that is partly clean and partly in the stream's lane is whole in neither bin, so no view
 * can use it. This moves all clean memory into the lane, where the parts coalesce.
 */
static bool rescue_merge(struct rescue *rescue)
{
	struct request *request = rescue->request;
	struct pinned_pool *pool = request->pool;
	struct lane *lane = request->general_lane;

	if (rescue->merged || !lane || !lane->idle.bytes || !pool->arenas.general.clean.bytes)
		return false;
	rescue->merged = true;
	lane_take_over(lane, &pool->arenas.general.clean);
	return true;
}

/* Takes over the idle memory of users' private pools. This needs no driver call. */
static bool rescue_privates(struct request *request)
{
	struct pinned_pool *pool = request->pool;
	bool any = arenas_take_back(&pool->arenas);
	struct arena *arena;

	list_for_each(arena, &pool->arenas.privates, link) {
		struct lane *lane = lane_in(request, arena);

		if (!lane || lane == request->lane || !lane->idle.bytes ||
		    (arena->captured && arena->refs))
			continue;
		lane_take_over(request->general_lane, &lane->idle);
		any = true;
	}
	return any;
}

/*
 * Releases idle memory that no view could use, which may make room to grow. More may become idle
 * while the lock is dropped, so this is repeated. But not for ever, since a failed attempt to grow
 * can leave idle memory too.
 */
static bool rescue_release(struct rescue *rescue)
{
	struct pinned_pool *pool = rescue->request->pool;
	size_t before = pool->supply.reserved, size = rescue->request->block->size;

	if (rescue->releases == RELEASES_MAX)
		return false;
	streams_collect(pool, &every_stream);
	pool_release(pool, sub_or_zero(before, round_up(size, pool->supply.increments.unit)));
	if (pool->supply.reserved >= before)
		return false;
	rescue->releases++;
	return true;
}

static bool rescue_slack(struct rescue *rescue)
{
	if (rescue->cut_slack)
		return false;
	rescue->cut_slack = true;
	return pool_cut_slack(rescue->request->pool);
}

static bool rescue_clients(struct rescue *rescue)
{
	if (rescue->asked_clients)
		return false;
	rescue->asked_clients = true;
	return clients_trim(rescue->request->pool);
}

/*
 * Freezes the idle memory of lanes other than @own, or unfreezes all. While it is frozen, even its
 * own stream cannot reuse it. Otherwise a busy stream would keep taking and freeing it, and it
 * would never become clean for the request that waits.
 */
static void lanes_freeze(struct pinned_pool *pool, const struct heap_bins *own, bool freeze)
{
	struct heap *heap = &pool->supply.heap;
	struct timeline *timeline;
	struct lane *lane;

	streams_for_each(timeline, pool) {
		lanes_for_each(lane, &pool->arenas, timeline) {
			if (!freeze)
				heap_move(heap, &lane->frozen, UINT64_MAX, &lane->idle,
					  timeline->marked);
			else if (!timeline_is_captured(timeline) &&
				 !heap_bins_have(own, &lane->idle))
				heap_move(heap, &lane->idle, UINT64_MAX, &lane->frozen,
					  timeline->marked);
		}
	}
}

/* Bytes that wait for a stream or a graph, not counting the bins in @own. */
static size_t pool_withheld(struct pinned_pool *pool, const struct heap_bins *own)
{
	size_t bytes = pool_pending(pool);
	struct timeline *timeline;

	streams_for_each(timeline, pool)
		bytes += lanes_withheld(&pool->arenas, timeline, own);
	return bytes;
}

/*
 * Fences the streams that hold memory back, and waits until the deadline at most. Returns true as
 * soon as some of that memory has become available. A wait for the whole GPU stalls other threads,
 * so it comes only when no fence is left to wait for.
 */
static bool rescue_wait_for(struct rescue *rescue, const struct heap_bins *own)
{
	struct request *request = rescue->request;
	struct timeline *timeline = request->timeline;
	struct pinned_pool *pool = request->pool;
	size_t before = pool_withheld(pool, own);
	const struct sweep sweep = { .own = own };
	uint64_t deadline = rescue->deadline;
	bool expected, whole, cleared = false;

	lanes_freeze(pool, own, true);
	if (timeline && stream_withholds(pool, timeline, own) &&
	    timeline_lacks_fence(timeline, timeline->marked))
		stream_fence(pool, timeline, request->stream->handle);
	streams_fence(pool, &sweep);

	expected = streams_expected(pool, &sweep);
	whole = (!expected || clock_ns() >= deadline) &&
		(held_for_gpu(&pool->held) || streams_stranded(pool, own));
	if (whole) {
		waiter_ask(pool);
		deadline = MAX(deadline, clock_ns() + WAITER_LINGER_NS);
	}
	expected |= whole;
	for (uint64_t step = WAIT_STEP_MIN_NS; expected && !cleared;
	     step = MIN(2 * step, WAIT_STEP_MAX_NS)) {
		monitor_sleep(&pool->monitor, step);
		streams_collect(pool, &sweep);
		expected = whole ? pool->waiter.running : streams_expected(pool, &sweep);
		cleared = pool_withheld(pool, own) < before ||
			  (!expected && !(whole && pool->waiter.failed));
		expected &= clock_ns() < deadline;
	}
	cleared |= pool_withheld(pool, own) < before;
	lanes_freeze(pool, own, false);
	return cleared;
}

static bool rescue_wait(struct rescue *rescue)
{
	struct request *request = rescue->request;
	struct pinned_pool *pool = request->pool;
	/*
	 * The request can already use its own lane's memory. Waiting for that helps only if no view
	 * can be made of it, so that it has to be released and obtained anew.
	 */
	bool own_too = request->no_views || !pool->supply.obtained.remappable;

	if (rescue->waited && clock_ns() >= rescue->deadline)
		return false;
	rescue->waited = true;
	if (!rescue_wait_for(rescue, own_too ? &(struct heap_bins){ 0 } : &request->bins))
		return false;
	rescue->releases = 0;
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
	monitor_unlock(&pool->monitor);
	again = fn(pool, request->block->requested, arg);
	monitor_lock(&pool->monitor);
	rescue->releases = 0;
	rescue->merged = false;
	rescue->waited = false;
	return again;
}

/* Whether the request would fit if the pool gave up everything but its live blocks. */
static bool rescue_has_hope(struct rescue *rescue)
{
	struct pinned_pool *pool = rescue->request->pool;

	if (supply_available(&pool->supply, &rescue->memory))
		rescue->memory = (struct availability){ 0 };
	caches_fold(&pool->caches);
	return sub_or_zero(pool->supply.reserved + pool->supply.growing,
			   caches_live(&pool->caches)) +
		       rescue->memory.available >=
	       rescue->request->block->size;
}

/* Takes the next step that may free memory. Returns true if the request is worth trying again. */
static bool rescue_step(struct rescue *rescue)
{
	struct pinned_pool *pool = rescue->request->pool;

	if (rescue_slack(rescue))
		return true;
	if (rescue_has_hope(rescue)) {
		/* Another thread is adding or releasing memory, which may be all that we lack. */
		if ((pool->supply.growing || pool->releasing) && clock_ns() < rescue->deadline) {
			monitor_wait(&pool->monitor);
			return true;
		}
		/* Work that ends during the first release leaves nothing to wait for. */
		if (rescue_privates(rescue->request) || rescue_release(rescue) ||
		    rescue_wait(rescue) || rescue_release(rescue) || rescue_merge(rescue))
			return true;
	}
	return rescue_clients(rescue) || rescue_callback(rescue);
}

static int rescue_fail(const struct rescue *rescue)
{
	struct pinned_pool *pool = rescue->request->pool;
	size_t live = caches_live(&pool->caches),
	       pending = pool_withheld(pool, &rescue->request->bins);

	return error_set(
		ENOMEM,
		"out of %s memory: %s requested, %s live, %s cached, %s pending, %s free: %s",
		pool->on_device ? "device" : "pinned host",
		SIZE_TEXT(rescue->request->block->requested), SIZE_TEXT(live),
		SIZE_TEXT(sub_or_zero(pool->supply.reserved, live + pending)), SIZE_TEXT(pending),
		SIZE_TEXT(rescue->memory.available), rescue->cause);
}

int request_rescue(struct request *request)
{
	struct rescue rescue = {
		.request = request,
		.deadline = clock_ns() +
			    (uint64_t)request->pool->supply.config.settings.max_wait_ms * NS_PER_MS,
	};
	int err;

	request->pool->was_short = true;
	request->urgent = true;
	request_shape(request, false);
	err = request_try(request);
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
