/* SPDX-License-Identifier: MIT */
/* Getting memory back from streams: when to fence them, and moving on what waited. */
#ifndef PINNED_POOL_STREAMS_H
#define PINNED_POOL_STREAMS_H

#include "pool/pool.h"

#define streams_for_each(timeline, pool) list_for_each(timeline, &(pool)->timelines.streams, link)

/* What one look at the streams covers. */
struct sweep {
	const struct heap_bins *own; /* what the request may draw on already, or NULL */
	size_t most; /* streams, from the pool's cursor on; 0 for all */
};

static const struct sweep every_stream;

/* The body may unlock while it holds @timeline. */
#define sweep_for_each(timeline, pool, sweep)                             \
	for (size_t left_ = sweep_begin(pool, sweep, &(timeline)); left_; \
	     left_--, (timeline) = timeline_after(timeline))

static inline size_t sweep_begin(struct pinned_pool *pool, const struct sweep *sweep,
				 struct timeline **first)
{
	struct timelines *set = &pool->timelines;
	bool all = !sweep->most || sweep->most >= set->count;

	*first = all || !set->cursor ? list_first(&set->streams, struct timeline, link) :
				       set->cursor;
	if (!*first)
		return 0;
	return all ? set->count : sweep->most;
}

/* Moves the cursor past the streams that @sweep covers, so that all have their turn. */
void sweep_turn(struct pinned_pool *pool, const struct sweep *sweep);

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

/* Whether a block or idle memory outside @own (or NULL) waits for the stream. */
bool stream_withholds(struct pinned_pool *pool, struct timeline *timeline,
		      const struct heap_bins *own);

/* Polls the streams, and moves on the blocks that waited for them. */
void streams_poll(struct pinned_pool *pool, const struct sweep *sweep);

/* The same, and makes clean the idle memory that they are done with. */
void streams_collect(struct pinned_pool *pool, const struct sweep *sweep);

/* Fences the streams that withhold memory. True if any got a fence. Unlocks. */
bool streams_fence(struct pinned_pool *pool, enum fence_effort effort, const struct sweep *sweep);

/* Whether a stream that withholds memory has a fence that may yet pass. */
bool streams_expected(struct pinned_pool *pool, const struct sweep *sweep);

/* Collects until nothing more is expected, or for @ns. Unlocks. */
void streams_linger(struct pinned_pool *pool, const struct sweep *sweep, uint64_t ns);

#endif
