// SPDX-License-Identifier: MIT
/* Giving another GPU access to all of a device pool's memory. */
#include <stdlib.h>

#include "pool/view.h"

/* Every mapping of the pool: runs of ranges, then views. @extents may be NULL. */
static size_t mappings_list(struct pinned_pool *pool, struct extent *extents)
{
	const struct heap_range *range = heap_first(&pool->heap);
	size_t count = 0;

	for (; range; count++) {
		struct extent run = heap_extent(&pool->heap, &range);

		if (extents)
			extents[count] = run;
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
