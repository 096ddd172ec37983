// SPDX-License-Identifier: MIT
/* What a pool reports: figures and fallbacks. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pool/cache.h"

static void stats_fill(struct pinned_pool *pool, struct pinned_stats *stats)
{
	struct cache *cache;

	*stats = (struct pinned_stats){
		.requested_bytes = (uint64_t)MAX(pool->live.requested, 0),
		.allocated_bytes = pool_live(pool),
		.pending_bytes = pool->pending,
		.reserved_bytes = pool->reserved,
		.peak_requested_bytes = (uint64_t)pool->peak.requested,
		.peak_allocated_bytes = (uint64_t)pool->peak.allocated,
		.peak_pending_bytes = pool->peak_pending,
		.peak_reserved_bytes = MAX(pool->peak_reserved, pool->reserved),
		.reserving_bytes = reserve_remaining(pool),
		.allocs = pool->allocs,
		.frees = pool->frees,
		.failures = pool->failures,
		.remaps = pool->remaps,
		.driver_calls = pool->source->meter.driver_calls,
		.fault_ns = pool->source->meter.fault_ns,
		.register_ns = pool->source->meter.register_ns,
		.page_size = pool->obtained.page_size,
		.backend = pool->obtained.backend,
		.node = pool->obtained.node,
		.registered = pool->obtained.registered,
		.locked = pool->obtained.locked,
		.fallbacks = (uint16_t)pool->fallback_mask,
		.reserve_error = pool->reserve.err,
	};
	list_for_each(cache, &pool->caches, link) {
		stats->allocs += atomic_load_explicit(&cache->allocs, memory_order_relaxed);
		stats->frees += atomic_load_explicit(&cache->frees, memory_order_relaxed);
	}
}

int pinned_pool_stats(struct pinned_pool *pool, struct pinned_stats *out)
{
	int err = pool_check(pool);
	struct pinned_stats stats;
	struct lane *lane;

	if (err)
		return err;
	pool_lock(pool);
	/* Unlike lanes_poll(), this leaves idle memory where it is, and so placement as it is. */
	list_for_each(lane, &pool->lanes, link)
		lane_poll(pool, lane);
	caches_fold(pool);
	usage_add(pool, 0, 0);
	stats_fill(pool, &stats);
	pool_unlock(pool);

	pool->source->ops->describe(pool->source, &stats);
	return sized_write(out, &stats, sizeof(stats));
}

int pinned_pool_reset_peaks(struct pinned_pool *pool)
{
	int err = pool_check(pool);

	if (err)
		return err;
	pool_lock(pool);
	caches_fold(pool);
	pool->peak = pool->live;
	pool->peak_pending = pool->pending;
	pool->peak_reserved = pool->reserved;
	caches_set_records(pool);
	pool_unlock(pool);
	return 0;
}

int pinned_pool_memory(struct pinned_pool *pool, size_t *free_bytes, size_t *total_bytes)
{
	int err = pool_check(pool);
	struct supply supply;

	if (err)
		return err;
	pool_lock(pool);
	err = ERROR_IF_FAILED(pool_supply(pool, &supply));
	pool_unlock(pool);
	if (!err && free_bytes)
		*free_bytes = supply.available;
	if (!err && total_bytes)
		*total_bytes = supply.total;
	return err;
}

void pool_fallback(struct pinned_pool *pool, enum pinned_fallback fallback,
		   enum pinned_log_level level, const char *consequence)
{
	unsigned int index = (unsigned int)__builtin_ctz(fallback);
	char reason[2 * ERROR_MAX];
	bool first;

	snprintf(reason, sizeof(reason), "%s; %s", pinned_last_error(), consequence);
	pool_lock(pool);
	first = !(pool->fallback_mask & fallback);
	if (first) {
		pool->fallback_mask |= fallback;
		pool->fallbacks[index] = strdup(reason);
	}
	pool_unlock(pool);
	if (first)
		log_message(level, reason);
}

const char *pinned_fallback_reason(struct pinned_pool *pool, enum pinned_fallback fallback)
{
	const char *reason = NULL;

	if (pool_check(pool) || __builtin_popcount(fallback) != 1)
		return NULL;
	pool_lock(pool);
	if (pool->fallback_mask & fallback)
		reason = pool->fallbacks[__builtin_ctz(fallback)] ?: "the cause could not be kept";
	pool_unlock(pool);
	return reason;
}
