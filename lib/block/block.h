/* SPDX-License-Identifier: MIT */
/* Blocks, which are what a pool hands out: finding one by address, and its way back when freed. */
#ifndef PINNED_BLOCK_BLOCK_H
#define PINNED_BLOCK_BLOCK_H

#include "block/view.h"

/* Without the lock, a lookup gives up after this many: a chain being changed may have no end. */
#define LOOKUP_STEPS 8

/* A block's tag is its address plus one of these. Whoever swaps it to IDLE has freed it. */
enum block_state {
	BLOCK_IDLE, /* in a thread's cache, pending, or spare */
	BLOCK_SIMPLE, /* live, and may be freed into a thread's cache */
	BLOCK_TRACKED, /* live, and must be freed under the lock */
	BLOCK_STATES = 4,
};

/* Work on one stream that a freed block must wait for. */
struct use {
	struct timeline *timeline;
	uint64_t point; /* of the work noted so far, or 0 */
	bool open; /* work up to the free counts too */
};

/* Invariant: a block holds @range or the parts of @view, or else stands for a shared region. */
struct block {
	/* Descriptors outlive their blocks, so these two may be read at any time. */
	_Alignas(CACHE_LINE) _Atomic uintptr_t tag;
	_Atomic(struct block *) chain;

	struct block *next; /* in a thread's cache or among the spares */
	size_t size, requested;
	uint64_t stream_id; /* of the stream that it was allocated on, or 0 */
	CUstream handle; /* only ever compared */
	unsigned int generation, epoch;

	struct arena *arena;
	struct heap_range *range;
	struct view *view;
	/* On a device, the lane that it was allocated on; once freed, the one that gets it. */
	struct lane *lane;
	uint64_t point; /* on that lane's timeline */
	struct use *uses;
	unsigned int use_count, use_capacity;
	void *data; /* the user's; only a tracked block has any */
	struct tree_node node; /* among the waiting blocks, or the shared regions */
};

struct block_table {
	struct block_table *outgrown; /* kept, as readers take no lock */
	unsigned int bits;
	_Atomic(struct block *) chains[];
};

struct blocks {
	/* The fast path reads this, so it has a cache line to itself. */
	_Alignas(CACHE_LINE) _Atomic(struct block_table *) table;

	_Alignas(CACHE_LINE) struct views *views;
	struct block_slab *slabs;
	struct block *spares;
	size_t count;
	struct tree regions; /* by address */
	struct tree waiting; /* freed blocks, by the timeline and point that they wait for */
	size_t pending, peak_pending; /* bytes in those */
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

static inline bool block_is_region(const struct block *block)
{
	return !block->range && !block->view;
}

/* The block that starts at @addr. Without the lock it may be missed, or be recycled at once. */
static inline struct block *block_lookup(struct blocks *set, uintptr_t addr, size_t most_steps)
{
	struct block_table *table = atomic_load_explicit(&set->table, memory_order_acquire);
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

int blocks_init(struct blocks *set, struct views *views);
void blocks_destroy(struct blocks *set);

/* A blank descriptor, or NULL with the error set. */
struct block *block_create(struct blocks *set, struct arena *arena);
void block_insert(struct blocks *set, struct block *block, uintptr_t addr);
/* Also for one that was never inserted. */
void block_destroy(struct blocks *set, struct block *block);

/* Calls @visit for every block that has an address, whatever its state. */
void blocks_visit(struct blocks *set, void (*visit)(struct block *block, void *arg), void *arg);

/* block.c */

/* The live block that contains @addr. Otherwise -EINVAL, saying what is wrong. */
int block_find(struct blocks *set, uintptr_t addr, struct block **block);

/* The same, and keeps the block from the fast path from now on. */
int block_find_tracked(struct blocks *set, uintptr_t addr, struct block **block);

/* Notes a use of the block: the timeline's work so far, or if @open its work up to the free. */
int block_use(struct block *block, struct timeline *timeline, bool open);

/* Marks the point that the open uses, and the block's lane, have now reached. */
void block_close_uses(struct block *block);

/* Cuts a live, tracked block down to @size. The heap must have stock for one call. */
void block_shorten(struct blocks *set, struct block *block, size_t size);

/* Sends an idle block on its way: to wait for its uses, then back to its arena. */
void block_retire(struct blocks *set, struct block *block);

/* Moves on the blocks that waited for points which have passed on @timeline. */
void blocks_resume(struct blocks *set, struct timeline *timeline);

#endif
