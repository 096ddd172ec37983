// SPDX-License-Identifier: MIT
/* The slow path of an allocation: picks the bins that it may use, finds memory, makes the block. */
#include "pool/policy/request.h"

static void request_add_bin(struct request *request, struct heap_bin *bin)
{
	if (!heap_bins_have(&request->bins, bin))
		request->bins.bin[request->bins.count++] = bin;
}

static int request_prepare(struct request *request)
{
	struct arena *arena = request->block->arena, *general = &arena->set->general;
	const struct stream *stream = request->stream;
	struct pinned_pool *pool = request->pool;
	int err = stream_timeline(pool, stream, &request->timeline);

	if (request->timeline && pool->on_device) {
		err = lane_get(arena, stream, &request->lane);
		if (!err && !stream->capture && arena == general)
			request->general_lane = lane_hold(request->lane);
		else if (!err && !stream->capture)
			err = lane_get(general, stream, &request->general_lane);
	} else if (request->timeline) {
		/*
		 * The CPU does not follow stream order, so a freed host block must wait even for
		 * the stream that it was allocated on.
		 */
		err = block_use(request->block, request->timeline, USE_UNTIL_FREE);
		arena->captured |= arena->id && stream->capture;
	}
	if (request->lane)
		request_add_bin(request, &request->lane->idle);
	request_add_bin(request, &arena->clean);
	if (request->general_lane)
		request_add_bin(request, &request->general_lane->idle);
	request_add_bin(request, &general->clean);
	return err;
}

static int request_serve(struct request *request, struct cache *cache)
{
	int err;

	/* Large blocks left in the cache would keep their free neighbours from coalescing. */
	if (cache)
		cache_drain_large(cache);
	if (request_fit(request, &request->bins))
		return 0;
	err = request_try(request);
	return err == -ENOMEM ? request_rescue(request) : err;
}

static void *request_finish(struct request *request)
{
	const struct stream *stream = request->stream;
	struct pinned_pool *pool = request->pool;
	struct block *block = request->block;
	uintptr_t addr = block->view ? block->view->map.addr : block->range->addr;
	const struct span *span =
		block->view ? block->view->map.extents[0].span : block->range->span;
	bool tracked = block->arena->id || block->use_count || stream->capture ||
		       stream->handle == CU_STREAM_PER_THREAD || block->size > request->exact;

	/* Keep a huge block out of the thread's cache, where it would stay in core dumps. */
	tracked |= span->dumped && block->size >= DUMP_SPARE;
	dump_show(pool, block);
	if (block->view)
		block->view->user = block;
	else
		block->range->user = block;
	block->lane = lane_hold(request->lane);
	block->stream_id = block->lane ? stream->id : 0;
	block->handle = block->lane ? stream->handle : NULL;
	block->generation = span->generation;
	block->forks_from = forks_from_now();
	pool->slack.given |= block->size > request->exact;
	block->arena->allocated += block->arena->id ? block->size : 0;
	block_insert(&pool->blocks, block, addr);
	block_set_state(block, tracked ? BLOCK_TRACKED : BLOCK_SIMPLE);

	pool->caches.allocs++;
	usage_add(&pool->caches, (int64_t)block->requested, (int64_t)block->size);
	pool->high_water = MAX(pool->high_water, pool_in_use(pool));
	return (void *)addr;
}

/* Tells the source through which mapping the block's pages will be used. Unlocks. */
static void request_announce(const struct request *request)
{
	struct pinned_pool *pool = request->pool;
	const struct block *block = request->block;
	struct remapping mapping;
	struct extent extent;
	size_t size = block->size;

	if (!pool->source->ops->use || !pool->views.made)
		return;
	if (block->view) {
		mapping = block->view->map;
	} else {
		extent.span = block->range->span;
		extent.addr = round_down(block->range->addr, SOURCE_GRAIN);
		size += block->range->addr - extent.addr;
		extent.size = round_up(size, SOURCE_GRAIN);
		mapping = (struct remapping){ extent.addr, extent.size, &extent, 1 };
	}
	monitor_unlock(&pool->monitor);
	pool->source->ops->use(pool->source, &mapping, size);
	monitor_lock(&pool->monitor);
}

int pool_alloc(struct pinned_pool *pool, struct cache *cache, struct arena *arena, size_t size,
	       const struct stream *stream, void **ptr)
{
	struct block *block =
		block_create(&pool->blocks, arena ?: route_follow(&pool->arenas, stream));
	struct request request = { .pool = pool, .stream = stream, .block = block };
	int err;

	if (!block)
		return -ENOMEM;
	block->requested = size;
	request.exact = pool_round(pool, size);
	request_shape(&request, false);
	err = request_prepare(&request) ?: request_serve(&request, cache);
	if (err) {
		block_destroy(&pool->blocks, block);
	} else {
		block->epoch = cache ? cache->epoch : 0;
		*ptr = request_finish(&request);
		request_announce(&request);
		stream_tend(pool, request.timeline, request.general_lane, stream->handle);
	}
	lane_put(request.lane);
	lane_put(request.general_lane);
	timeline_put(request.timeline);
	return err;
}
