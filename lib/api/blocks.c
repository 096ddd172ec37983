// SPDX-License-Identifier: MIT
/* The calls about a live block. */
#include "api/call.h"

static int record(struct pinned_pool *pool, const void *ptr, CUstream handle, bool until_free)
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
	err = LOCKED(&pool->monitor, pool_record(pool, (uintptr_t)ptr, &stream, until_free));
	stream_close(&stream);
	return err;
}

int pinned_record_stream(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream)
{
	return record(pool, ptr, stream, true);
}

int pinned_record_work(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream)
{
	return record(pool, ptr, stream, false);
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
	err = block_find(&pool->blocks, (uintptr_t)ptr, &block);
	if (!err && base)
		*base = (void *)block_addr(block);
	if (!err && size)
		*size = block->requested;
	monitor_unlock(&pool->monitor);
	return err;
}
