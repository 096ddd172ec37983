/* SPDX-License-Identifier: MIT */
/*
 * The range heap: splits and coalesces ranges of addresses or file offsets. It
 * never touches what it manages and takes no locks. Only heap_stock() and
 * heap_destroy() call the C library, and a call that fails changes nothing.
 *
 * A range is taken, or free in one bin. Bins let the owner keep apart what only
 * some may use. Neighbours coalesce if they share a span and a bin.
 */
#ifndef PINNED_BASE_HEAP_H
#define PINNED_BASE_HEAP_H

#include "base/list.h"
#include "base/span.h"
#include "base/tree.h"

#define HEAP_BINS_MAX 4

struct heap_bin {
	struct tree by_size;
	struct list by_stamp;
	size_t bytes;
	size_t count;
};

/* The bins that one request may draw on. */
struct heap_bins {
	struct heap_bin *bin[HEAP_BINS_MAX];
	unsigned int count;
};

struct heap_range {
	uint64_t addr;
	size_t size;
	void *span; /* the owner's cookie for what this is a part of */
	struct heap_bin *bin; /* NULL while taken */
	bool apart; /* searched apart from the others; set it before the range is first freed */
	union {
		uint64_t stamp; /* while free: at least that of everything put into it */
		void *user; /* while taken: the owner's, at first NULL */
	};
	struct list link; /* all ranges, by address */
	struct tree_node by_addr;
	struct tree_node by_size;
	struct list by_stamp;
};

struct heap {
	size_t page; /* a request this large starts at a multiple of it; set it before first use */
	struct list ranges;
	struct tree by_addr;
	struct list spares;
	size_t spare_count;
	struct heap_slab *slabs;
};

static inline const struct heap_range *heap_first(const struct heap *heap)
{
	return list_first(&heap->ranges, struct heap_range, link);
}

/* *@range and those that adjoin it in its span, free or not. Moves *@range past them. */
struct extent heap_extent(const struct heap *heap, const struct heap_range **range);

static inline bool heap_bins_have(const struct heap_bins *bins, const struct heap_bin *bin)
{
	for (unsigned int i = 0; i < bins->count; i++) {
		if (bins->bin[i] == bin)
			return true;
	}
	return false;
}

void heap_init(struct heap *heap);
void heap_destroy(struct heap *heap);
void heap_bin_init(struct heap_bin *bin);

/* Makes sure of metadata for @calls calls that add, take or split. 0 or -ENOMEM. */
int heap_stock(struct heap *heap, size_t calls);

/* Adds new space as a taken range. NULL if out of stock. */
struct heap_range *heap_add(struct heap *heap, void *span, uint64_t addr, size_t size);

/* Forgets a taken range. */
void heap_remove(struct heap *heap, struct heap_range *range);

/*
 * Takes @size bytes from @addr, which lies in the free range @first. They may
 * run on through free neighbours of any bin. NULL if out of stock.
 */
struct heap_range *heap_take(struct heap *heap, struct heap_range *first, uint64_t addr,
			     size_t size);

/* Keeps @size bytes of a taken range, and returns the rest as another. NULL if out of stock. */
struct heap_range *heap_split(struct heap *heap, struct heap_range *range, size_t size);

/* Frees a taken range into @bin, or moves a free one there. @range is invalid afterwards. */
void heap_put(struct heap *heap, struct heap_range *range, struct heap_bin *bin, uint64_t stamp);

/* Moves every range stamped @stamp or earlier. */
void heap_move(struct heap *heap, struct heap_bin *from, uint64_t stamp, struct heap_bin *to,
	       uint64_t new_stamp);

/* The range, free or taken, that contains @addr. */
struct heap_range *heap_find(const struct heap *heap, uint64_t addr);

/* The range that adjoins @range in the same span, or NULL. */
struct heap_range *heap_above(const struct heap *heap, const struct heap_range *range);
struct heap_range *heap_below(const struct heap *heap, const struct heap_range *range);

/* Where a request of @size would start in @range. */
static inline uint64_t heap_start(const struct heap *heap, const struct heap_range *range,
				  size_t size)
{
	return size >= heap->page ? round_up(range->addr, heap->page) : range->addr;
}

/* The smallest range that has room for @size bytes from there, and the lowest such. */
struct heap_range *heap_fit(const struct heap_bin *bin, size_t size, bool apart);

/* The bin's ranges of @least bytes or more, largest first and those apart last. Start with NULL. */
struct heap_range *heap_smaller(const struct heap_bin *bin, const struct heap_range *range,
				size_t least);

/* How many bytes from @addr, in @first, are free in @bins without a break; stops at @enough. */
size_t heap_run(const struct heap *heap, const struct heap_bins *bins,
		const struct heap_range *first, uint64_t addr, size_t enough);

/* The first of some adjoining ranges of different @bins that have such room together. */
struct heap_range *heap_fit_run(const struct heap *heap, const struct heap_bins *bins, size_t size);

#endif
