// SPDX-License-Identifier: MIT
#include "pool/view.h"

#include <stdlib.h>

#include "pool/arena.h"

/* Idle views cost page tables in the driver and on the GPU: about 2 MiB a GiB on the host. */
#define IDLE_VIEWS_MAX 256
#define IDLE_BYTES_PER_RESERVED 4
#define IDLE_BYTES_BASE (16 * GIB)

struct view *view_find(const struct pinned_pool *pool, uintptr_t addr)
{
	struct view *view = tree_item(tree_floor(&pool->views, addr, 0), struct view, by_addr);

	return view && addr - view->addr < view->size ? view : NULL;
}

static struct view *view_alloc(size_t extents)
{
	struct view *view = calloc(
		1, sizeof(*view) + extents * (sizeof(struct extent) + sizeof(struct view_part)));

	if (!view)
		return NULL;
	list_init(&view->link);
	view->extent_count = extents;
	view->parts = (struct view_part *)&view->extents[extents];
	return view;
}

static void view_leave_idle(struct pinned_pool *pool, struct view *view)
{
	list_del(&view->link);
	pool->idle_view_count--;
	pool->idle_view_bytes -= view->size;
	lane_put(view->lane);
	view->lane = NULL;
}

void view_vacate(struct pinned_pool *pool, struct view *view, struct lane *lane, uint64_t stamp)
{
	view->block = NULL;
	view->part_count = 0;
	view->lane = lane_hold(lane);
	view->stamp = stamp;
	list_add_tail(&pool->idle_views, &view->link);
	pool->idle_view_count++;
	pool->idle_view_bytes += view->size;
}

void view_destroy(struct pinned_pool *pool, struct view *view)
{
	tree_remove(&pool->views, &view->by_addr);
	free(view);
}

static void view_occupy(struct view *view, struct block *block)
{
	view->block = block;
	block->view = view;
}

int view_adopt(struct pinned_pool *pool, struct block *block, uintptr_t addr)
{
	struct view *view = view_alloc(0);

	if (!view)
		return error_no_memory();
	view->addr = addr;
	view->size = block->size;
	tree_insert(&pool->views, &view->by_addr, addr, 0);
	view_occupy(view, block);
	return 0;
}

struct extent range_grains(const struct heap_range *range)
{
	struct span *span = range->span;
	struct extent extent = { span, 0, 0 };
	size_t offset = range->addr - span->addr;

	if (span->grain) {
		extent.addr = span->addr + round_up(offset, span->grain);
		extent.size = sub_or_zero(
			span->addr + round_down(offset + range->size, span->grain), extent.addr);
	}
	return extent;
}

/*
 * Picks grains, from the largest ranges first, until they add up to @size.
 * Returns their total; @extents may be NULL.
 */
static size_t grains_pick(const struct heap_bins *bins, size_t size, struct extent *extents,
			  size_t *count)
{
	size_t total = 0;

	*count = 0;
	for (unsigned int i = 0; i < bins->count; i++) {
		const struct heap_range *range = NULL;

		while (total < size && (range = heap_smaller(bins->bin[i], range)) &&
		       range->size >= SOURCE_GRAIN) {
			struct extent extent = range_grains(range);

			if (!extent.size)
				continue;
			extent.size = MIN(extent.size, round_up(size - total, extent.span->grain));
			total += extent.size;
			if (extents)
				extents[*count] = extent;
			++*count;
		}
	}
	return total;
}

size_t view_material(const struct heap_bins *bins, size_t enough)
{
	size_t count;

	return grains_pick(bins, enough, NULL, &count);
}

/* Takes the first @size bytes of the view's pages, which must be free. */
static void view_take(struct pinned_pool *pool, struct view *view, size_t size)
{
	for (view->part_count = 0; size; view->part_count++) {
		const struct extent *extent = &view->extents[view->part_count];
		struct view_part *part = &view->parts[view->part_count];
		struct heap_range *first = heap_find(&pool->heap, extent->addr);
		size_t length = MIN(size, extent->size);

		part->origin = first->bin;
		part->stamp = first->stamp;
		part->range = heap_take(&pool->heap, first, extent->addr, length);
		size -= length;
	}
}

static bool view_is_free(struct pinned_pool *pool, const struct view *view,
			 const struct heap_bins *bins, size_t size)
{
	for (const struct extent *extent = view->extents; size; extent++) {
		size_t length = MIN(size, extent->size);

		if (heap_run(&pool->heap, bins, heap_find(&pool->heap, extent->addr), extent->addr,
			     length) < length)
			return false;
		size -= length;
	}
	return true;
}

bool view_reuse(struct pinned_pool *pool, const struct heap_bins *bins, struct block *block)
{
	struct view *view, *best = NULL;

	list_for_each(view, &pool->idle_views, link) {
		if (view->size < block->size || (best && view->size >= best->size))
			continue;
		if (view_is_free(pool, view, bins, block->size))
			best = view;
	}
	if (!best || heap_stock(&pool->heap, best->extent_count))
		return false;
	view_leave_idle(pool, best);
	view_take(pool, best, block->size);
	view_occupy(best, block);
	return true;
}

/* Coarse grains need coarse alignment. Among equals, address order lets mappings merge. */
static int extent_compare(const void *left, const void *right)
{
	const struct extent *a = left, *b = right;

	if (a->span->grain != b->span->grain)
		return a->span->grain > b->span->grain ? -1 : 1;
	return a->addr < b->addr ? -1 : 1;
}

static struct view *view_plan(const struct heap_bins *bins, size_t size, size_t count)
{
	struct view *view = view_alloc(count);

	if (!view)
		return NULL;
	grains_pick(bins, size, view->extents, &count);
	qsort(view->extents, count, sizeof(struct extent), extent_compare);

	/* With mixed grains, the coarse ones may have made some of the fine ones needless. */
	for (view->extent_count = 0; view->size < size; view->extent_count++) {
		struct extent *extent = &view->extents[view->extent_count];

		extent->size = MIN(extent->size, round_up(size - view->size, extent->span->grain));
		view->size += extent->size;
	}
	return view;
}

static void view_undo(struct pinned_pool *pool, struct view *view, struct pinned_private *arena)
{
	for (size_t i = 0; i < view->part_count; i++) {
		struct view_part *part = &view->parts[i];

		/* Only a lane's ranges have stamps. An arena may since be dead or retired. */
		if (part->stamp)
			heap_put(&pool->heap, part->range, part->origin, part->stamp);
		else
			arena_keep(part->origin == &arena->clean ? arena : &pool->general,
				   part->range);
	}
	free(view);
}

int view_create(struct pinned_pool *pool, const struct heap_bins *bins, struct block *block)
{
	struct source *source = pool->source;
	struct view *view;
	size_t count;
	int err;

	if (grains_pick(bins, block->size, NULL, &count) < block->size)
		return -EAGAIN;
	err = heap_stock(&pool->heap, count);
	if (err)
		return err;
	view = view_plan(bins, block->size, count);
	if (!view)
		return error_no_memory();
	view_take(pool, view, block->size);

	operation_begin(pool);
	err = source->ops->map(source, view->extents, view->extent_count, view->size, &view->addr);
	operation_end(pool);

	if (err) {
		view_undo(pool, view, block->arena);
		return err;
	}
	tree_insert(&pool->views, &view->by_addr, view->addr, 0);
	view_occupy(view, block);
	pool->remaps++;
	return 0;
}

static struct view *view_unused(struct pinned_pool *pool)
{
	struct view *view;

	list_for_each(view, &pool->idle_views, link) {
		if (!view->lane || view->stamp <= view->lane->done)
			break;
	}
	return view;
}

int views_unmap(struct pinned_pool *pool, size_t keep)
{
	struct source *source = pool->source;
	struct view *view;
	int err = 0;

	while (!err && pool->idle_view_count > keep && (view = view_unused(pool))) {
		/* Its addresses may belong to another mapping before we have the lock again. */
		view_leave_idle(pool, view);
		tree_remove(&pool->views, &view->by_addr);
		pool->unmapping++;

		operation_begin(pool);
		err = source->ops->unmap(source, view->extents, view->addr, view->size);
		operation_end(pool);

		pool->unmapping--;
		if (err) {
			tree_insert(&pool->views, &view->by_addr, view->addr, 0);
			view_vacate(pool, view, NULL, 0);
		} else {
			free(view);
		}
	}
	return err;
}

static bool views_over_budget(const struct pinned_pool *pool)
{
	return pool->idle_view_count >= IDLE_VIEWS_MAX ||
	       pool->idle_view_bytes > IDLE_BYTES_BASE + IDLE_BYTES_PER_RESERVED * pool->reserved;
}

bool views_have_room(struct pinned_pool *pool)
{
	struct view *oldest;

	if (!views_over_budget(pool))
		return true;
	if (pool->source->slow_release)
		return false;

	/* What is still in use now can go the next time. */
	oldest = container_of(pool->idle_views.next, struct view, link);
	if (oldest->lane && oldest->stamp > oldest->lane->fenced)
		lanes_fence(pool, FENCE_HARMLESS, NULL);
	views_unmap(pool, pool->idle_view_count - MIN(pool->idle_view_count, 2));
	return true;
}
