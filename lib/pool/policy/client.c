// SPDX-License-Identifier: MIT
#include "pool/policy/client.h"

#include "pool/policy/pool.h"

/* Returns the pool's client with these @ops. If it has none, adds and returns @fresh (or NULL). */
static struct pool_client *client_find(struct pinned_pool *pool, const struct pool_client_ops *ops,
				       struct pool_client *fresh)
{
	struct pool_client *client;

	list_for_each(client, &pool->clients, link) {
		if (client->ops == ops)
			return client;
	}
	if (fresh) {
		fresh->ops = ops;
		list_add_tail(&pool->clients, &fresh->link);
	}
	return fresh;
}

int pool_client_get(struct pinned_pool *pool, const struct pool_client_ops *ops,
		    struct pool_client **client)
{
	struct pool_client *fresh;
	int err = pool_check(pool);

	if (err)
		return err;
	if (pool->on_device)
		return error_set(EINVAL, "this call needs a host pool, not a device pool");
	*client = LOCKED(&pool->monitor, client_find(pool, ops, NULL));
	if (*client)
		return 0;
	err = ops->create(pool, &fresh);
	if (err)
		return err;
	*client = LOCKED(&pool->monitor, client_find(pool, ops, fresh));
	if (*client != fresh)
		ops->destroy(fresh);
	return 0;
}

bool clients_trim(struct pinned_pool *pool)
{
	struct pool_client *client;

	list_for_each(client, &pool->clients, link) {
		monitor_unlock(&pool->monitor);
		client->ops->trim(client);
		monitor_lock(&pool->monitor);
	}
	return !list_empty(&pool->clients);
}

struct settings pool_settings(struct pinned_pool *pool)
{
	return LOCKED(&pool->monitor, pool->supply.config.settings);
}

void pool_user_add(struct pinned_pool *pool)
{
	LOCKED(&pool->monitor, pool->users++);
}

void pool_user_remove(struct pinned_pool *pool)
{
	LOCKED(&pool->monitor, pool->users--);
}

bool pool_is_inherited(const struct pinned_pool *pool)
{
	return pool->caches.inherited;
}
