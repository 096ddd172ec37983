/* SPDX-License-Identifier: MIT */
/* One allocation that the thread's cache could not serve. */
#ifndef PINNED_POOL_REQUEST_H
#define PINNED_POOL_REQUEST_H

#include "pool/streams.h"

#define SMALL_BLOCK (128 * KIB)

struct request {
	struct pinned_pool *pool;
	const struct stream *stream;
	struct timeline *timeline; /* the stream's, if one is named */
	struct block *block; /* has its sizes and arena; the request finds it memory */
	/* On a device, the stream's lanes in the block's arena and in the general one. */
	struct lane *lane, *general_lane;
	struct heap_bins bins; /* all that it may draw on */
	size_t exact; /* the block's size without slack */
	bool apart; /* it would rather grow the pool than lie among large blocks */
	bool urgent; /* memory is short: no slack, and every stream and cache is asked */
	bool no_views; /* the source has refused one */
};

/*
 * Small device blocks lie apart from the others. Among large blocks, one
 * that lives long would keep a large piece from being remapped.
 */
static inline bool request_is_small(const struct request *request)
{
	return request->pool->on_device && request->exact <= SMALL_BLOCK;
}

/* place.c */

/* Serves the block from the single range of @bins that fits best. */
bool request_fit(struct request *request, const struct heap_bins *bins);

/* The same from anything that @bins hold, as it lies or through an idle view. */
bool request_reuse(struct request *request, const struct heap_bins *bins);

/* The same, after taking back what caches and finished streams hold. Unlocks. */
bool request_reclaim(struct request *request);

/* grow.c */

/* Decides on the block's slack, and whether it lies apart. @missed: idle memory did not serve. */
void request_shape(struct request *request, bool missed);

/* Everything short of taking memory from others or waiting for it. Unlocks. */
int request_try(struct request *request);

/* oom.c: request_try() has given -ENOMEM. Unlocks. */
int request_rescue(struct request *request);

#endif
