/* SPDX-License-Identifier: MIT */
/*
 * The range heap is a best-fit allocator for ranges of addresses or file offsets. It never touches
 * the memory that it manages, and takes no locks. Only heap_stock() and heap_destroy() call the C
 * library, and a call that fails changes nothing.
 *
 * A range is either taken, or free in one bin. A bin is a free list: the owner uses several to
 * separate memory that only some requests may use. Free neighbours coalesce if they are in the same
 * span and the same bin.
 *
 * Each free range has a stamp, a number that the owner gives it, such as the point in time after
 * which it may be reused. A bin lists its ranges in stamp order, so that heap_move() can move the
 * oldest without a search.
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
	/*
	 * Such a range is found only by a heap_fit() that asks for one, which lets the owner keep
	 * one class of blocks away from the rest. Set this before the range is first freed.
	 */
	bool apart;
	union {
		uint64_t stamp; /* while free: no less than the stamp of any part */
		void *user; /* while taken: for the owner's use; starts as NULL */
	};
	struct list link; /* all ranges, by address */
	struct tree_node by_addr;
	struct tree_node by_size;
	struct list by_stamp;
};

struct heap {
	/* Requests of this size or more are aligned to it. Set it before the first use. */
	size_t page;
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

/*
 * Returns the extent of *@range and the ranges that follow it without a gap in the same span,
 * whether free or taken. Advances *@range past them.
 */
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

/*
 * Allocates range structs in advance, so that the next @calls calls to heap_add(), heap_take() or
 * heap_split() cannot run "out of stock". Returns 0 or -ENOMEM.
 */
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

/*
 * Returns the smallest range that has room for @size bytes from heap_start(). Among equals, it
 * picks the lowest address.
 */
struct heap_range *heap_fit(const struct heap_bin *bin, size_t size, bool apart);

/*
 * Iterates over the bin's ranges of @least bytes or more, from the largest down, with those marked
 * apart coming last. Pass NULL as @range to get the first.
 */
struct heap_range *heap_smaller(const struct heap_bin *bin, const struct heap_range *range,
				size_t least);

/*
 * Counts the contiguous bytes from @addr, which lies in @first, that are free in any of @bins. It
 * stops counting at @enough.
 */
size_t heap_run(const struct heap *heap, const struct heap_bins *bins,
		const struct heap_range *first, uint64_t addr, size_t enough);

/*
 * Free neighbours in different bins do not coalesce. This finds a run of such neighbours that
 * together have room for @size bytes, and returns its first range.
 */
struct heap_range *heap_fit_run(const struct heap *heap, const struct heap_bins *bins, size_t size);

#endif
