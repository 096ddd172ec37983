/* SPDX-License-Identifier: MIT */
/*
 * Thread caches: freed blocks that a thread may have again without a lock.
 *
 * A slot is a stack of blocks of one size and stream. Only the owner puts blocks
 * in; anybody takes the whole stack out with an exchange. The owner also keeps
 * running totals, which others fold into the pool's figures under its lock.
 */
#ifndef PINNED_POOL_CACHE_H
#define PINNED_POOL_CACHE_H

#include "pool/block.h"

#define CACHE_SET_BITS 6
#define CACHE_WAYS 2
#define CACHE_SMALL_SLOTS (CACHE_WAYS << CACHE_SET_BITS)
#define CACHE_SMALL_MAX MIB
#define CACHE_SMALL_BYTES (32 * MIB)
/* A large block has a slot to itself, and only until its thread next misses. */
#define CACHE_LARGE_SLOTS 4

struct cache_slot {
	_Atomic(struct block *) top;
	size_t size;
	uint64_t stream_id;
};

struct tally {
	_Atomic int64_t requested, allocated;
};

struct cache {
	_Alignas(CACHE_LINE) struct tally net;
	struct tally record; /* past this, the pool has a new peak */
	_Atomic uint64_t allocs, frees;
	size_t small_bytes; /* too high if somebody else has drained the cache */
	unsigned int victim;
	unsigned int epoch; /* see cache_begin_epoch() */
	struct cache_slot slots[CACHE_SMALL_SLOTS + CACHE_LARGE_SLOTS];

	struct usage folded;
	struct pinned_pool *pool;
	struct cache **home;
	struct list link;
};

/* This thread's caches, by the pool's slot. */
extern THREAD_LOCAL struct cache **thread_caches;

/* The calls down to cache_put() need no lock. */

static inline struct cache *cache_of(const struct pinned_pool *pool)
{
	return likely(thread_caches) ? thread_caches[pool->slot] : NULL;
}

/* NULL whenever a call must take the slow path, as one with a NULL or inherited pool must. */
static inline struct cache *cache_if_open(struct pinned_pool *pool)
{
	if (unlikely(!pool || atomic_load_explicit(&pool->diverted, memory_order_relaxed)))
		return NULL;
	return cache_of(pool);
}

/* With a single writer, this need not be one atomic step. */
#define owner_add(counter, amount)                                                            \
	atomic_store_explicit(counter,                                                        \
			      atomic_load_explicit(counter, memory_order_relaxed) + (amount), \
			      memory_order_relaxed)

static inline struct cache_slot *cache_set(struct cache *cache, size_t size, uint64_t stream_id,
					   unsigned int *ways)
{
	*ways = size > CACHE_SMALL_MAX ? CACHE_LARGE_SLOTS : CACHE_WAYS;
	if (size > CACHE_SMALL_MAX)
		return &cache->slots[CACHE_SMALL_SLOTS];
	return &cache->slots[hash_bits(size + stream_id, CACHE_SET_BITS) * CACHE_WAYS];
}

static inline struct block *slot_peek(struct cache_slot *slot)
{
	return atomic_load_explicit(&slot->top, memory_order_relaxed);
}

static inline struct block *slot_take(struct cache_slot *slot)
{
	return slot_peek(slot) ? atomic_exchange(&slot->top, NULL) : NULL;
}

static inline void slot_fill(struct cache_slot *slot, struct block *top)
{
	atomic_store_explicit(&slot->top, top, memory_order_release);
}

static inline struct block *cache_take(struct cache *cache, size_t size, uint64_t stream_id)
{
	unsigned int ways;
	struct cache_slot *slot = cache_set(cache, size, stream_id, &ways);

	for (; ways; ways--, slot++) {
		struct block *block;

		if (slot->size != size || slot->stream_id != stream_id ||
		    !(block = slot_take(slot)))
			continue;
		slot_fill(slot, block->next);
		if (size <= CACHE_SMALL_MAX)
			cache->small_bytes -= size;
		return block;
	}
	return NULL;
}

/* False if there is no room. */
static inline bool cache_put(struct cache *cache, struct block *block)
{
	size_t size = block->size;
	bool small = size <= CACHE_SMALL_MAX;
	unsigned int ways;
	struct cache_slot *slot = cache_set(cache, size, block->stream_id, &ways), *empty = NULL;

	if (small && cache->small_bytes + size > CACHE_SMALL_BYTES)
		return false;
	for (; ways; ways--, slot++) {
		if (small && slot->size == size && slot->stream_id == block->stream_id)
			break;
		if (!empty && !slot_peek(slot))
			empty = slot;
	}
	if (!ways) {
		if (!empty)
			return false;
		slot = empty;
		slot->size = size;
		slot->stream_id = block->stream_id;
	}
	block->next = slot_take(slot);
	slot_fill(slot, block);
	if (small)
		cache->small_bytes += size;
	return true;
}

/* Needs no lock. Gives this thread a cache if it has none; NULL if there is no memory for it. */
struct cache *cache_attach(struct pinned_pool *pool);

/* Empties the slot that @block would go to, or the whole cache if it is over its size. */
void cache_make_room(struct cache *cache, const struct block *block);

/*
 * A large device block is going back to the heap. Blocks that were allocated
 * before that no longer enter the cache: reusing them wherever they happen to lie
 * would scatter later blocks, and a job that repeats would keep needing new views.
 */
void cache_begin_epoch(struct cache *cache);

void cache_drain_large(struct cache *cache);
void caches_drain(struct pinned_pool *pool);

/* Brings pool->live up to date with every cache. */
void caches_fold(struct pinned_pool *pool);

/* Adds to pool->live, and raises the peaks if that is a new high. */
void usage_add(struct pinned_pool *pool, int64_t requested, int64_t allocated);

/* Gives every cache the totals at which it would pass the peaks. */
void caches_set_records(struct pinned_pool *pool);

/* These need no lock. The first gives the pool its slot; the second frees that and the caches. */
int registry_add(struct pinned_pool *pool);
void registry_remove(struct pinned_pool *pool);

#endif
