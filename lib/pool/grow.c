// SPDX-License-Identifier: MIT
/* Getting memory from the source, within the cap. */
#include <stdio.h>
#include <stdlib.h>

#include "base/size.h"
#include "pool/arena.h"
#include "pool/cache.h"
#include "pool/view.h"

void operation_begin(struct pinned_pool *pool)
{
	while (pool->exclusive)
		pool_await(pool);
	pool->operations++;
	pool_unlock(pool);
}

void operation_end(struct pinned_pool *pool)
{
	pool_lock(pool);
	pool->operations--;
	pthread_cond_broadcast(&pool->changed);
}

static size_t cap_room(const struct pinned_pool *pool)
{
	return sub_or_zero(pool_cap(pool), pool->reserved + pool->growing);
}

static int cap_error(const struct pinned_pool *pool, size_t need)
{
	return error_set(ENOMEM, "%s more would pass %s of %s; raise it or free something",
			 SIZE_TEXT(need), pool_cap_name(pool), SIZE_TEXT(pool_cap(pool)));
}

static void reserved_add(struct pinned_pool *pool, size_t size, const struct obtained *obtained)
{
	pool->reserved += size;
	pool->peak_reserved = MAX(pool->peak_reserved, pool->reserved);
	if (obtained)
		pool->obtained = *obtained;
}

int pool_grow(struct pinned_pool *pool, size_t need, size_t want, const atomic_bool *cancel)
{
	struct growth growth = { .config = pool_snapshot(pool), .cancel = cancel };
	size_t unit = pool->appetite.unit, room = round_down(cap_room(pool), unit);
	struct source *source = pool->source;
	struct extent *extent = &growth.extent;
	int err;

	need = round_up(need, unit);
	if (need > room)
		return cap_error(pool, need);
	growth.size = MIN(MAX(need, round_down(want, unit)), room);

	pool->growing += growth.size;
	operation_begin(pool);
	err = source->ops->grow(source, &growth);
	operation_end(pool);
	pool->growing -= growth.size;
	if (err)
		return err;

	err = heap_stock(&pool->heap, 1);
	if (err) {
		operation_begin(pool);
		source->ops->release(source, extent);
		operation_end(pool);
		return err;
	}
	arena_keep(&pool->general, heap_add(&pool->heap, extent->span, extent->addr, extent->size));
	growth.obtained.remappable = extent->span->grain;
	reserved_add(pool, extent->size, &growth.obtained);
	return 0;
}

int pool_supply(struct pinned_pool *pool, struct supply *supply)
{
	struct config config = pool_snapshot(pool);
	size_t room;
	int err;

	pool_unlock(pool);
	err = pool->source->ops->supply(pool->source, &config, supply);
	pool_lock(pool);
	if (err)
		return err;

	room = sub_or_zero(pool_cap(pool), pool->reserved);
	supply->total = MIN(supply->total, pool_cap(pool));
	if (room <= supply->available) {
		supply->available = room;
		snprintf(supply->limit, sizeof(supply->limit), "%s of %s", pool_cap_name(pool),
			 SIZE_TEXT(pool_cap(pool)));
	}
	return 0;
}

int pool_charge(struct pinned_pool *pool, size_t size)
{
	int err = 0;

	pool_lock(pool);
	if (size > cap_room(pool) && size <= pool_cap(pool)) {
		caches_drain(pool);
		lanes_poll(pool, NULL);
		arenas_surrender(pool);
		pool_release(pool, pool_cap(pool) - size);
	}
	if (size > cap_room(pool)) {
		err = cap_error(pool, size);
	} else {
		pool->reserved += size;
		pool->users++;
	}
	pool_unlock(pool);
	return err;
}

void pool_uncharge(struct pinned_pool *pool, size_t size)
{
	pool_lock(pool);
	pool->reserved -= size;
	pool->users--;
	pool_unlock(pool);
}

int pool_adopt(struct pinned_pool *pool, uintptr_t addr, size_t size,
	       const struct obtained *obtained)
{
	struct block *block;
	int err = -ENOMEM;

	pool_lock(pool);
	block = block_create(pool);
	if (block) {
		block->size = size;
		block->requested = size;
		err = view_adopt(pool, block, addr);
		if (err)
			block_destroy(pool, block);
	}
	if (!err) {
		block_insert(pool, block, addr);
		block_set_state(block, BLOCK_TRACKED);
		reserved_add(pool, 0, obtained);
		usage_add(pool, (int64_t)size, (int64_t)size);
	}
	pool_unlock(pool);
	return err;
}

/* Every mapping of the pool: runs of ranges, then views. @extents may be NULL. */
static size_t mappings_list(struct pinned_pool *pool, struct extent *extents)
{
	const struct heap_range *range, *last = NULL;
	size_t count = 0;

	list_for_each(range, &pool->heap.ranges, link) {
		if (!last || last->span != range->span || last->addr + last->size != range->addr) {
			if (extents)
				extents[count] = (struct extent){ range->span, range->addr, 0 };
			count++;
		}
		if (extents)
			extents[count - 1].size += range->size;
		last = range;
	}
	for (const struct view *view = view_first(pool); view; view = view_after(pool, view)) {
		if (extents)
			extents[count] = (struct extent){ NULL, view->addr, view->size };
		count++;
	}
	return count;
}

int pinned_pool_grant(struct pinned_pool *pool, int peer)
{
	int err = pool_check(pool);
	struct extent *extents;
	size_t count;

	if (err)
		return err;
	if (!pool->source->ops->grant)
		return error_set(EINVAL, "only a device pool can grant access to a peer");

	pool_lock(pool);
	while (pool->exclusive || pool->operations)
		pool_await(pool);
	extents = calloc(mappings_list(pool, NULL) + 1, sizeof(*extents));
	if (extents) {
		count = mappings_list(pool, extents);
		atomic_store(&pool->has_peers, true);
		pool->exclusive = true;
		pool_unlock(pool);
		err = pool->source->ops->grant(pool->source, peer, extents, count);
		pool_lock(pool);
		pool->exclusive = false;
		pthread_cond_broadcast(&pool->changed);
	} else {
		err = error_no_memory();
	}
	pool_unlock(pool);
	free(extents);
	return err;
}
