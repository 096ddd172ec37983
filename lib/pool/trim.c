// SPDX-License-Identifier: MIT
/* Giving memory back to the source. */
#include <stdlib.h>

#include "pool/arena.h"
#include "pool/cache.h"
#include "pool/view.h"

/* Time for a fence on an idle stream to pass. */
#define TRIM_LINGER_NS (2 * NS_PER_MS)

/* A taken range is in no bin, which leaves that link free for lists of our own. */
static void chain_add(struct list *chain, struct heap_range *range)
{
	list_add_tail(chain, &range->by_stamp);
}

static struct heap_range *chain_pop(struct list *chain)
{
	struct heap_range *range = list_first(chain, struct heap_range, by_stamp);

	if (range)
		list_del(&range->by_stamp);
	return range;
}

/* A page must outlast every mapping of it, or the GPU and the CPU could see different ones. */
static int extent_shield(struct pinned_pool *pool, const struct heap_bins *bins,
			 const struct extent *extent, struct list *shielded)
{
	uintptr_t at = extent->addr, end = at + extent->size;

	while (at < end) {
		struct heap_range *range = heap_find(&pool->heap, at);
		uintptr_t stop = MIN(end, range->addr + range->size);

		if (heap_bins_have(bins, range->bin)) {
			if (heap_stock(&pool->heap, 1))
				return -ENOMEM;
			chain_add(shielded, heap_take(&pool->heap, range, at, stop - at));
		}
		at = stop;
	}
	return 0;
}

/* The part of a free range that can be released, taking not much more than @excess. */
static struct extent range_spare(const struct heap_range *range, size_t excess)
{
	struct span *span = range->span;
	struct extent grains;

	if (!span->divisible)
		return (struct extent){ span, span->addr,
					range->size == span->size ? span->size : 0 };
	grains = range_grains(range);
	excess = MIN(round_up(excess, span->grain), grains.size);
	return (struct extent){ span, grains.addr + grains.size - excess, excess };
}

/* Takes ranges out of @bin, the largest first; those larger than *@excess only if @overshoot. */
static int bin_choose(struct pinned_pool *pool, struct heap_bin *bin, size_t *excess,
		      bool overshoot, struct list *chosen)
{
	struct heap_range *range, *next;

	for (range = heap_smaller(bin, NULL); range && *excess && range->size >= SOURCE_GRAIN;
	     range = next) {
		struct extent spare = range_spare(range, *excess);

		next = heap_smaller(bin, range);
		if (!spare.size || (!overshoot && spare.size > round_up(*excess, SOURCE_GRAIN)))
			continue;
		if (heap_stock(&pool->heap, 1))
			return -ENOMEM;
		chain_add(chosen, heap_take(&pool->heap, range, spare.addr, spare.size));
		*excess = sub_or_zero(*excess, spare.size);
	}
	return 0;
}

static int ranges_choose(struct pinned_pool *pool, size_t keep, struct list *chosen)
{
	struct heap_bins bins = { { &pool->retired, &pool->general.clean }, 2 };
	size_t excess = sub_or_zero(pool->reserved, keep);
	struct heap_range *range;
	struct list shielded;
	int err = 0;

	list_init(&shielded);
	for (struct view *view = view_first(pool); view && !err; view = view_after(pool, view)) {
		for (size_t i = 0; i < view->extent_count && !err; i++)
			err = extent_shield(pool, &bins, &view->extents[i], &shielded);
	}
	err = err ?: bin_choose(pool, &pool->retired, &excess, true, chosen);
	err = err ?: bin_choose(pool, &pool->general.clean, &excess, false, chosen);
	err = err ?: bin_choose(pool, &pool->general.clean, &excess, true, chosen);
	while ((range = chain_pop(&shielded)))
		arena_keep(&pool->general, range);
	return err;
}

/* The range leaves the heap first, since its addresses may come back through another growth. */
static int range_release(struct pinned_pool *pool, struct heap_range *range)
{
	struct extent extent = { range->span, range->addr, range->size };
	int err;

	heap_remove(&pool->heap, range);
	operation_begin(pool);
	err = pool->source->ops->release(pool->source, &extent);
	operation_end(pool);

	if (!err)
		pool->reserved -= extent.size;
	else if (!heap_stock(&pool->heap, 1))
		arena_keep(&pool->general,
			   heap_add(&pool->heap, extent.span, extent.addr, extent.size));
	return err;
}

int pool_release(struct pinned_pool *pool, size_t keep)
{
	struct heap_range *range;
	struct list chosen;
	int err;

	if (pool->reserved <= keep)
		return 0;
	err = views_unmap(pool, 0);
	while (pool->unmapping || pool->releasing)
		pool_await(pool);
	list_init(&chosen);
	err = ranges_choose(pool, keep, &chosen) ?: err;

	pool->releasing = true;
	while ((range = chain_pop(&chosen)))
		err = range_release(pool, range) ?: err;
	pool->releasing = false;
	pthread_cond_broadcast(&pool->changed);
	return err;
}

static bool graphs_are_dying(struct pinned_pool *pool)
{
	struct lane *lane;

	list_for_each(lane, &pool->lanes, link) {
		if (lane->graph_count && lane_withheld(lane, NULL) &&
		    (!lane->arena->id || !lane->arena->refs))
			return true;
	}
	return false;
}

/* Makes clean all that can be without waiting for work. */
static void pool_settle(struct pinned_pool *pool)
{
	uint64_t deadline = clock_ns() + GRAPH_LINGER_NS;

	lanes_poll(pool, NULL);
	caches_drain(pool);
	lanes_fence(pool, FENCE_BLOCKING, &(struct heap_bins){ 0 });
	lanes_linger(pool, NULL, TRIM_LINGER_NS);
	while (graphs_are_dying(pool) && clock_ns() < deadline) {
		pool_sleep(pool, NS_PER_MS);
		lanes_poll(pool, NULL);
	}
	arenas_surrender(pool);
}

static int pool_trim(struct pinned_pool *pool, size_t keep)
{
	int err;

	reserve_stop(pool);
	if (pool->reserved <= keep)
		return 0;
	pool_extension_trim(pool);
	pool_settle(pool);
	err = pool_release(pool, keep);
	pool->high_water = 0;

	/* A region goes whole or not at all, so get back what was to be kept of it. */
	keep = round_down(keep, pool->appetite.unit);
	if (!err && pool->reserved < keep)
		pool_grow(pool, keep - pool->reserved, 0, NULL);
	return err;
}

int pinned_trim(struct pinned_pool *pool, size_t keep)
{
	int err;

	if (!pool)
		return error_null("the pool");
	if (pool->inherited || cuda_exiting())
		return 0;
	pool_lock(pool);
	err = ERROR_IF_FAILED(pool_trim(pool, keep));
	pool_unlock(pool);
	return err;
}

/* A graph's launches can be on any stream, and outlast the graph. */
static bool graphs_finish(struct pinned_pool *pool, struct lane *lane)
{
	struct cuda_scope scope;
	int err;

	lane_poll(pool, lane);
	if (!lane->graph_count)
		return true;
	pool_unlock(pool);
	err = cuda_enter(&scope, lane->ctx);
	if (!err) {
		err = context_fence(lane->ctx, NULL, true);
		cuda_leave(&scope);
	}
	pool_lock(pool);
	return !err;
}

static bool stream_finish(struct pinned_pool *pool, struct lane *lane)
{
	lane_finish(pool, lane);
	if (!lane_fence_blind(pool, lane, FENCE_BLOCKING))
		lane_finish(pool, lane);
	/* No work runs in a context that is broken. */
	return lane->done >= lane->used || lane->failure;
}

int pool_finish(struct pinned_pool *pool)
{
	bool finished = true;
	struct lane *lane;

	caches_drain(pool);
	blocks_stamp(pool);
	list_for_each(lane, &pool->lanes, link) {
		lane_hold(lane);
		finished &= lane_is_captured(lane) ? graphs_finish(pool, lane) :
						     stream_finish(pool, lane);
		lane_put(lane);
	}
	if (finished || cuda_exiting())
		return 0;
	return error_set(
		EBUSY,
		"the streams that use the pool cannot be waited for now; end any graph capture first");
}

int pool_release_all(struct pinned_pool *pool)
{
	struct source *source = pool->source;
	const struct heap_range *range;
	struct view *view;
	int err = 0;

	while ((view = view_first(pool))) {
		operation_begin(pool);
		err = source->ops->unmap(source, view->extents, view->addr, view->size) ?: err;
		operation_end(pool);
		view_destroy(pool, view);
	}

	/* Bins no longer matter, so each run of ranges goes as one extent. */
	range = heap_first(&pool->heap);
	while (range) {
		struct extent extent = heap_extent(&pool->heap, &range);

		operation_begin(pool);
		err = source->ops->release(source, &extent) ?: err;
		operation_end(pool);
	}
	return err;
}
