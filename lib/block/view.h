/* SPDX-License-Identifier: MIT */
/*
 * Views: second mappings that put scattered idle pages side by side.
 *
 * The heap knows a page by its first address only, and a block in a view holds
 * those ranges, so no page ever has two owners. A view outlives its block, and
 * serves again whenever the pages at its start are all idle.
 */
#ifndef PINNED_BLOCK_VIEW_H
#define PINNED_BLOCK_VIEW_H

#include "arena/lane.h"

struct view_part {
	struct heap_range *range;
	struct heap_bin *origin; /* where it goes back to if the mapping fails */
	uint64_t stamp;
};

/* Invariant: the heap has all the pages of a view, since a page must outlast its mappings. */
struct view {
	struct tree_node by_addr;
	struct list link; /* while idle */
	struct remapping map;
	void *user; /* its block */
	bool dumped; /* a core dump would include it */
	/* While idle, work that may still use these addresses. */
	struct timeline *timeline;
	uint64_t point;

	struct view_part *parts; /* what its block holds */
	size_t part_count;
	struct extent storage[]; /* for map.extents, and then @parts */
};

struct views {
	struct supply *supply;
	struct tree by_addr;
	struct list idle; /* least recently used first */
	size_t idle_count, idle_bytes;
	unsigned int unmapping; /* views on their way out */
	uint64_t made;
	uint64_t made_bytes; /* since the last trim */
};

void views_init(struct views *set, struct supply *supply);

struct view *view_find(const struct views *set, uintptr_t addr);

/* The whole pieces of a free range. */
struct extent range_pieces(const struct heap_range *range);

/* How many bytes of @bins, up to about @enough, a view could use. */
size_t view_material(const struct heap_bins *bins, size_t enough);

/* An idle view whose first @size bytes are free in @bins, with those as its parts. Or NULL. */
struct view *view_reuse(struct views *set, const struct heap_bins *bins, size_t size);

/* The same with a new view, for a block of @arena. -EAGAIN if @bins have too little. Unlocks. */
int view_create(struct views *set, const struct heap_bins *bins, size_t size, struct arena *arena,
		struct view **view);

/* The block is gone, though work up to @point on @timeline may still be running. */
void view_vacate(struct views *set, struct view *view, struct timeline *timeline, uint64_t point);

/* Unmaps idle views that no work uses, oldest first, until @keep are left. Unlocks. */
int views_unmap(struct views *set, size_t keep);

/* Unmaps and frees them all, idle or not. Unlocks. */
int views_destroy(struct views *set);

#endif
