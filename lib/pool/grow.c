// SPDX-License-Identifier: MIT
/* When idle memory does not serve: whether to grow the pool or make a view, and by how much. */
#include "pool/request.h"

/* A smaller pool has no large pieces, so small blocks need not lie apart in it. */
#define APART_FROM (256 * MIB)
/* From this size a block costs no more than itself, rounded to a grain. */
#define LARGE_BLOCK (64 * MIB)
/* A smaller one may bring this much with it, where growth cannot extend what is there. */
#define GROW_AHEAD_MAX (32 * MIB)
#define SMALL_VIEWS_MAX 32
/* Idle views cost page tables in the driver and on the GPU: about 2 MiB a GiB on the host. */
#define IDLE_VIEWS_MAX 256
#define IDLE_BYTES_PER_RESERVED 4
#define IDLE_BYTES_BASE (16 * GIB)

/* Idle bytes just below where the source would grow. */
static size_t request_tail(const struct request *request, uintptr_t next)
{
	const struct heap *heap = &request->pool->supply.heap;
	const struct heap_range *range;
	uintptr_t start = next;

	while (start && (range = heap_find(heap, start - 1)) &&
	       heap_bins_have(&request->bins, range->bin))
		start = range->addr;
	return sub_or_zero(next, round_up(start, heap->page));
}

/* The most that the pool may hold before it prefers a view to growth. */
static size_t request_allowance(const struct request *request, size_t high)
{
	const struct pinned_pool *pool = request->pool;

	/*
	 * About 3% more at first. A job that has had all its memory remapped twice is
	 * not going to settle, and earns up to 50% more, which spares it most views.
	 */
	if (pool->on_device)
		return high + high / 32 +
		       MIN(sub_or_zero(pool->views.made_bytes, 2 * high) / 8, high / 2);
	/* Host views are lasting registrations, so many small ones earn room to grow. */
	if (request->block->size < LARGE_BLOCK && pool->views.made >= SMALL_VIEWS_MAX)
		return high + high / 4 + LARGE_BLOCK;
	return high;
}

/* These return -EAGAIN if another thread has taken the memory that they counted on. */

static int request_extend(struct request *request, size_t need, size_t want)
{
	struct demand demand = { need, want, request->block->size, request->apart, NULL };
	struct pinned_pool *pool = request->pool;
	int err = pool_grow(pool, demand);

	if (err == -ENOMEM && want > need) {
		demand.want = 0;
		err = pool_grow(pool, demand);
	}
	if (err)
		return err;
	return request_reuse(request, &request->bins) ? 0 : -EAGAIN;
}

static size_t request_high(const struct request *request)
{
	const struct pinned_pool *pool = request->pool;

	return MAX(pool->high_water, pool_in_use(pool) + request->block->size);
}

/* Growth by less than a piece is rounded up, but not past 1/128 over the peak. */
static size_t request_ahead(const struct request *request)
{
	const struct supply *supply = &request->pool->supply;
	size_t high = request_high(request);
	size_t most = MIN(request_allowance(request, high), high + high / 128);
	size_t spare = sub_or_zero(most, supply->reserved + supply->growing);

	return MIN(supply_piece(supply, request->block->size), spare);
}

static bool views_are_few(const struct pinned_pool *pool)
{
	const struct views *views = &pool->views;

	return views->idle_count < IDLE_VIEWS_MAX &&
	       views->idle_bytes <=
		       IDLE_BYTES_BASE + IDLE_BYTES_PER_RESERVED * pool->supply.reserved;
}

/* Unmaps the oldest idle views. Those that work may still use are fenced, to go later. Unlocks. */
static void views_evict(struct pinned_pool *pool)
{
	struct views *views = &pool->views;
	struct view *oldest;

	/* No fence helps a view that a graph holds. */
	list_for_each(oldest, &views->idle, link) {
		if (!oldest->timeline || !oldest->timeline->graph_count)
			break;
	}
	if (oldest && oldest->timeline && oldest->point > timeline_cleared(oldest->timeline)) {
		if (pool->timelines.strict)
			timeline_fence_context(oldest->timeline, FENCE_CONTEXT);
		else if (timeline_lacks_fence(oldest->timeline, oldest->point))
			timeline_fence_blind(oldest->timeline, FENCE_HARMLESS);
	}
	/* Where unmapping stalls the process, it is done seldom and in bulk. */
	views_unmap(views, pool->source->slow_release ? views->idle_count / 2 :
							sub_or_zero(views->idle_count, 2));
}

static int request_remap(struct request *request)
{
	size_t size = request->block->size, material = view_material(&request->bins, size);
	struct pinned_pool *pool = request->pool;
	int err;

	if (material < size) {
		size_t before = pool->supply.reserved;

		err = request_extend(request, size - material, request_ahead(request));
		if (err != -EAGAIN)
			return err;
		if (!pool->supply.obtained.remappable) {
			request->no_views = true;
			pool_release(pool, before);
			return -EAGAIN;
		}
	}
	if (!views_are_few(pool))
		views_evict(pool);
	err = view_create(&pool->views, &request->bins, size, request->block->arena,
			  &request->block->view);
	if (!err || err == -EAGAIN)
		return err;
	/* New memory may still do, from a backend that needs no registration. */
	request->no_views = true;
	return -EAGAIN;
}

static int request_grow(struct request *request)
{
	struct pinned_pool *pool = request->pool;
	size_t size = request->block->size, unit = pool->supply.increments.unit;
	uintptr_t next =
		pool->source->ops->next_address(pool->source, pool->supply.config.generation);
	size_t tail = request_tail(request, next), need, want = 0, high, saving = 0;
	bool frugal;
	int err;

	if (request->apart)
		return request_extend(request, size, 0);
	need = round_up(tail < size ? size - tail : size, unit);
	if (!request->no_views)
		saving = sub_or_zero(
			need,
			round_up(sub_or_zero(size, view_material(&request->bins, size)), unit));

	caches_fold(&pool->caches);
	high = request_high(request);
	/* A view is not worth making if it saves only a sliver of the pool. */
	frugal = pool->supply.reserved + pool->supply.growing + need >
			 request_allowance(request, high) &&
		 saving && saving >= MIN(need, high / 128);
	if (frugal && (views_are_few(pool) || !pool->source->slow_release))
		return request_remap(request);

	if (next)
		want = request_ahead(request);
	else if (need < LARGE_BLOCK)
		want = MIN(pool->supply.reserved / 8, GROW_AHEAD_MAX);
	err = request_extend(request, need, want);
	return err == -ENOMEM && saving ? request_remap(request) : err;
}

/* Small blocks may take the pool 1/64 past its allowance, unless memory is short. */
static bool request_may_grow_apart(const struct request *request)
{
	const struct supply *supply = &request->pool->supply;

	return supply->reserved >= APART_FROM && !request->urgent && !request->pool->was_short &&
	       supply_room(supply) >= SOURCE_GRAIN &&
	       supply->reserved - supply->reserved / 64 <=
		       request_allowance(request, request_high(request));
}

void request_shape(struct request *request, bool missed)
{
	struct pinned_pool *pool = request->pool;
	const struct supply *supply = &pool->supply;
	size_t size = request->exact, room;

	/* A graph keeps its blocks for good, so slack would be wasted on it. */
	if (!request->urgent && !request->stream->capture)
		size = slack_size(&pool->slack, size, missed);
	if (size > request->exact && supply_cap(supply) != SETTING_NO_LIMIT) {
		caches_fold(&pool->caches);
		room = sub_or_zero(supply_cap(supply), pool_in_use(pool));
		size = MAX(MIN(size, round_down(room, SOURCE_GRAIN)), request->exact);
	}
	request->block->size = size;
	request->apart = request_is_small(request) && request_may_grow_apart(request);
}

int request_try(struct request *request)
{
	struct pinned_pool *pool = request->pool;

	for (;;) {
		int err;

		if (request_reclaim(request))
			return 0;
		request_shape(request, true);
		err = heap_stock(&pool->supply.heap, 1) ?: request_grow(request);
		if (err != -EAGAIN)
			return err;
	}
}
