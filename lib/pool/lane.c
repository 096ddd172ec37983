// SPDX-License-Identifier: MIT
#include "pool/lane.h"

#include <stdlib.h>

#include "pool/arena.h"
#include "pool/block.h"

#define SWEEP_SLACK 16

enum key_kind {
	KEY_STREAM,
	KEY_LEGACY,
	KEY_GRAPH,
	KEY_PRIVATE_GRAPHS,
	KEY_KINDS,
};

struct key {
	uint64_t major, minor;
};

/*
 * Captures into one private pool share a lane per stream, and so their memory.
 * Otherwise each capture has its own.
 */
static struct key lane_key(const struct stream *stream, const struct pinned_private *arena)
{
	if (stream->capture && arena->id)
		return (struct key){ stream_name(stream),
				     arena->id * KEY_KINDS + KEY_PRIVATE_GRAPHS };
	if (stream->capture)
		return (struct key){ stream_name(stream),
				     stream->capture->id * KEY_KINDS + KEY_GRAPH };
	if (stream->id == STREAM_ID_LEGACY)
		return (struct key){ (uintptr_t)stream->ctx, arena->id * KEY_KINDS + KEY_LEGACY };
	return (struct key){ stream->id, arena->id * KEY_KINDS + KEY_STREAM };
}

static int lane_create(struct pinned_pool *pool, const struct stream *stream,
		       struct pinned_private *arena, struct key key, struct lane **created)
{
	CUcontext ctx = NULL;
	struct lane *lane;
	int err;

	err = stream_context(stream, &ctx);
	if (err)
		return err;

	/* A program that keeps making streams must not pile up their lanes. */
	if (pool->lane_count >= pool->lane_sweep_at)
		lanes_poll(pool, NULL);

	lane = calloc(1, sizeof(*lane));
	if (!lane)
		return error_no_memory();
	lane->arena = arena_hold(arena);
	lane->ctx = ctx;
	lane->stream_id = stream->id;
	lane->next = 1;
	list_init(&lane->fences);
	heap_bin_init(&lane->idle);
	heap_bin_init(&lane->frozen);
	tree_insert(&pool->lanes_by_key, &lane->by_key, key.major, key.minor);
	list_add_tail(&pool->lanes, &lane->link);
	pool->lane_count++;
	*created = lane;
	return 0;
}

static void lane_destroy(struct pinned_pool *pool, struct lane *lane)
{
	fences_forget(pool, lane);
	while (lane->graph_count)
		capture_put(lane->graphs[--lane->graph_count]);
	tree_remove(&pool->lanes_by_key, &lane->by_key);
	list_del(&lane->link);
	pool->lane_count--;
	arena_put(lane->arena);
	free(lane->graphs);
	free(lane);
}

static int lane_add_graph(struct lane *lane, struct capture *capture)
{
	struct capture **graphs;

	if (lane_holds_graph(lane, capture))
		return 0;
	graphs = reallocarray(lane->graphs, lane->graph_count + 1, sizeof(struct capture *));
	if (!graphs)
		return error_no_memory();
	capture_get(capture);
	graphs[lane->graph_count++] = capture;
	lane->graphs = graphs;
	return 0;
}

int lane_get(struct pinned_pool *pool, const struct stream *stream, struct pinned_private *arena,
	     struct lane **held)
{
	struct key key = lane_key(stream, arena);
	struct lane *lane;
	int err = 0;

	lane = tree_item(tree_floor(&pool->lanes_by_key, key.major, key.minor), struct lane,
			 by_key);
	if (!lane || lane->by_key.major != key.major || lane->by_key.minor != key.minor)
		err = lane_create(pool, stream, arena, key, &lane);
	if (!err && stream->capture)
		err = lane_add_graph(lane, stream->capture);
	if (err)
		return err;
	if (stream->capture && arena->id)
		arena->captured = true;
	*held = lane_hold(lane);
	return 0;
}

/* A clean sliver would keep the grain that it shares with the lane from ever being remapped. */
static void lane_absorb(struct pinned_pool *pool, struct lane *lane, struct heap_range *range,
			uint64_t stamp)
{
	if (range && range->size < SOURCE_GRAIN &&
	    (range->bin == &pool->general.clean || range->bin == &lane->arena->clean))
		heap_put(&pool->heap, range, &lane->idle, stamp);
}

void lane_keep(struct pinned_pool *pool, struct lane *lane, struct heap_range *range,
	       uint64_t stamp)
{
	size_t size = range->size;

	lane_absorb(pool, lane, heap_below(&pool->heap, range), stamp);
	lane_absorb(pool, lane, heap_above(&pool->heap, range), stamp);
	heap_put(&pool->heap, range, &lane->idle, stamp);
	if (stamp > lane->fenced) {
		/* Its neighbours, however long idle, now wait for the same fence. */
		range = container_of(lane->idle.by_stamp.prev, struct heap_range, by_stamp);
		lane->unfenced_bytes = MAX(lane->unfenced_bytes + size, range->size);
	}
}

/* A live private pool may yet be captured into again, so it keeps its graphs' memory. */
static void graphs_poll(struct lane *lane)
{
	size_t alive = 0;

	for (size_t i = 0; i < lane->graph_count; i++) {
		if (atomic_load(&lane->graphs[i]->alive))
			lane->graphs[alive++] = lane->graphs[i];
		else
			capture_put(lane->graphs[i]);
	}
	lane->graph_count = alive;
	if (!alive && (!lane->arena->id || !lane->arena->refs))
		lane->done = lane->next++;
}

void lane_poll(struct pinned_pool *pool, struct lane *lane)
{
	struct tree_node *first;

	if (lane_is_captured(lane))
		graphs_poll(lane);
	else
		fences_poll(pool, lane);

	while ((first = tree_ceiling(&lane->waiters, 0, 0)) && first->major <= lane->done)
		block_resume(pool, container_of(first, struct block, waiting), lane);
}

static bool lane_is_kept(const struct lane *lane, const struct heap_bins *keep)
{
	return keep && heap_bins_have(keep, &lane->idle);
}

size_t lane_withheld(const struct lane *lane, const struct heap_bins *keep)
{
	return lane->waiting_bytes + lane->frozen.bytes +
	       (lane_is_kept(lane, keep) ? 0 : lane->idle.bytes);
}

void lanes_poll(struct pinned_pool *pool, const struct heap_bins *keep)
{
	struct lane *lane, *next;

	list_for_each(lane, &pool->lanes, link)
		lane_poll(pool, lane);

	list_for_each_safe(lane, next, &pool->lanes, link) {
		struct heap_bin *clean = &arena_heir(lane->arena)->clean;

		heap_move(&pool->heap, &lane->frozen, lane->done, clean, 0);
		if (!lane_is_kept(lane, keep))
			heap_move(&pool->heap, &lane->idle, lane->done, clean, 0);
		if (!lane->refs && !lane_withheld(lane, NULL))
			lane_destroy(pool, lane);
	}
	pool->lane_sweep_at = 2 * pool->lane_count + SWEEP_SLACK;
}

void lanes_destroy(struct pinned_pool *pool)
{
	struct lane *lane, *next;

	list_for_each_safe(lane, next, &pool->lanes, link)
		lane_destroy(pool, lane);
	fences_destroy(pool);
}
