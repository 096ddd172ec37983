/* SPDX-License-Identifier: MIT */
/*
 * A block is what a pool hands out. This layer finds one by address, and returns its memory once it
 * has been freed and the streams that used it are done.
 */
#ifndef PINNED_BLOCK_BLOCK_H
#define PINNED_BLOCK_BLOCK_H

#include "pool/block/view.h"

/* A lookup without the lock gives up after this many steps, as a changing hash chain may loop. */
#define LOOKUP_STEPS 8

/*
 * A block's tag is its address, with one of these states in the low bits. The thread that swaps the
 * state to BLOCK_IDLE is the one that frees the block.
 */
enum block_state {
	BLOCK_IDLE, /* in a thread's cache, pending, or an unused descriptor */
	BLOCK_SIMPLE, /* live, and may be freed into a thread's cache */
	BLOCK_TRACKED, /* live, and must be freed under the lock */
	BLOCK_STATES = 4,
};

/* Whether a freed block is held back (see policy/held.h), and if so which state it had. */
enum block_hold {
	HOLD_NONE,
	HOLD_SIMPLE,
	HOLD_TRACKED,
};

/* What a call says of a stream's work. */
enum use_kind {
	USE_UNTIL_FREE, /* all that is queued before the block is freed may use it */
	USE_SO_FAR, /* what is queued now may */
	USE_BORROWED, /* the same, from a caller that does not know the block's other streams */
};

/* Work on one stream that a freed block must wait for. */
struct use {
	struct timeline *timeline;
	uint64_t point; /* the point of the work recorded so far, or 0 */
	bool open; /* also wait for all that the stream has queued when the block is freed */
};

/* Invariant: a block holds @range or the parts of @view, or else stands for a shared region. */
struct block {
	/* A struct block is freed only with its pool, so these two may be read without the lock. */
	_Alignas(CACHE_LINE) _Atomic uintptr_t tag;
	_Atomic(struct block *) chain;

	struct block *next; /* in a thread's cache, among the held blocks or among the spares */
	size_t size, requested;
	uint64_t stream_id; /* of the stream that it was allocated on, or 0 */
	CUstream handle; /* that stream's handle, which is never passed to the driver */
	/* The settings that its memory was obtained under, and its cache_begin_epoch() number. */
	unsigned int generation, epoch;

	uint64_t forks_from, forks_until; /* the fork clock at its allocation and at its free */
	_Atomic enum block_hold hold;
	bool named; /* its owner has named a stream, and so has named them all */
	struct arena *arena;
	struct heap_range *range;
	struct view *view;
	/* On a device, the lane that it was allocated on; once freed, the one that gets it. */
	struct lane *lane;
	/* Once freed, the point on that lane's timeline that its memory waits for. */
	uint64_t point;
	struct use *uses;
	unsigned int use_count, use_capacity;
	void *data; /* from pinned_block_set_data(); NULL unless the block is tracked */
	struct tree_node node; /* among the waiting blocks, the inherited ones or the regions */
};

struct block_table {
	/* The previous, smaller table: a lookup without the lock may still be reading it. */
	struct block_table *outgrown;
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
	size_t pending; /* bytes in those */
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

/*
 * Returns the block that starts at @addr, or NULL. Without the lock, the search may miss the block,
 * and the descriptor that it returns may be reused at any moment.
 */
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

/* Returns a descriptor with no memory or address yet, or NULL with the error set. */
struct block *block_create(struct blocks *set, struct arena *arena);
void block_insert(struct blocks *set, struct block *block, uintptr_t addr);
/* Recycles a descriptor, whether or not block_insert() was called for it. */
void block_destroy(struct blocks *set, struct block *block);

/* Calls @visit for every block that has an address, whatever its state. */
void blocks_visit(struct blocks *set, void (*visit)(struct block *block, void *arg), void *arg);

/* block.c */

/* Returns the live block that contains @addr, or NULL. It sets no error. */
struct block *block_holding(struct blocks *set, uintptr_t addr);

/* Like block_holding(). If there is no such block, returns -EINVAL with the reason set. */
int block_find(struct blocks *set, uintptr_t addr, struct block **block);

/* Like block_find(), and makes the block BLOCK_TRACKED so that its free takes the slow path. */
int block_find_tracked(struct blocks *set, uintptr_t addr, struct block **block);

/* Records that the timeline's stream uses the block. */
int block_use(struct block *block, struct timeline *timeline, enum use_kind kind);

/* For a block that is being given up: marks the points that its open uses and its lane wait for. */
void block_close_uses(struct block *block);

/* Cuts a live, tracked block down to @size. Call heap_stock() for one split first. */
void block_shorten(struct blocks *set, struct block *block, size_t size);

/* Returns a freed block's memory to its lane or arena, as soon as all its uses are over. */
void block_retire(struct blocks *set, struct block *block);

/* Continues block_retire() for the blocks whose points have now passed on @timeline. */
void blocks_resume(struct blocks *set, struct timeline *timeline);

#endif
