// SPDX-License-Identifier: MIT
/* Where a block comes from: idle memory, new memory, or a view of scattered idle pages. */
#include "pool/request.h"

#include "pool/arena.h"
#include "pool/cache.h"
#include "pool/view.h"

/* From this size a block costs no more than itself, rounded to a grain. */
#define LARGE_BLOCK (64 * MIB)
/* A smaller one may bring this much with it, where growth cannot extend what is there. */
#define GROW_AHEAD_MAX (32 * MIB)
#define SMALL_VIEWS_MAX 32
#define RUN_SEARCH_MAX 256
/* Memory behind streams that we cannot reach, from which a context fence is worth its risk. */
#define STRANDED_MAX (64 * MIB)
/* A fence on an idle stream passes within this, and any growth takes longer. */
#define FENCE_LINGER_NS (20 * NS_PER_US)

int pool_stream_open(struct pinned_pool *pool, CUstream handle, uint64_t quick_id,
		     struct stream *stream)
{
	CUcontext ctx = NULL, current = NULL;
	int err = 0;

	/* During exit no work can be queued any more, nor be asked about. */
	if (!cuda_exiting())
		err = pool->source->ops->context(pool->source, &ctx);
	if (err || !ctx) {
		*stream = (struct stream){ .handle = handle ?: CU_STREAM_LEGACY };
		return err;
	}
	/* Host memory serves every device, so there a default stream is the caller's. */
	if (!pool->on_device && stream_is_default(handle) && !cuda.ctx_current(&current) && current)
		ctx = current;
	return stream_open(stream, handle, ctx, quick_id);
}

static bool request_place(struct request *request, struct heap_range *range)
{
	struct block *block = request->block;
	struct heap *heap = &request->pool->heap;

	if (!range || heap_stock(heap, 1))
		return false;
	block->range = heap_take(heap, range, range->addr, block->size);
	return true;
}

/* The best fit in one range. A private pool looks to its own two bins first. */
static bool request_fit(struct request *request, const struct heap_bins *bins)
{
	struct heap_range *best = NULL;

	for (unsigned int i = 0; i < bins->count; i++) {
		struct heap_range *range = heap_fit(bins->bin[i], request->block->size);

		if (range && (!best || range->size < best->size))
			best = range;
		if (best && bins->bin[i] == &request->block->arena->clean)
			break;
	}
	return request_place(request, best);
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
			     heap_fit_run(&request->pool->heap, bins, request->block->size));
}

bool request_reuse(struct request *request, const struct heap_bins *bins)
{
	return request_fit(request, bins) || request_fit_run(request, bins) ||
	       view_reuse(request->pool, bins, request->block);
}

/*
 * Whether other streams hold enough behind fences that have not been recorded.
 * A context fence invalidates any capture that we have not been told of, so it
 * is not taken for a small gain.
 */
static bool request_wants_context_fence(const struct request *request)
{
	const struct pinned_pool *pool = request->pool;
	size_t size = request->block->size, idle = 0;
	bool awaited = false;
	struct lane *lane;

	if (request->stream->capture)
		return false;
	list_for_each(lane, &pool->lanes, link) {
		if (lane->stream_id == STREAM_ID_LEGACY || !lane_needs_fence(lane))
			continue;
		awaited |= lane_is_awaited(lane);
		if (!lane->arena->id || !lane->arena->refs || lane->arena == request->block->arena)
			idle += heap_bins_have(&request->bins, &lane->idle) ?
					0 :
					MIN(lane->idle.bytes, lane->unfenced_bytes);
	}
	return (awaited && pool->pending >= MAX(size, STRANDED_MAX)) ||
	       (idle >= MIN(STRANDED_MAX, pool->reserved / 2) && idle >= size / 2 && idle);
}

static bool request_reclaim(struct request *request)
{
	struct pinned_pool *pool = request->pool;
	const struct heap_bins *bins = &request->bins;
	bool fenced = false;

	/* In this order, or drained blocks would coalesce with finished memory and hold it back. */
	lanes_poll(pool, bins);
	caches_drain(pool);
	if (request_reuse(request, bins))
		return true;

	/* This stream's own handle is at hand, for the blocks that wait for it. */
	if (request->general_lane && lane_is_awaited(request->general_lane))
		fenced = !lane_fence(pool, request->general_lane, request->stream);
	fenced |= lanes_fence(
		pool, request_wants_context_fence(request) ? FENCE_CONTEXT : FENCE_HARMLESS, bins);
	if (!fenced)
		return false;
	lanes_linger(pool, bins, FENCE_LINGER_NS);
	return request_reuse(request, bins);
}

/* Idle bytes just below where the source would grow. */
static size_t request_tail(const struct request *request, uintptr_t frontier)
{
	const struct heap *heap = &request->pool->heap;
	const struct heap_range *range;
	uintptr_t start = frontier;

	while (start && (range = heap_find(heap, start - 1)) &&
	       heap_bins_have(&request->bins, range->bin))
		start = range->addr;
	return frontier - start;
}

/* The most that the pool may hold before it prefers a view to growth. */
static size_t request_allowance(const struct request *request, size_t high)
{
	const struct pinned_pool *pool = request->pool;

	/* Just under 5%: the more slack there is, the fewer views are needed. */
	if (pool->on_device)
		return high + high / 21;
	/* Every host view is a lasting registration, so churn of small blocks gets some slack. */
	if (request->block->size < LARGE_BLOCK && pool->remaps >= SMALL_VIEWS_MAX)
		return high + high / 4 + LARGE_BLOCK;
	return high;
}

/* These return -EAGAIN if another thread has taken the memory that they counted on. */

static int request_extend(struct request *request, size_t need, bool adjoins)
{
	struct pinned_pool *pool = request->pool;
	size_t want = 0;
	int err;

	if (!adjoins && need < LARGE_BLOCK)
		want = MIN(pool->reserved / 8, GROW_AHEAD_MAX);
	err = pool_grow(pool, need, want, NULL);
	if (err == -ENOMEM && want > need)
		err = pool_grow(pool, need, 0, NULL);
	if (err)
		return err;
	return request_reuse(request, &request->bins) ? 0 : -EAGAIN;
}

static int request_stitch(struct request *request)
{
	size_t size = request->block->size, material = view_material(&request->bins, size);
	struct pinned_pool *pool = request->pool;
	int err;

	if (material < size) {
		size_t before = pool->reserved;

		err = request_extend(request, size - material, true);
		if (err != -EAGAIN)
			return err;
		if (!pool->obtained.remappable) {
			request->no_views = true;
			pool_release(pool, before);
			return -EAGAIN;
		}
	}
	err = view_create(pool, &request->bins, request->block);
	if (!err || err == -EAGAIN)
		return err;
	/* New memory may still do, from a backend that needs no registration. */
	request->no_views = true;
	return -EAGAIN;
}

static int request_grow(struct request *request)
{
	struct pinned_pool *pool = request->pool;
	size_t size = request->block->size, unit = pool->appetite.unit;
	uintptr_t frontier =
		pool->source->ops->frontier(pool->source, atomic_load(&pool->generation));
	size_t tail = request_tail(request, frontier), need, high, saving = 0;
	bool frugal;
	int err;

	need = round_up(tail < size ? size - tail : size, unit);
	if (!request->no_views)
		saving = sub_or_zero(
			need,
			round_up(sub_or_zero(size, view_material(&request->bins, size)), unit));

	caches_fold(pool);
	high = MAX(pool->high_water, pool_live(pool) + pool->pending + size);
	frugal = pool->reserved + pool->growing + need > request_allowance(request, high) &&
		 saving && saving >= MIN(need, high / 128);
	if (frugal && views_have_room(pool))
		return request_stitch(request);

	err = request_extend(request, need, frontier);
	return err == -ENOMEM && saving ? request_stitch(request) : err;
}

int request_try(struct request *request)
{
	struct pinned_pool *pool = request->pool;

	for (;;) {
		int err;

		if (request_reclaim(request))
			return 0;
		err = heap_stock(&pool->heap, 1) ?: request_grow(request);
		if (err != -EAGAIN)
			return err;
	}
}

static void request_add_bin(struct request *request, struct heap_bin *bin)
{
	if (!heap_bins_have(&request->bins, bin))
		request->bins.bin[request->bins.count++] = bin;
}

static int request_prepare(struct request *request)
{
	struct pinned_private *arena = request->block->arena;
	const struct stream *stream = request->stream;
	struct pinned_pool *pool = request->pool;
	int err = 0;

	if (stream_is_named(stream)) {
		err = lane_get(pool, stream, &pool->general, &request->general_lane);
		if (!err && pool->on_device)
			err = lane_get(pool, stream, arena, &request->lane);
	}
	if (request->lane)
		request_add_bin(request, &request->lane->idle);
	request_add_bin(request, &arena->clean);
	if (request->lane && !stream->capture)
		request_add_bin(request, &request->general_lane->idle);
	request_add_bin(request, &pool->general.clean);

	/* The CPU ignores stream order, so host memory waits even for the stream that it is on. */
	if (!err && !pool->on_device && request->general_lane) {
		err = block_wait_for(request->block, request->general_lane);
		arena->captured |= arena->id && stream->capture;
	}
	return err;
}

static void *request_finish(struct request *request)
{
	const struct stream *stream = request->stream;
	struct pinned_pool *pool = request->pool;
	struct block *block = request->block;
	uintptr_t addr = block->view ? block->view->addr : block->range->addr;
	const struct span *span = block->view ? block->view->extents[0].span : block->range->span;
	bool tracked = block->arena->id || block->use_count || stream->capture ||
		       stream->handle == CU_STREAM_PER_THREAD;

	if (block->range)
		block->range->user = block;
	block->lane = lane_hold(request->lane);
	block->stream_id = block->lane ? stream->id : 0;
	block->handle = block->lane ? stream->handle : NULL;
	block->generation = span->generation;
	block->arena->allocated += block->arena->id ? block->size : 0;
	block_insert(pool, block, addr);
	block_set_state(block, tracked ? BLOCK_TRACKED : BLOCK_SIMPLE);

	pool->allocs++;
	usage_add(pool, (int64_t)block->requested, (int64_t)block->size);
	pool->high_water = MAX(pool->high_water, pool_live(pool) + pool->pending);
	return (void *)addr;
}

static int request_serve(struct request *request, struct cache *cache)
{
	int err = request_prepare(request);

	if (err)
		return err;
	/* Held any longer, large blocks would keep their neighbours from coalescing. */
	if (cache)
		cache_drain_large(cache);
	if (request_fit(request, &request->bins))
		return 0;
	err = request_try(request);
	return err == -ENOMEM ? request_rescue(request) : err;
}

int request_run(struct pinned_pool *pool, struct pinned_private *arena, size_t size,
		const struct stream *stream, void **ptr)
{
	struct request request = { .pool = pool, .stream = stream };
	struct cache *cache = cache_attach(pool);
	struct block *block;
	int err = -ENOMEM;

	pool_lock(pool);
	block = block_create(pool);
	if (block) {
		block->requested = size;
		block->size = round_up(size, pool->alignment);
		block->arena = arena_hold(arena ?: arena_for(pool, stream));
		request.block = block;
		err = request_serve(&request, cache);
	}
	if (!err) {
		block->epoch = cache ? cache->epoch : 0;
		*ptr = request_finish(&request);
		if (request.general_lane)
			lane_tend(pool, request.general_lane, stream);
	} else if (block) {
		arena_put(block->arena);
		block_destroy(pool, block);
	}
	lane_put(request.lane);
	lane_put(request.general_lane);
	pool_unlock(pool);
	return err;
}
