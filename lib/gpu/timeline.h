/* SPDX-License-Identifier: MIT */
/*
 * A timeline answers one question about a stream: has this point passed?
 *
 * A point stands for the work queued before it was marked. Points are numbers from
 * one counter, so a fence (an event) covers every point marked before it. A context
 * has a timeline too, whose fences cover all its streams. A capturing stream's
 * timeline has no fences: its points pass when its graphs are destroyed.
 */
#ifndef PINNED_GPU_TIMELINE_H
#define PINNED_GPU_TIMELINE_H

#include "base/monitor.h"
#include "base/tree.h"
#include "gpu/stream.h"

/* Time for the driver's own thread to tell us that a graph was destroyed. */
#define GRAPH_LINGER_NS (20 * NS_PER_MS)

struct timelines {
	struct monitor *monitor;
	uint64_t now; /* the latest point */
	struct tree by_key;
	struct list streams, contexts, spare_fences;
	size_t count; /* of @streams */
	struct timeline *cursor; /* one of them, or NULL */
	bool strict; /* idle memory leaves its stream only behind a fence of the whole context */
};

struct timeline {
	struct timelines *set;
	struct tree_node by_key;
	struct list link;
	size_t refs;
	CUcontext ctx;
	uint64_t stream_id; /* 0 while capturing, and for a context */
	struct timeline *context; /* NULL for a context */

	/* The latest point that was marked, is waited for, has a pending fence, and has passed. */
	uint64_t marked, awaited, fenced, passed;
	struct list fences;
	size_t fence_count;
	CUresult failure; /* of the latest query, if the context is broken */

	struct capture **graphs; /* that are still alive */
	size_t graph_count;
	bool open; /* more graphs may join */
};

/* How far to go for a fence when the stream's handle is not at hand. */
enum fence_effort {
	FENCE_HARMLESS, /* legacy streams, whose handle never dies */
	FENCE_CONTEXT, /* and whole contexts, for the other streams */
	FENCE_BLOCKING, /* even if an old driver makes us wait for that */
};

static inline uint64_t timeline_mark(struct timeline *timeline)
{
	timeline->marked = ++timeline->set->now;
	return timeline->marked;
}

static inline bool timeline_is_captured(const struct timeline *timeline)
{
	return !timeline->stream_id;
}

/* The latest point that has passed or has a fence. */
static inline uint64_t timeline_covered(const struct timeline *timeline)
{
	return MAX(timeline->fenced, timeline->passed);
}

/* Whether @point has neither passed nor got a fence of the stream's own, and could get one. */
static inline bool timeline_lacks_fence(const struct timeline *timeline, uint64_t point)
{
	return !timeline_is_captured(timeline) && point > timeline_covered(timeline);
}

/* Whether polling may yet advance the timeline. */
static inline bool timeline_has_fence(const struct timeline *timeline)
{
	return !timeline_is_captured(timeline) &&
	       (timeline->fence_count ||
		MIN(timeline_covered(timeline->context), timeline->marked) > timeline->passed);
}

/* Memory that the stream freed up to this point may go to other streams, or be unmapped. */
static inline uint64_t timeline_cleared(const struct timeline *timeline)
{
	return timeline->set->strict ? MIN(timeline->passed, timeline->context->passed) :
				       timeline->passed;
}

static inline bool timeline_has_graph(const struct timeline *timeline,
				      const struct capture *capture)
{
	return timeline->graph_count && timeline->graphs[timeline->graph_count - 1] == capture;
}

/* The next stream's, going round. */
static inline struct timeline *timeline_after(struct timeline *timeline)
{
	struct list *streams = &timeline->set->streams;
	struct list *next = timeline->link.next == streams ? streams->next : timeline->link.next;

	return container_of(next, struct timeline, link);
}

static inline struct timeline *timeline_hold(struct timeline *timeline)
{
	if (timeline)
		timeline->refs++;
	return timeline;
}

/* It stays, with its fences, until timeline_destroy(). */
static inline void timeline_put(struct timeline *timeline)
{
	if (timeline)
		timeline->refs--;
}

void timelines_init(struct timelines *set, struct monitor *monitor);
void timelines_destroy(struct timelines *set);

/*
 * Finds or makes the stream's timeline, and holds it. Captures with the same
 * nonzero @group share one per stream, on which nothing passes until the group is
 * closed. With group 0, each capture has its own.
 */
int timeline_get(struct timelines *set, const struct stream *stream, uint64_t group,
		 struct timeline **timeline);
void timelines_close_group(struct timelines *set, uint64_t group);
void timeline_destroy(struct timeline *timeline);

/* Asks the driver about the fences of whole contexts. Streams learn of it when they are polled. */
void timelines_poll_contexts(struct timelines *set);

/* Asks the driver how far the work has got, and advances timeline->passed. */
void timeline_poll(struct timeline *timeline);

/* Records a fence on @handle, the timeline's own stream. A failure loses nothing. Unlocks. */
int timeline_fence(struct timeline *timeline, CUstream handle);

/* Fences all streams of the timeline's context. Results are as for the next call. Unlocks. */
int timeline_fence_context(struct timeline *timeline, enum fence_effort effort);

/* Fences the stream with no handle. -EALREADY if needless, -EBUSY if not now. Unlocks. */
int timeline_fence_blind(struct timeline *timeline, enum fence_effort effort);

/* Waits for all its work, while no other thread uses the set. False if it cannot. Unlocks. */
bool timeline_finish(struct timeline *timeline);

#endif
