// SPDX-License-Identifier: MIT
/* Block descriptors, and the hash table through which a free finds one without a lock. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "pool/block/block.h"

#define TABLE_BITS_MIN 10
#define SLAB_SMALL (16 * KIB)
#define HUGE_SLABS_FROM 2048

struct block_slab {
	struct block_slab *next;
	size_t count;
	struct block blocks[];
};

/*
 * Allocates zeroed memory, in huge pages if it is large. With many live blocks, a free misses the
 * CPU's caches, and huge pages spare it a TLB miss as well. Memory that malloc() has used before
 * would keep its small pages, so MADV_DONTNEED drops them.
 */
static void *metadata_alloc(size_t size)
{
	size_t align = size >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE;
	void *memory = aligned_alloc(align, round_up(size, align));

	if (!memory)
		return NULL;
	if (align == HUGE_PAGE) {
		madvise(memory, round_up(size, align), MADV_HUGEPAGE);
		madvise(memory, round_up(size, align), MADV_DONTNEED);
	}
	return memset(memory, 0, size);
}

static struct block_table *table_create(unsigned int bits)
{
	struct block_table *table =
		metadata_alloc(sizeof(*table) + (sizeof(table->chains[0]) << bits));

	if (table)
		table->bits = bits;
	return table;
}

static void table_link(struct block_table *table, struct block *block)
{
	_Atomic(struct block *) *head = &table->chains[hash_bits(block_addr(block), table->bits)];

	atomic_store_explicit(&block->chain, atomic_load_explicit(head, memory_order_relaxed),
			      memory_order_release);
	atomic_store_explicit(head, block, memory_order_release);
}

/* Moves to a larger table. If there is no memory for one, the chains just get longer. */
static void table_grow(struct blocks *set, struct block_table *old)
{
	struct block_table *table = table_create(old->bits + 2);

	if (!table)
		return;
	for (size_t i = 0; i < (size_t)1 << old->bits; i++) {
		struct block *block = atomic_load(&old->chains[i]), *next;

		for (; block; block = next) {
			next = atomic_load(&block->chain);
			table_link(table, block);
		}
	}
	table->outgrown = old;
	atomic_store(&set->table, table);
}

int blocks_init(struct blocks *set, struct views *views)
{
	struct block_table *table = table_create(TABLE_BITS_MIN);

	*set = (struct blocks){ .table = table, .views = views };
	return table ? 0 : error_no_memory();
}

void blocks_destroy(struct blocks *set)
{
	struct block_table *table = atomic_load(&set->table), *outgrown;

	for (; table; table = outgrown) {
		outgrown = table->outgrown;
		free(table);
	}
	while (set->slabs) {
		struct block_slab *slab = set->slabs;

		set->slabs = slab->next;
		for (size_t i = 0; i < slab->count; i++)
			free(slab->blocks[i].uses);
		free(slab);
	}
}

static int slab_add(struct blocks *set)
{
	size_t size = set->count < HUGE_SLABS_FROM ? SLAB_SMALL : HUGE_PAGE;
	struct block_slab *slab = metadata_alloc(size);

	if (!slab)
		return error_no_memory();
	slab->count = (size - sizeof(*slab)) / sizeof(struct block);
	for (size_t i = 0; i + 1 < slab->count; i++)
		slab->blocks[i].next = &slab->blocks[i + 1];
	slab->next = set->slabs;
	set->slabs = slab;
	set->spares = slab->blocks;
	return 0;
}

struct block *block_create(struct blocks *set, struct arena *arena)
{
	struct block *block;

	if (!set->spares && slab_add(set))
		return NULL;
	block = set->spares;
	set->spares = block->next;
	block->arena = arena_hold(arena);
	return block;
}

void block_insert(struct blocks *set, struct block *block, uintptr_t addr)
{
	struct block_table *table = atomic_load_explicit(&set->table, memory_order_relaxed);

	atomic_store_explicit(&block->tag, addr, memory_order_relaxed);
	table_link(table, block);
	if (++set->count >> (table->bits - 1))
		table_grow(set, table);
}

static void block_unlink(struct blocks *set, struct block *block)
{
	struct block_table *table = atomic_load_explicit(&set->table, memory_order_relaxed);
	_Atomic(struct block *) *link = &table->chains[hash_bits(block_addr(block), table->bits)];
	struct block *at;

	while ((at = atomic_load_explicit(link, memory_order_relaxed)) != block)
		link = &at->chain;
	atomic_store_explicit(link, atomic_load_explicit(&block->chain, memory_order_relaxed),
			      memory_order_release);
	atomic_store_explicit(&block->tag, 0, memory_order_relaxed);
	set->count--;
}

void block_destroy(struct blocks *set, struct block *block)
{
	if (block_addr(block))
		block_unlink(set, block);
	while (block->use_count)
		timeline_put(block->uses[--block->use_count].timeline);
	lane_put(block->lane);
	arena_put(block->arena);
	block->lane = NULL;
	block->range = NULL;
	block->view = NULL;
	block->data = NULL;
	block->named = false;
	block->next = set->spares;
	set->spares = block;
}

void blocks_visit(struct blocks *set, void (*visit)(struct block *block, void *arg), void *arg)
{
	for (struct block_slab *slab = set->slabs; slab; slab = slab->next) {
		for (size_t i = 0; i < slab->count; i++) {
			if (block_addr(&slab->blocks[i]))
				visit(&slab->blocks[i], arg);
		}
	}
}
