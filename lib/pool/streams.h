/* SPDX-License-Identifier: MIT */
/*
 * Getting memory back from streams: when to fence them, and moving on what waited.
 * @own is the bins that a request may draw on already, or NULL.
 */
#ifndef PINNED_POOL_STREAMS_H
#define PINNED_POOL_STREAMS_H

#include "pool/pool.h"

#define streams_for_each(timeline, pool) list_for_each(timeline, &(pool)->timelines.streams, link)

/* Holds the stream's timeline. *@timeline stays as it is for a call that names no stream. */
int stream_timeline(struct pinned_pool *pool, const struct stream *stream,
		    struct timeline **timeline);

/* Asks the driver how far the stream is, and moves on the blocks that waited for it. */
void stream_poll(struct pinned_pool *pool, struct timeline *timeline);

/* Fences a held timeline, whose handle is at hand only during a call that passes it. Unlocks. */
int stream_fence(struct pinned_pool *pool, struct timeline *timeline, CUstream handle);

/* Does so if a block waits for that, or if @lane (or NULL) holds too much without one. Unlocks. */
void stream_tend(struct pinned_pool *pool, struct timeline *timeline, const struct lane *lane,
		 CUstream handle);

/* Whether a block or idle memory outside @own waits for the stream. */
bool stream_withholds(struct pinned_pool *pool, struct timeline *timeline,
		      const struct heap_bins *own);

/* Polls every stream, and makes clean the idle memory outside @own that they are done with. */
void streams_collect(struct pinned_pool *pool, const struct heap_bins *own);

/* Fences the streams that withhold memory. True if any got a fence. Unlocks. */
bool streams_fence(struct pinned_pool *pool, enum fence_effort effort, const struct heap_bins *own);

/* Whether a stream that withholds memory has a fence that may yet pass. */
bool streams_expected(struct pinned_pool *pool, const struct heap_bins *own);

/* Collects until nothing more is expected, or for @ns. Unlocks. */
void streams_linger(struct pinned_pool *pool, const struct heap_bins *own, uint64_t ns);

#endif
