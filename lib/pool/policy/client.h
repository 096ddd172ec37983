/* SPDX-License-Identifier: MIT */
/* What the layers above may ask of a pool beyond pinned.h. No lock is needed. */
#ifndef PINNED_POOL_CLIENT_H
#define PINNED_POOL_CLIENT_H

#include "base/list.h"
#include "base/settings.h"
#include "pinned.h"

/*
 * A client is state that a higher layer, such as the file loader, attaches to a pool for the rest
 * of the pool's life. That layer embeds this in its own struct.
 */
struct pool_client {
	const struct pool_client_ops *ops;
	struct list link;
};

/* No lock is held when these run, so they may call pinned.h. None runs in a forked child. */
struct pool_client_ops {
	/* Must be cheap: if two threads race to create the client, one copy is destroyed. */
	int (*create)(struct pinned_pool *pool, struct pool_client **client);
	/* Frees idle blocks, at the start of a trim and when the pool runs out of memory. */
	void (*trim)(struct pool_client *client);
	void (*destroy)(struct pool_client *client);
};

/* Returns a host pool's client with these @ops, creating it at first use. */
int pool_client_get(struct pinned_pool *pool, const struct pool_client_ops *ops,
		    struct pool_client **client);

/* As they are now, since pinned_pool_set() may change some. */
struct settings pool_settings(struct pinned_pool *pool);

/* While a pool has users, pinned_pool_destroy() fails with -EBUSY. */
void pool_user_add(struct pinned_pool *pool);
void pool_user_remove(struct pinned_pool *pool);

/* Whether @pool was inherited through fork(), so that its threads and locks are not ours. */
bool pool_is_inherited(const struct pinned_pool *pool);

#endif
