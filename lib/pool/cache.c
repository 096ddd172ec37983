// SPDX-License-Identifier: MIT
#include "pool/cache.h"

#include <stdlib.h>
#include <string.h>

THREAD_LOCAL struct cache **thread_caches;

/* Guards the slots, and keeps a pool alive while an exiting thread hands back its cache. */
static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t registry_once = PTHREAD_ONCE_INIT;
static struct pinned_pool *registry[POOLS_MAX];
static pthread_key_t thread_key;
static bool have_key;

static void slots_drain(struct cache *cache, size_t first, size_t count)
{
	for (size_t i = first; i < first + count; i++) {
		struct block *block = slot_take(&cache->slots[i]), *next;

		for (; block; block = next) {
			next = block->next;
			if (cache == cache_of(cache->pool) && i < CACHE_SMALL_SLOTS)
				cache->small_bytes -= block->size;
			block_retire(cache->pool, block);
		}
	}
}

static void cache_drain(struct cache *cache)
{
	slots_drain(cache, 0, ARRAY_SIZE(cache->slots));
	if (cache == cache_of(cache->pool))
		cache->small_bytes = 0;
}

void cache_begin_epoch(struct cache *cache)
{
	cache->epoch++;
	if (cache->small_bytes)
		cache_drain(cache);
	else
		cache_drain_large(cache);
}

void cache_make_room(struct cache *cache, const struct block *block)
{
	unsigned int ways;
	const struct cache_slot *set = cache_set(cache, block->size, block->stream_id, &ways);

	if (block->size <= CACHE_SMALL_MAX && cache->small_bytes + block->size > CACHE_SMALL_BYTES)
		cache_drain(cache);
	else
		slots_drain(cache, (size_t)(set - cache->slots) + cache->victim++ % ways, 1);
}

void cache_drain_large(struct cache *cache)
{
	slots_drain(cache, CACHE_SMALL_SLOTS, CACHE_LARGE_SLOTS);
}

void caches_drain(struct pinned_pool *pool)
{
	struct cache *cache;

	list_for_each(cache, &pool->caches, link)
		cache_drain(cache);
}

static void cache_fold(struct cache *cache)
{
	struct usage net = {
		atomic_load_explicit(&cache->net.requested, memory_order_relaxed),
		atomic_load_explicit(&cache->net.allocated, memory_order_relaxed),
	};

	cache->pool->live.requested += net.requested - cache->folded.requested;
	cache->pool->live.allocated += net.allocated - cache->folded.allocated;
	cache->folded = net;
}

void caches_fold(struct pinned_pool *pool)
{
	struct cache *cache;

	list_for_each(cache, &pool->caches, link)
		cache_fold(cache);
}

static void cache_set_record(struct cache *cache)
{
	const struct usage *live = &cache->pool->live, *peak = &cache->pool->peak;

	atomic_store_explicit(&cache->record.requested,
			      cache->folded.requested + peak->requested - live->requested,
			      memory_order_relaxed);
	atomic_store_explicit(&cache->record.allocated,
			      cache->folded.allocated + peak->allocated - live->allocated,
			      memory_order_relaxed);
}

void caches_set_records(struct pinned_pool *pool)
{
	struct cache *cache;

	list_for_each(cache, &pool->caches, link)
		cache_set_record(cache);
}

void usage_add(struct pinned_pool *pool, int64_t requested, int64_t allocated)
{
	struct usage *live = &pool->live, *peak = &pool->peak;
	struct cache *own = cache_of(pool);

	if (own)
		cache_fold(own);
	live->requested += requested;
	live->allocated += allocated;

	if (live->requested > peak->requested || live->allocated > peak->allocated) {
		/* It may only look that way, if other threads have freed into their caches. */
		caches_fold(pool);
		peak->requested = MAX(peak->requested, live->requested);
		peak->allocated = MAX(peak->allocated, live->allocated);
		caches_set_records(pool);
	} else if (own) {
		cache_set_record(own);
	}
}

static void cache_destroy(struct cache *cache)
{
	struct pinned_pool *pool = cache->pool;

	cache_drain(cache);
	cache_fold(cache);
	pool->allocs += atomic_load(&cache->allocs);
	pool->frees += atomic_load(&cache->frees);
	list_del(&cache->link);
	*cache->home = NULL;
	free(cache);
}

static void thread_exit(void *arg)
{
	struct cache **caches = arg;

	pthread_mutex_lock(&registry_lock);
	for (size_t i = 0; i < POOLS_MAX; i++) {
		if (!caches[i])
			continue;
		pool_lock(registry[i]);
		cache_destroy(caches[i]);
		pool_unlock(registry[i]);
	}
	pthread_mutex_unlock(&registry_lock);
	thread_caches = NULL;
	free(caches);
}

struct cache *cache_attach(struct pinned_pool *pool)
{
	struct cache *cache = cache_of(pool);

	if (cache || !have_key)
		return cache;
	if (!thread_caches) {
		struct cache **caches = calloc(POOLS_MAX, sizeof(struct cache *));

		if (!caches || pthread_setspecific(thread_key, caches)) {
			free(caches);
			return NULL;
		}
		thread_caches = caches;
	}
	cache = aligned_alloc(CACHE_LINE, sizeof(*cache));
	if (!cache)
		return NULL;
	memset(cache, 0, sizeof(*cache));
	cache->pool = pool;
	cache->home = &thread_caches[pool->slot];
	*cache->home = cache;

	pool_lock(pool);
	list_add_tail(&pool->caches, &cache->link);
	pool_unlock(pool);
	return cache;
}

static void registry_enter(void)
{
	pthread_mutex_lock(&registry_lock);
}

static void registry_leave(void)
{
	pthread_mutex_unlock(&registry_lock);
}

/* An inherited pool's state is never touched again, so its lock need not be taken for a fork. */
static void registry_in_child(void)
{
	for (size_t i = 0; i < POOLS_MAX; i++) {
		if (registry[i])
			registry[i]->inherited = true;
		if (thread_caches)
			thread_caches[i] = NULL;
	}
	registry_leave();
}

static void registry_setup(void)
{
	have_key = !pthread_key_create(&thread_key, thread_exit);
	pthread_atfork(registry_enter, registry_leave, registry_in_child);
}

int registry_add(struct pinned_pool *pool)
{
	unsigned int slot = 0;

	pthread_once(&registry_once, registry_setup);
	registry_enter();
	while (slot < POOLS_MAX && registry[slot])
		slot++;
	pool->slot = slot;
	if (slot < POOLS_MAX)
		registry[slot] = pool;
	registry_leave();

	if (slot == POOLS_MAX)
		return error_set(EMFILE, "a process may have at most %d pools", POOLS_MAX);
	return 0;
}

void registry_remove(struct pinned_pool *pool)
{
	struct cache *cache, *next;

	registry_enter();
	pool_lock(pool);
	list_for_each_safe(cache, next, &pool->caches, link)
		cache_destroy(cache);
	pool_unlock(pool);
	registry[pool->slot] = NULL;
	registry_leave();
}
