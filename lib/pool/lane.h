/* SPDX-License-Identifier: MIT */
/*
 * A lane is what a pool knows of one stream, in one arena: how far its work has
 * got, and the memory that waits for it.
 *
 * Using memory on a lane yields a stamp, the number of the lane's next fence.
 * The work is over once lane->done has reached the stamp. A capturing stream has
 * lanes of its own, which have no fences and are done when their graphs are gone.
 */
#ifndef PINNED_POOL_LANE_H
#define PINNED_POOL_LANE_H

#include "pool/pool.h"
#include "sys/stream.h"

/* Idle device memory that a lane may hold with no fence behind it. */
#define LANE_UNFENCED_MAX (32 * MIB)
/* Time for the driver's own thread to tell us that a graph was destroyed. */
#define GRAPH_LINGER_NS (20 * NS_PER_MS)

struct lane {
	struct tree_node by_key;
	struct list link;
	struct pinned_private *arena;
	CUcontext ctx;
	uint64_t stream_id; /* 0 if it is a capturing stream's */
	size_t refs;

	uint64_t next, used, fenced, done;
	struct list fences;
	size_t fence_count;
	struct fence *context_fence;
	CUresult failure; /* of the latest query, if the context is broken */
	struct capture **graphs;
	size_t graph_count;

	struct heap_bin idle; /* device memory that this stream may have at once */
	struct heap_bin frozen; /* the same, set aside for another stream that is waiting */
	size_t unfenced_bytes;
	struct tree waiters; /* freed blocks, by stamp */
	size_t waiting_bytes;
	uint64_t last_waiter;
};

static inline uint64_t lane_stamp(struct lane *lane)
{
	lane->used = lane->next;
	return lane->used;
}

static inline bool lane_is_captured(const struct lane *lane)
{
	return !lane->stream_id;
}

/* Whether a freed block needs a fence that the lane has not had yet. */
static inline bool lane_is_awaited(const struct lane *lane)
{
	return !lane_is_captured(lane) && lane->last_waiter > MAX(lane->fenced, lane->done);
}

static inline bool lane_holds_graph(const struct lane *lane, const struct capture *capture)
{
	return lane->graph_count && lane->graphs[lane->graph_count - 1] == capture;
}

static inline struct lane *lane_hold(struct lane *lane)
{
	if (lane)
		lane->refs++;
	return lane;
}

/* A lane that nothing needs goes at the next lanes_poll(). */
static inline void lane_put(struct lane *lane)
{
	if (lane)
		lane->refs--;
}

/* lane.c */

/* Finds or makes the lane, and holds it. */
int lane_get(struct pinned_pool *pool, const struct stream *stream, struct pinned_private *arena,
	     struct lane **lane);

/* Frees a taken range for the lane's stream now, and for others once @stamp is done. */
void lane_keep(struct pinned_pool *pool, struct lane *lane, struct heap_range *range,
	       uint64_t stamp);

/* Asks the driver how far the lane is, and moves on the blocks that waited for it. */
void lane_poll(struct pinned_pool *pool, struct lane *lane);

/* Polls every lane. Finished idle memory becomes clean, unless its bin is in @keep (or NULL). */
void lanes_poll(struct pinned_pool *pool, const struct heap_bins *keep);

/* Bytes that wait for a lane and that are not in @keep. */
size_t lane_withheld(const struct lane *lane, const struct heap_bins *keep);

void lanes_destroy(struct pinned_pool *pool);

/* fence.c */

/* Records a fence behind the work that @stream, the lane's own, has so far. Unlocks. */
int lane_fence(struct pinned_pool *pool, struct lane *lane, const struct stream *stream);

/* Does so if memory is waiting for one. This is the only time that the handle is at hand. */
void lane_tend(struct pinned_pool *pool, struct lane *lane, const struct stream *stream);

enum fence_effort {
	FENCE_HARMLESS, /* legacy streams, whose handle never dies */
	FENCE_CONTEXT, /* and whole contexts, for the other streams */
	FENCE_BLOCKING, /* even if an old driver makes us wait for that */
};

/* Whether the lane has been used since its last fence. */
bool lane_needs_fence(const struct lane *lane);

/* Fences a held lane without its handle. -EALREADY if needless, -EBUSY if not now. Unlocks. */
int lane_fence_blind(struct pinned_pool *pool, struct lane *lane, enum fence_effort effort);

/* The same for lanes that withhold memory from @keep, or for all. True if any was. Unlocks. */
bool lanes_fence(struct pinned_pool *pool, enum fence_effort effort, const struct heap_bins *keep);

/* Polls until lanes with memory withheld from @keep have no fence left, or for @ns. Unlocks. */
void lanes_linger(struct pinned_pool *pool, const struct heap_bins *keep, uint64_t ns);

/* Whether polling may yet advance the lane. */
bool lane_has_fence(const struct lane *lane);

/* Waits for the fences of a held lane, in a pool that no other thread uses. Unlocks. */
void lane_finish(struct pinned_pool *pool, struct lane *lane);

/* Advances lane->done. */
void fences_poll(struct pinned_pool *pool, struct lane *lane);

void fences_forget(struct pinned_pool *pool, struct lane *lane);
void fences_destroy(struct pinned_pool *pool);

#endif
