// SPDX-License-Identifier: MIT
#include "pool/extension.h"

#include "pool/pool.h"

int pool_extension_get(struct pinned_pool *pool, const struct pool_extension_ops *ops, void **state)
{
	int err = pool_check(pool);
	void *fresh = NULL;

	if (err)
		return err;
	if (pool->on_device)
		return error_set(EINVAL, "this call needs a host pool, not a device pool");

	pool_lock(pool);
	if (!pool->extension) {
		pool_unlock(pool);
		err = ops->create(pool, &fresh);
		pool_lock(pool);
	}
	if (!err && !pool->extension) {
		pool->extension_ops = ops;
		pool->extension = fresh;
		fresh = NULL;
	}
	*state = pool->extension;
	pool_unlock(pool);

	if (!err && fresh)
		ops->destroy(fresh);
	return err;
}

bool pool_extension_trim(struct pinned_pool *pool)
{
	const struct pool_extension_ops *ops = pool->extension_ops;
	void *state = pool->extension;

	if (!state)
		return false;
	pool_unlock(pool);
	ops->trim(state);
	pool_lock(pool);
	return true;
}

void pool_user_add(struct pinned_pool *pool)
{
	pool_lock(pool);
	pool->users++;
	pool_unlock(pool);
}

void pool_user_remove(struct pinned_pool *pool)
{
	pool_lock(pool);
	pool->users--;
	pool_unlock(pool);
}
