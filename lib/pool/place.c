// SPDX-License-Identifier: MIT
/* Serving a request from idle memory, and getting that back from caches and streams. */
#include "pool/request.h"

#define RUN_SEARCH_MAX 256
/* Memory behind streams that we cannot reach, from which a context fence is worth its risk. */
#define STRANDED_MAX (64 * MIB)
/* A fence on an idle stream passes within this, and any growth takes longer. */
#define FENCE_LINGER_NS (20 * NS_PER_US)
/* A miss asks this many streams, and one more for each MiB that it would have to grow by. */
#define SWEEP_MIN 16

static bool request_place(struct request *request, struct heap_range *range)
{
	struct block *block = request->block;
	struct heap *heap = &request->pool->supply.heap;
	uintptr_t addr;

	if (!range || heap_stock(heap, 1))
		return false;
	addr = heap_start(heap, range, block->size);
	while (addr >= range->addr + range->size)
		range = heap_above(heap, range);
	block->range = heap_take(heap, range, addr, block->size);
	return true;
}

/* A private pool looks to its own two bins first. */
static bool request_fit_among(struct request *request, const struct heap_bins *bins, bool apart)
{
	struct heap_range *best = NULL;

	for (unsigned int i = 0; i < bins->count; i++) {
		struct heap_range *range = heap_fit(bins->bin[i], request->block->size, apart);

		if (range && (!best || range->size < best->size))
			best = range;
		if (best && bins->bin[i] == &request->block->arena->clean)
			break;
	}
	return request_place(request, best);
}

bool request_fit(struct request *request, const struct heap_bins *bins)
{
	bool small = request_is_small(request);

	return request_fit_among(request, bins, small) ||
	       (!request->apart && request_fit_among(request, bins, !small));
}

/* Across ranges of several bins. The search skips the fullest bin's, so it is bounded. */
static bool request_fit_run(struct request *request, const struct heap_bins *bins)
{
	size_t ranges = 0, most = 0;

	for (unsigned int i = 0; i < bins->count; i++) {
		ranges += bins->bin[i]->count;
		most = MAX(most, bins->bin[i]->count);
	}
	return ranges - most <= RUN_SEARCH_MAX &&
	       request_place(request,
			     heap_fit_run(&request->pool->supply.heap, bins, request->block->size));
}

bool request_reuse(struct request *request, const struct heap_bins *bins)
{
	struct block *block = request->block;

	if (request_fit(request, bins))
		return true;
	if (request->apart)
		return false;
	return request_fit_run(request, bins) ||
	       (block->view = view_reuse(&request->pool->views, bins, block->size));
}

/*
 * Whether other streams hold enough behind fences that have not been recorded.
 * A context fence invalidates any capture that we have not been told of, so it
 * is not taken for a small gain.
 */
static bool request_wants_context_fence(const struct request *request, const struct sweep *sweep)
{
	struct pinned_pool *pool = request->pool;
	size_t size = request->block->size, idle = 0;
	struct timeline *timeline;
	bool awaited = false;
	struct lane *lane;

	if (request->stream->capture)
		return false;
	sweep_for_each(timeline, pool, sweep) {
		if (timeline->stream_id == STREAM_ID_LEGACY)
			continue;
		awaited |= timeline_lacks_fence(timeline, timeline->awaited);
		if (pool->timelines.strict)
			continue;
		lanes_for_each(lane, &pool->arenas, timeline) {
			if (!arena_is_private(lane->arena) || lane->arena == request->block->arena)
				idle += MIN(lane_withheld(lane, &request->bins),
					    lane_unfenced(lane));
		}
	}
	return (awaited && pool->blocks.pending >= MAX(size, STRANDED_MAX)) ||
	       (idle >= MIN(STRANDED_MAX, pool->supply.reserved / 2) && idle >= size / 2 && idle);
}

/* If streams take turns to miss, each may be waiting for memory that another has freed. */
static void request_note_miss(const struct request *request)
{
	struct pinned_pool *pool = request->pool;
	uint64_t name = request->stream->id ?: STREAM_ID_LEGACY;

	if (pool->last_miss && pool->last_miss != name && !pool->timelines.strict)
		pool->fences_owed = FENCES_OWED_WHEN_SHARED;
	pool->last_miss = name;
}

bool request_reclaim(struct request *request)
{
	struct pinned_pool *pool = request->pool;
	const struct heap_bins *bins = &request->bins;
	const struct sweep sweep = { bins, request->urgent ? 0 : SWEEP_MIN + request->exact / MIB };
	bool fenced = false;

	request_note_miss(request);
	sweep_turn(pool, &sweep);
	if (request->urgent)
		caches_wake(&pool->caches);
	/* In this order, or drained blocks would coalesce with finished memory and hold it back. */
	streams_collect(pool, &sweep);
	caches_drain(&pool->caches);
	if (request_reuse(request, bins))
		return true;

	/* This stream's own handle is at hand, for the blocks that wait for it. */
	if (request->timeline &&
	    timeline_lacks_fence(request->timeline, request->timeline->awaited))
		fenced = !stream_fence(pool, request->timeline, request->stream->handle);
	fenced |= streams_fence(
		pool, request_wants_context_fence(request, &sweep) ? FENCE_CONTEXT : FENCE_HARMLESS,
		&sweep);
	if (!fenced)
		return false;
	streams_linger(pool, &sweep, FENCE_LINGER_NS);
	return request_reuse(request, bins);
}
