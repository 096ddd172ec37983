/* SPDX-License-Identifier: MIT */
/* One allocation that the thread's cache could not serve. */
#ifndef PINNED_POOL_REQUEST_H
#define PINNED_POOL_REQUEST_H

#include "pool/block.h"

struct request {
	struct pinned_pool *pool;
	const struct stream *stream;
	struct block *block; /* has its sizes and arena; the request finds it memory */
	struct lane *lane; /* the stream's lane in the block's arena, on a device */
	struct lane *general_lane; /* and in the general arena, if that can serve */
	struct heap_bins bins;
	bool no_views; /* the source has refused one */
};

/* A stream that stands for none: a call without one, or a pool without CUDA. */
static inline bool stream_is_named(const struct stream *stream)
{
	return stream->id || stream->capture;
}

/* request.c */

/* Needs no lock. Close the stream with stream_close(). */
int pool_stream_open(struct pinned_pool *pool, CUstream handle, uint64_t quick_id,
		     struct stream *stream);

/* Takes the lock. With no @arena, the stream's route decides. */
int request_run(struct pinned_pool *pool, struct pinned_private *arena, size_t size,
		const struct stream *stream, void **ptr);

/* Serves the block from what @bins hold, as it lies or through an idle view. */
bool request_reuse(struct request *request, const struct heap_bins *bins);

/* Everything short of taking memory from others or waiting for it. Unlocks. */
int request_try(struct request *request);

/* oom.c */

/* request_try() has given -ENOMEM. Unlocks. */
int request_rescue(struct request *request);

#endif
