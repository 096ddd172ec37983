// SPDX-License-Identifier: MIT
#include "base/heap.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"

#define SLAB_RANGES 64
/* heap_take() splits at most at both ends. */
#define RANGES_PER_CALL 2
/* Bins sort by size. Ordinary ranges add this to their key, so those marked apart come first. */
#define KEY_MAIN ((uint64_t)1 << 62)

struct heap_slab {
	struct heap_slab *next;
	struct heap_range ranges[SLAB_RANGES];
};

void heap_init(struct heap *heap)
{
	*heap = (struct heap){ .page = 1 };
	list_init(&heap->ranges);
	list_init(&heap->spares);
}

void heap_destroy(struct heap *heap)
{
	while (heap->slabs) {
		struct heap_slab *slab = heap->slabs;

		heap->slabs = slab->next;
		free(slab);
	}
}

void heap_bin_init(struct heap_bin *bin)
{
	*bin = (struct heap_bin){ 0 };
	list_init(&bin->by_stamp);
}

static void spare_put(struct heap *heap, struct heap_range *range)
{
	list_add_after(&heap->spares, &range->link);
	heap->spare_count++;
}

int heap_stock(struct heap *heap, size_t calls)
{
	while (heap->spare_count < calls * RANGES_PER_CALL) {
		struct heap_slab *slab = malloc(sizeof(*slab));

		if (!slab)
			return error_no_memory();
		slab->next = heap->slabs;
		heap->slabs = slab;
		for (size_t i = 0; i < SLAB_RANGES; i++)
			spare_put(heap, &slab->ranges[i]);
	}
	return 0;
}

/* @before is the range with the next lower address, if there is one. */
static struct heap_range *range_create(struct heap *heap, struct heap_range *before, void *span,
				       uint64_t addr, size_t size)
{
	struct heap_range *range = container_of(heap->spares.next, struct heap_range, link);

	list_del(&range->link);
	heap->spare_count--;
	range->addr = addr;
	range->size = size;
	range->span = span;
	range->bin = NULL;
	range->apart = false;
	range->user = NULL;
	list_add_after(before ? &before->link : &heap->ranges, &range->link);
	tree_insert_after(&heap->by_addr, before ? &before->by_addr : NULL, &range->by_addr, addr,
			  0);
	return range;
}

/* A new range for @size bytes from @addr, which were part of @range. */
static struct heap_range *range_create_above(struct heap *heap, struct heap_range *range,
					     uint64_t addr, size_t size)
{
	struct heap_range *above = range_create(heap, range, range->span, addr, size);

	above->apart = range->apart;
	return above;
}

void heap_remove(struct heap *heap, struct heap_range *range)
{
	tree_remove(&heap->by_addr, &range->by_addr);
	list_del(&range->link);
	spare_put(heap, range);
}

static struct heap_range *range_at_or_before(const struct heap *heap, uint64_t addr)
{
	return tree_item(tree_floor(&heap->by_addr, addr, 0), struct heap_range, by_addr);
}

struct heap_range *heap_find(const struct heap *heap, uint64_t addr)
{
	struct heap_range *range = range_at_or_before(heap, addr);

	return range && addr - range->addr < range->size ? range : NULL;
}

struct heap_range *heap_add(struct heap *heap, void *span, uint64_t addr, size_t size)
{
	if (!heap->spare_count)
		return NULL;
	return range_create(heap, range_at_or_before(heap, addr), span, addr, size);
}

static bool ranges_touch(const struct heap_range *low, const struct heap_range *high)
{
	return low && high && low->span == high->span && low->addr + low->size == high->addr;
}

struct heap_range *heap_above(const struct heap *heap, const struct heap_range *range)
{
	struct heap_range *next = (struct heap_range *)list_next(&heap->ranges, range, link);

	return ranges_touch(range, next) ? next : NULL;
}

struct heap_range *heap_below(const struct heap *heap, const struct heap_range *range)
{
	struct heap_range *prev = (struct heap_range *)list_prev(&heap->ranges, range, link);

	return ranges_touch(prev, range) ? prev : NULL;
}

/* The largest request that @range can serve. */
static size_t range_room(const struct heap *heap, const struct heap_range *range)
{
	size_t aligned = sub_or_zero(range->addr + range->size, round_up(range->addr, heap->page));

	return MAX(aligned, MIN(range->size, heap->page - 1));
}

static void bin_add(struct heap *heap, struct heap_bin *bin, struct heap_range *range,
		    struct list *after, uint64_t stamp)
{
	range->bin = bin;
	range->stamp = stamp;
	tree_insert(&bin->by_size, &range->by_size,
		    range_room(heap, range) + (range->apart ? 0 : KEY_MAIN), range->addr);
	list_add_after(after, &range->by_stamp);
	bin->bytes += range->size;
	bin->count++;
}

/* Returns the link that came before the range in stamp order. */
static struct list *bin_remove(struct heap_range *range)
{
	struct list *before = range->by_stamp.prev;
	struct heap_bin *bin = range->bin;

	tree_remove(&bin->by_size, &range->by_size);
	list_del(&range->by_stamp);
	bin->bytes -= range->size;
	bin->count--;
	range->bin = NULL;
	return before;
}

/* Takes [from, to) out of one free range, and leaves the rest where it was in stamp order. */
static struct heap_range *range_cut(struct heap *heap, struct heap_range *range, uint64_t from,
				    uint64_t to)
{
	uint64_t end = range->addr + range->size, stamp = range->stamp;
	struct heap_bin *bin = range->bin;
	struct list *place = bin_remove(range);

	if (from > range->addr) {
		range->size = from - range->addr;
		bin_add(heap, bin, range, place, stamp);
		range = range_create_above(heap, range, from, end - from);
	}
	range->size = to - from;
	range->user = NULL;
	if (to < end)
		bin_add(heap, bin, range_create_above(heap, range, to, end - to), place, stamp);
	return range;
}

struct heap_range *heap_take(struct heap *heap, struct heap_range *first, uint64_t addr,
			     size_t size)
{
	uint64_t end = addr + size;
	struct heap_range *taken;

	if (heap->spare_count < RANGES_PER_CALL)
		return NULL;
	taken = range_cut(heap, first, addr, MIN(end, first->addr + first->size));
	while (taken->size < size) {
		struct heap_range *next = container_of(taken->link.next, struct heap_range, link);

		next = range_cut(heap, next, next->addr, MIN(end, next->addr + next->size));
		taken->size += next->size;
		heap_remove(heap, next);
	}
	return taken;
}

struct heap_range *heap_split(struct heap *heap, struct heap_range *range, size_t size)
{
	size_t rest = range->size - size;

	if (!heap->spare_count)
		return NULL;
	range->size = size;
	return range_create_above(heap, range, range->addr + size, rest);
}

void heap_put(struct heap *heap, struct heap_range *range, struct heap_bin *bin, uint64_t stamp)
{
	struct heap_range *below = heap_below(heap, range), *above = heap_above(heap, range);
	struct heap_range *newest;

	if (range->bin)
		bin_remove(range);

	/* Raising the stamp keeps the list in order without a search. */
	newest = list_last(&bin->by_stamp, struct heap_range, by_stamp);
	if (newest)
		stamp = MAX(stamp, newest->stamp);

	if (above && above->bin == bin) {
		bin_remove(above);
		range->size += above->size;
		heap_remove(heap, above);
	}
	if (below && below->bin == bin) {
		bin_remove(below);
		below->size += range->size;
		heap_remove(heap, range);
		range = below;
	}
	bin_add(heap, bin, range, bin->by_stamp.prev, stamp);
}

void heap_move(struct heap *heap, struct heap_bin *from, uint64_t stamp, struct heap_bin *to,
	       uint64_t new_stamp)
{
	struct heap_range *range;

	while ((range = list_first(&from->by_stamp, struct heap_range, by_stamp)) &&
	       range->stamp <= stamp)
		heap_put(heap, range, to, new_stamp);
}

struct heap_range *heap_fit(const struct heap_bin *bin, size_t size, bool apart)
{
	struct tree_node *node = tree_ceiling(&bin->by_size, size + (apart ? 0 : KEY_MAIN), 0);
	struct heap_range *range = tree_item(node, struct heap_range, by_size);

	return range && range->apart == apart ? range : NULL;
}

struct heap_range *heap_smaller(const struct heap_bin *bin, const struct heap_range *range,
				size_t least)
{
	struct tree_node *node;

	if (!range)
		node = tree_floor(&bin->by_size, UINT64_MAX, UINT64_MAX);
	else if (range->addr)
		node = tree_floor(&bin->by_size, range->by_size.major, range->addr - 1);
	else
		node = tree_floor(&bin->by_size, range->by_size.major - 1, UINT64_MAX);
	if (node && node->major >= KEY_MAIN && node->major < KEY_MAIN + least)
		node = tree_floor(&bin->by_size, KEY_MAIN - 1, UINT64_MAX);
	return node && node->major >= least ? container_of(node, struct heap_range, by_size) : NULL;
}

static bool bins_hold(const struct heap_bins *bins, const struct heap_range *range)
{
	return range && heap_bins_have(bins, range->bin);
}

size_t heap_run(const struct heap *heap, const struct heap_bins *bins,
		const struct heap_range *first, uint64_t addr, size_t enough)
{
	size_t run = 0;

	for (; run < enough && bins_hold(bins, first); first = heap_above(heap, first))
		run = first->addr + first->size - addr;
	return run;
}

/*
 * Returns the first range of the run that @range is in. Returns NULL if an earlier range of the run
 * is outside @fullest, since the search then reaches the run from that one.
 */
static struct heap_range *run_start(const struct heap *heap, const struct heap_bins *bins,
				    const struct heap_bin *fullest, struct heap_range *range)
{
	struct heap_range *below = heap_below(heap, range);

	if (below && below->bin == fullest) {
		range = below;
		below = heap_below(heap, range);
	}
	return bins_hold(bins, below) ? NULL : range;
}

struct heap_range *heap_fit_run(const struct heap *heap, const struct heap_bins *bins, size_t size)
{
	struct heap_range *range, *best = NULL;
	const struct heap_bin *fullest = bins->bin[0];
	size_t best_run = SIZE_MAX;

	/* Every run has a range outside the fullest bin, so that bin need not be searched. */
	for (unsigned int i = 0; i < bins->count; i++) {
		if (bins->bin[i]->count > fullest->count)
			fullest = bins->bin[i];
	}
	for (unsigned int i = 0; i < bins->count; i++) {
		if (bins->bin[i] == fullest)
			continue;
		list_for_each(range, &bins->bin[i]->by_stamp, by_stamp) {
			struct heap_range *start = run_start(heap, bins, fullest, range);
			size_t run = start ? heap_run(heap, bins, start, start->addr, best_run) : 0;

			if (run && run >= heap_start(heap, start, size) - start->addr + size &&
			    run < best_run) {
				best = start;
				best_run = run;
			}
		}
	}
	return best;
}

struct extent heap_extent(const struct heap *heap, const struct heap_range **range)
{
	const struct heap_range *first = *range, *last = first, *above;

	while ((above = heap_above(heap, last)))
		last = above;
	*range = list_next(&heap->ranges, last, link);
	return (struct extent){ first->span, first->addr, last->addr + last->size - first->addr };
}
