/* SPDX-License-Identifier: MIT */
/* Blocks: finding them by address, and their way from a free back to the heap. */
#ifndef PINNED_POOL_BLOCK_H
#define PINNED_POOL_BLOCK_H

#include "pool/lane.h"

/* A block's tag is its address plus one of these. Whoever swaps it to IDLE has freed it. */
enum block_state {
	BLOCK_IDLE, /* in a thread's cache, pending, or spare */
	BLOCK_SIMPLE, /* live, and may be freed into a thread's cache */
	BLOCK_TRACKED, /* live, and must be freed under the lock */
	BLOCK_STATES = 4,
};

struct use {
	struct lane *lane;
	uint64_t stamp; /* of the work noted so far, or 0 */
	bool open; /* work up to the free counts too */
};

struct block {
	/* Descriptors outlive their blocks, so these two may be read at any time. */
	_Alignas(CACHE_LINE) _Atomic uintptr_t tag;
	_Atomic(struct block *) chain;

	struct block *next; /* in a thread's cache or among the spares */
	size_t size, requested;
	uint64_t stream_id; /* of the stream that it was allocated on, or 0 */
	CUstream handle; /* only ever compared */
	unsigned int generation, epoch;

	struct pinned_private *arena;
	struct heap_range *range; /* NULL if it lies in a view */
	struct view *view;
	/* On a device, the lane that it was allocated on; once freed, the one that gets it. */
	struct lane *lane;
	uint64_t stamp;
	struct use *uses;
	unsigned int use_count, use_capacity;
	struct tree_node waiting;
};

struct block_table {
	struct block_table *outgrown; /* kept, as readers take no lock */
	unsigned int bits;
	_Atomic(struct block *) chains[];
};

static inline uintptr_t block_addr(const struct block *block)
{
	return atomic_load_explicit(&block->tag, memory_order_relaxed) &
	       ~(uintptr_t)(BLOCK_STATES - 1);
}

static inline enum block_state block_state(const struct block *block)
{
	return atomic_load_explicit(&block->tag, memory_order_acquire) & (BLOCK_STATES - 1);
}

static inline void block_set_state(struct block *block, enum block_state state)
{
	atomic_store_explicit(&block->tag, block_addr(block) | state, memory_order_release);
}

static inline bool block_swap_state(struct block *block, uintptr_t addr, enum block_state from,
				    enum block_state to)
{
	uintptr_t expected = addr | from;

	return atomic_compare_exchange_strong(&block->tag, &expected, addr | to);
}

/* The block that starts at @addr. Without the lock it may be missed, or be recycled at once. */
static inline struct block *block_lookup(struct pinned_pool *pool, uintptr_t addr,
					 size_t most_steps)
{
	struct block_table *table = atomic_load_explicit(&pool->table, memory_order_acquire);
	_Atomic(struct block *) *link = &table->chains[hash_bits(addr, table->bits)];
	struct block *block;

	for (; most_steps && (block = atomic_load_explicit(link, memory_order_acquire));
	     most_steps--, link = &block->chain) {
		if (block_addr(block) == addr)
			return block;
	}
	return NULL;
}

/* table.c */

int blocks_init(struct pinned_pool *pool);
void blocks_destroy(struct pinned_pool *pool);

/* A blank descriptor, or NULL with the error set. */
struct block *block_create(struct pinned_pool *pool);
void block_insert(struct pinned_pool *pool, struct block *block, uintptr_t addr);
/* Also for one that was never inserted. */
void block_destroy(struct pinned_pool *pool, struct block *block);

/* Stamps the uses of every live block, as if all were freed now. */
void blocks_stamp(struct pinned_pool *pool);

/* block.c */

/* The live block that contains @addr. Otherwise -EINVAL, saying what is wrong. */
int block_find(struct pinned_pool *pool, uintptr_t addr, struct block **block);

/* The same, and keeps the block from the fast path from now on. */
int block_find_tracked(struct pinned_pool *pool, uintptr_t addr, struct block **block);

/* The block's use of @lane, added if need be. NULL with the error set if it cannot be. */
struct use *block_use(struct block *block, struct lane *lane);

/* Adds @lane to the streams whose work up to the free the block must wait for. */
int block_wait_for(struct block *block, struct lane *lane);

/* Gives the open uses their stamps, and the block's lane too. */
void block_stamp(struct block *block);

/* Sends an idle block on its way: to wait for its uses, then back to the heap. */
void block_retire(struct pinned_pool *pool, struct block *block);

/* The lane that the block was waiting for has got far enough. */
void block_resume(struct pinned_pool *pool, struct block *block, struct lane *lane);

#endif
