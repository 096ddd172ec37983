// SPDX-License-Identifier: MIT
/* Shared regions, which the pool counts and tracks streams for, but does not carve. */
#include "pool/arena.h"
#include "pool/cache.h"
#include "pool/view.h"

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
