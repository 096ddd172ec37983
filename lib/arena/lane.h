/* SPDX-License-Identifier: MIT */
/*
 * A lane is an arena's free list for one stream: device memory that was freed on
 * that stream. The stream may have it again at once. Each range is stamped with a
 * point of the stream's timeline, and becomes clean when that point has passed.
 */
#ifndef PINNED_ARENA_LANE_H
#define PINNED_ARENA_LANE_H

#include "arena/arena.h"

/* Idle memory that a lane may hold with no fence behind it. */
#define LANE_UNFENCED_MAX (32 * MIB)

struct lane {
	struct tree_node by_key;
	struct arena *arena;
	struct timeline *timeline;
	size_t refs;

	struct heap_bin idle;
	struct heap_bin frozen; /* kept even from its own stream, as another is waiting for it */
	size_t recent_bytes; /* freed since the fence before @recent_point */
	uint64_t recent_point;
};

#define lanes_for_each(lane, set, timeline) \
	tree_for_each_with(lane, &(set)->lanes, by_key, (uintptr_t)(timeline))

static inline struct lane *lane_hold(struct lane *lane)
{
	if (lane)
		lane->refs++;
	return lane;
}

/* A lane that nothing needs goes at the next lanes_collect(). */
static inline void lane_put(struct lane *lane)
{
	if (lane)
		lane->refs--;
}

static inline size_t lane_unfenced(const struct lane *lane)
{
	return timeline_lacks_fence(lane->timeline, lane->recent_point) ? lane->recent_bytes : 0;
}

/* Whether a fence on the lane's stream would free enough for other streams to be worth it. */
static inline bool lane_hoards(const struct lane *lane)
{
	return !lane->timeline->set->strict && lane_unfenced(lane) > LANE_UNFENCED_MAX;
}

/* Its bytes that a request which draws on @own (or NULL) cannot have yet. */
static inline size_t lane_withheld(const struct lane *lane, const struct heap_bins *own)
{
	return lane->frozen.bytes +
	       (own && heap_bins_have(own, &lane->idle) ? 0 : lane->idle.bytes);
}

static inline struct lane *lane_find(const struct arena *arena, const struct timeline *timeline)
{
	return tree_item(tree_find(&arena->set->lanes, (uintptr_t)timeline, arena->id), struct lane,
			 by_key);
}

/* Finds or makes the lane, and holds it. */
int lane_get(struct arena *arena, const struct stream *stream, struct lane **lane);

/* Frees a taken range for the lane's stream now, and for others once @point has passed. */
void lane_keep(struct lane *lane, struct heap_range *range, uint64_t point);

/* Moves all of @bin, which the lane's stream may use already, into the lane. */
void lane_take_over(struct lane *lane, struct heap_bin *bin);

/* Makes clean what has passed on @timeline, except in the bins @own (or NULL). */
void lanes_collect(struct arenas *set, struct timeline *timeline, const struct heap_bins *own);

size_t lanes_withheld(struct arenas *set, struct timeline *timeline, const struct heap_bins *own);

/* What the lanes of one arena hold. */
size_t lanes_bytes(struct arena *arena);

void lanes_destroy(struct arenas *set);

#endif
