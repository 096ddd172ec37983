// SPDX-License-Identifier: MIT
/* The calls about blocks that have been handed out. */
#include "api/call.h"

static int record(struct pinned_pool *pool, const void *ptr, CUstream handle, enum use_kind kind)
{
	struct stream stream;
	int err;

	if (!pool)
		return error_null("the pool");
	if (!ptr || pool->caches.inherited)
		return 0;
	err = call_stream_open(pool, handle, 0, &stream);
	if (err)
		return err;
	err = LOCKED(&pool->monitor, pool_record(pool, (uintptr_t)ptr, &stream, kind));
	stream_close(&stream);
	return err;
}

int pinned_record_stream(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream)
{
	return record(pool, ptr, stream, USE_UNTIL_FREE);
}

int pinned_record_work(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream)
{
	return record(pool, ptr, stream, USE_SO_FAR);
}

int pinned_record_borrowed(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream)
{
	return record(pool, ptr, stream, USE_BORROWED);
}

int pinned_wait(struct pinned_pool *pool, const void *ptr, int timeout_ms)
{
	int err = pool_check(pool);

	return err || !ptr ? err : POOL_CALL(pool, pool_wait(pool, (uintptr_t)ptr, timeout_ms));
}

int pinned_find(struct pinned_pool *pool, const void *ptr, void **base, size_t *size)
{
	int err = pool_check(pool);
	struct block *block;

	if (err)
		return err;
	monitor_lock(&pool->monitor);
	block = block_holding(&pool->blocks, (uintptr_t)ptr);
	if (block && base)
		*base = (void *)block_addr(block);
	if (block && size)
		*size = block->requested;
	monitor_unlock(&pool->monitor);
	if (block)
		return 0;
	/*
	 * A framework asks this about every copy, so a miss is routine. Formatting a message would
	 * take several times as long as the search.
	 */
	error_put("no live block of the pool holds that address");
	return -EINVAL;
}

/*
 * Needs the lock, unless the block is BLOCK_SIMPLE. It writes field by field, since copying a
 * struct that was just built on the stack stalls the CPU for longer than the look-up takes.
 */
static inline void block_describe(const struct block *block, void *data,
				  struct pinned_block_info *info)
{
	info->size = sizeof(*info);
	info->ptr = (void *)block_addr(block);
	info->requested_bytes = __atomic_load_n(&block->requested, __ATOMIC_RELAXED);
	info->allocated_bytes = block->size;
	info->stream = stream_is_legacy(block->handle) ? NULL : block->handle;
	info->data = data;
	info->pending = false;
	info->inherited =
		__atomic_load_n(&block->forks_from, __ATOMIC_RELAXED) != forks_until_now();
}

static int query_locked(struct pinned_pool *pool, uintptr_t addr, struct pinned_block_info *out)
{
	struct block *block = block_lookup(&pool->blocks, addr, SIZE_MAX);
	struct pinned_block_info info = { 0 };

	if (!block || block_state(block) == BLOCK_IDLE)
		return error_set(ENOENT, "no live block of the pool starts at that address");
	block_describe(block, block->data, &info);
	return sized_write(out, &info, sizeof(info));
}

int pinned_block_query(struct pinned_pool *pool, const void *ptr, struct pinned_block_info *info)
{
	uintptr_t addr = (uintptr_t)ptr;
	int err = pool_check(pool);
	struct block *block;

	if (err)
		return err;
	block = block_lookup(&pool->blocks, addr, LOOKUP_STEPS);
	if (unlikely(!block || atomic_load(&block->tag) != (addr | BLOCK_SIMPLE) || !info ||
		     info->size != sizeof(*info)))
		return LOCKED(&pool->monitor, query_locked(pool, addr, info));
	block_describe(block, NULL, info);
	return 0;
}

int pinned_block_set_data(struct pinned_pool *pool, const void *ptr, void *data)
{
	int err = pool_check(pool);
	struct block *block;

	if (err)
		return err;
	monitor_lock(&pool->monitor);
	err = block_find_tracked(&pool->blocks, (uintptr_t)ptr, &block);
	if (!err)
		block->data = data;
	monitor_unlock(&pool->monitor);
	return err;
}

struct walk {
	pinned_block_fn fn;
	void *arg;
};

static void walk_visit(struct block *block, void *arg)
{
	struct pinned_block_info info = { 0 };
	const struct walk *walk = arg;

	block_describe(block, block->data, &info);
	/* An idle block that waits for nothing is in a thread's cache. */
	info.pending = block_state(block) == BLOCK_IDLE;
	if (!info.pending || block->hold || block->use_count)
		walk->fn(&info, walk->arg);
}

int pinned_pool_walk(struct pinned_pool *pool, pinned_block_fn fn, void *arg)
{
	int err = pool_check(pool);

	if (err || !fn)
		return err ?: error_null("the function");
	monitor_lock(&pool->monitor);
	blocks_visit(&pool->blocks, walk_visit, &(struct walk){ fn, arg });
	monitor_unlock(&pool->monitor);
	return 0;
}
