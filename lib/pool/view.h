/* SPDX-License-Identifier: MIT */
/*
 * Views: second mappings that put scattered idle pages side by side.
 *
 * The heap knows a page by its first address only, and a block in a view holds
 * those ranges, so no page ever has two owners. A view outlives its block, and
 * serves again whenever the pages at its start are all idle.
 */
#ifndef PINNED_POOL_VIEW_H
#define PINNED_POOL_VIEW_H

#include "pool/block.h"

struct view_part {
	struct heap_range *range;
	struct heap_bin *origin; /* where it goes back to if the mapping fails */
	uint64_t stamp;
};

struct view {
	struct tree_node by_addr;
	struct list link; /* while idle */
	uintptr_t addr;
	size_t size;
	struct block *block;
	/* Work that may still use these addresses. */
	struct lane *lane;
	uint64_t stamp;

	struct view_part *parts; /* what its block holds */
	size_t part_count;
	size_t extent_count; /* 0 for memory that the pool has only adopted */
	struct extent extents[];
};

struct view *view_find(const struct pinned_pool *pool, uintptr_t addr);

/* The whole grains of a free range. */
struct extent range_grains(const struct heap_range *range);

/* How many bytes of @bins, up to about @enough, a view could use. */
size_t view_material(const struct heap_bins *bins, size_t enough);

/* Whether another view may be made, after making room if that is cheap. Unlocks. */
bool views_have_room(struct pinned_pool *pool);

/* Puts @block, whose size is set, into an idle view whose pages are free in @bins. */
bool view_reuse(struct pinned_pool *pool, const struct heap_bins *bins, struct block *block);

/* The same with a new view. -EAGAIN if there is not enough material. Unlocks. */
int view_create(struct pinned_pool *pool, const struct heap_bins *bins, struct block *block);

/* A view of no pages of the pool's, through which adopted memory is found. */
int view_adopt(struct pinned_pool *pool, struct block *block, uintptr_t addr);
void view_destroy(struct pinned_pool *pool, struct view *view);

/* The block is gone, though work up to @stamp on @lane may still be running. */
void view_vacate(struct pinned_pool *pool, struct view *view, struct lane *lane, uint64_t stamp);

/* Unmaps idle views that no work uses, oldest first, until @keep are left. Unlocks. */
int views_unmap(struct pinned_pool *pool, size_t keep);

#define view_first(pool) tree_item(tree_ceiling(&(pool)->views, 0, 0), struct view, by_addr)
#define view_after(pool, view) \
	tree_item(tree_ceiling(&(pool)->views, (view)->addr + 1, 0), struct view, by_addr)

#endif
