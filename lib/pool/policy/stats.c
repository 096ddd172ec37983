// SPDX-License-Identifier: MIT
/* The figures that a pool reports. */
#include "pool/policy/streams.h"

void pool_stats(struct pinned_pool *pool, struct pinned_stats *stats)
{
	const struct supply *supply = &pool->supply;
	struct caches *caches = &pool->caches;
	struct timeline *timeline;
	struct cache *cache;

	/* Only poll: streams_collect() moves idle memory, which changes where later blocks go. */
	pool_note_pending(pool);
	held_poll_children(pool);
	streams_poll(pool, &every_stream);
	caches_wake(caches);
	caches_fold(caches);
	usage_add(caches, 0, 0);

	*stats = (struct pinned_stats){
		.requested_bytes = (uint64_t)MAX(caches->live.requested, 0),
		.allocated_bytes = caches_live(caches),
		.pending_bytes = pool_pending(pool),
		.reserved_bytes = supply->reserved,
		.peak_requested_bytes = (uint64_t)caches->peak.requested,
		.peak_allocated_bytes = (uint64_t)caches->peak.allocated,
		.peak_pending_bytes = pool->peak_pending,
		.peak_reserved_bytes = MAX(supply->peak_reserved, supply->reserved),
		.reserving_bytes = reserve_remaining(pool),
		.allocs = caches->allocs,
		.frees = caches->frees,
		.failures = pool->failures,
		.remaps = pool->views.made,
		.driver_calls = pool->source->meter.driver_calls,
		.fault_ns = pool->source->meter.fault_ns,
		.register_ns = pool->source->meter.register_ns,
		.page_size = supply->obtained.page_size,
		.backend = supply->obtained.backend,
		.node = supply->obtained.node,
		.registered = supply->obtained.registered,
		.locked = supply->obtained.locked,
		.fallbacks = (uint16_t)pool->source->fallbacks.taken,
		.reserve_error = pool->reserve.err,
	};
	streams_for_each(timeline, pool)
		stats->in_graph |= timeline->graph_count > 0;
	list_for_each(cache, &caches->all, link) {
		stats->allocs += atomic_load_explicit(&cache->allocs, memory_order_relaxed);
		stats->frees += atomic_load_explicit(&cache->frees, memory_order_relaxed);
	}
}
