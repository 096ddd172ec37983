/* SPDX-License-Identifier: MIT */
/* What the file loader, which sits above the pool, may know of it beyond pinned.h. */
#ifndef PINNED_POOL_EXTENSION_H
#define PINNED_POOL_EXTENSION_H

#include <stdbool.h>

#include "pinned.h"

/* No lock is held when these run, so they may call pinned.h. None runs in a forked child. */
struct pool_extension_ops {
	/* Must be cheap: if two threads race to create the state, one copy is destroyed. */
	int (*create)(struct pinned_pool *pool, void **state);
	/* Frees idle blocks, at the start of a trim and when the pool runs out of memory. */
	void (*trim)(void *state);
	/* Runs at the start of pinned_pool_destroy(). */
	void (*destroy)(void *state);
};

/* The state attached to a host pool, made at first use. Fails for any other or an inherited one. */
int pool_extension_get(struct pinned_pool *pool, const struct pool_extension_ops *ops,
		       void **state);

/* While it has users, pinned_pool_destroy() is -EBUSY. */
void pool_user_add(struct pinned_pool *pool);
void pool_user_remove(struct pinned_pool *pool);

/* Whether @pool was inherited through fork(), so that its threads and locks are not ours. */
bool pool_is_inherited(const struct pinned_pool *pool);

#endif
