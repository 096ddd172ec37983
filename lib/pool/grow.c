// SPDX-License-Identifier: MIT
/* Getting memory from the source, within the cap. */
#include <stdio.h>

#include "base/size.h"
#include "pool/arena.h"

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

size_t cap_room(const struct pinned_pool *pool)
{
	return sub_or_zero(pool_cap(pool), pool->reserved + pool->growing);
}

int cap_error(const struct pinned_pool *pool, size_t need)
{
	return error_set(ENOMEM, "%s more would pass %s of %s; raise it or free something",
			 SIZE_TEXT(need), pool_cap_name(pool), SIZE_TEXT(pool_cap(pool)));
}

void reserved_add(struct pinned_pool *pool, size_t size, const struct obtained *obtained)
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
