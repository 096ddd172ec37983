// SPDX-License-Identifier: MIT
#include "pool/arena.h"

#include <stdlib.h>

#include "pool/lane.h"
#include "pool/request.h"

struct route {
	struct list link;
	struct pinned_private *arena;
	uintptr_t name;
	uint64_t stream_id; /* 0 until the stream has been seen outside a capture */
	uint64_t capture_id;
	bool has_capture;
};

void arena_init(struct pinned_pool *pool, struct pinned_private *arena)
{
	arena->pool = pool;
	arena->refs = 1;
	list_init(&arena->link);
	heap_bin_init(&arena->clean);
}

void arenas_destroy(struct pinned_pool *pool)
{
	struct pinned_private *arena, *next_arena;
	struct route *route, *next_route;

	list_for_each_safe(route, next_route, &pool->routes, link)
		free(route);
	list_for_each_safe(arena, next_arena, &pool->privates, link)
		free(arena);
}

void arena_put(struct pinned_private *arena)
{
	if (--arena->users || arena->refs)
		return;
	list_del(&arena->link);
	free(arena);
}

void arena_keep(struct pinned_private *arena, struct heap_range *range)
{
	struct pinned_pool *pool = arena->pool;
	const struct span *span = range->span;
	bool current = span->generation == atomic_load(&pool->generation);

	heap_put(&pool->heap, range, current ? &arena_heir(arena)->clean : &pool->retired, 0);
}

static void arena_empty(struct pinned_private *arena, struct heap_bin *to)
{
	heap_move(&arena->pool->heap, &arena->clean, UINT64_MAX, to, 0);
}

bool arenas_surrender(struct pinned_pool *pool)
{
	size_t before = pool->general.clean.bytes;
	struct pinned_private *arena;

	list_for_each(arena, &pool->privates, link) {
		if (!arena->captured)
			arena_empty(arena, &pool->general.clean);
	}
	return pool->general.clean.bytes > before;
}

void arenas_retire(struct pinned_pool *pool)
{
	struct pinned_private *arena;

	arena_empty(&pool->general, &pool->retired);
	list_for_each(arena, &pool->privates, link)
		arena_empty(arena, &pool->retired);
}

void pool_divert(struct pinned_pool *pool)
{
	atomic_store(&pool->diverted, !list_empty(&pool->routes) || atomic_load(&pool->trace.on));
}

/* The id tells a routed stream from a later one that got the same handle. */
static struct route *route_find(struct pinned_pool *pool, const struct stream *stream)
{
	struct route *route;

	list_for_each(route, &pool->routes, link) {
		if (route->name == stream_name(stream) &&
		    (!route->stream_id || !stream->id || route->stream_id == stream->id))
			return route;
	}
	return NULL;
}

static void route_learn(struct route *route, const struct stream *stream)
{
	route->has_capture = stream->capture;
	if (stream->capture)
		route->capture_id = stream->capture->id;
	else
		route->stream_id = stream->id;
}

static void route_destroy(struct pinned_pool *pool, struct route *route)
{
	list_del(&route->link);
	free(route);
	pool_divert(pool);
}

struct pinned_private *arena_for(struct pinned_pool *pool, const struct stream *stream)
{
	struct route *route = route_find(pool, stream);

	if (route) {
		route_learn(route, stream);
		return route->arena;
	}
	list_for_each(route, &pool->routes, link) {
		if (stream->capture && route->has_capture &&
		    route->capture_id == stream->capture->id)
			return route->arena;
	}
	return &pool->general;
}

static int flags_check(unsigned int flags)
{
	if (flags & ~PINNED_LEND)
		return error_set(EINVAL, "unknown private pool flags %#x", flags & ~PINNED_LEND);
	return 0;
}

static int private_check(const struct pinned_private *priv)
{
	return priv ? pool_check(priv->pool) : error_null("the private pool");
}

int pinned_private_create(struct pinned_pool *pool, unsigned int flags,
			  struct pinned_private **priv)
{
	int err = pool_check(pool) ?: flags_check(flags);
	struct pinned_private *arena;

	if (err)
		return err;
	if (!priv)
		return error_null("the result pointer");
	arena = calloc(1, sizeof(*arena));
	if (!arena)
		return error_no_memory();
	arena_init(pool, arena);
	arena->flags = flags;

	pool_lock(pool);
	arena->id = ++pool->last_private_id;
	list_add_tail(&pool->privates, &arena->link);
	pool_unlock(pool);
	*priv = arena;
	return 0;
}

int pinned_private_retain(struct pinned_private *priv)
{
	int err = private_check(priv);

	if (err)
		return err;
	pool_lock(priv->pool);
	priv->refs++;
	pool_unlock(priv->pool);
	return 0;
}

int pinned_private_release(struct pinned_private *priv)
{
	struct route *route, *next;
	struct pinned_pool *pool;

	if (!priv || priv->pool->inherited)
		return 0;
	pool = priv->pool;
	pool_lock(pool);
	arena_hold(priv);
	if (priv->refs && !--priv->refs) {
		arena_empty(priv, &pool->general.clean);
		list_for_each_safe(route, next, &pool->routes, link) {
			if (route->arena == priv)
				route_destroy(pool, route);
		}
	}
	arena_put(priv);
	pool_unlock(pool);
	return 0;
}

int pinned_private_set_flags(struct pinned_private *priv, unsigned int flags)
{
	int err = private_check(priv) ?: flags_check(flags);

	if (err)
		return err;
	pool_lock(priv->pool);
	priv->flags = flags;
	pool_unlock(priv->pool);
	return 0;
}

static int route_add(struct pinned_private *priv, const struct stream *stream)
{
	struct route *route = route_find(priv->pool, stream);

	if (route && route->arena != priv)
		return error_set(EBUSY, "the stream is routed to another private pool");
	if (!route) {
		route = calloc(1, sizeof(*route));
		if (!route)
			return error_no_memory();
		route->arena = priv;
		route->name = stream_name(stream);
		list_add_tail(&priv->pool->routes, &route->link);
		pool_divert(priv->pool);
	}
	route_learn(route, stream);
	return 0;
}

static int route_remove(struct pinned_private *priv, const struct stream *stream)
{
	struct route *route = route_find(priv->pool, stream);

	if (!route || route->arena != priv)
		return error_set(EINVAL, "the stream is not routed to this private pool");
	route_destroy(priv->pool, route);
	return 0;
}

static int route_change(struct pinned_private *priv, CUstream handle,
			int (*change)(struct pinned_private *, const struct stream *))
{
	struct stream stream;
	int err = private_check(priv) ?: pool_stream_open(priv->pool, handle, 0, &stream);

	if (err)
		return err;
	pool_lock(priv->pool);
	err = change(priv, &stream);
	pool_unlock(priv->pool);
	stream_close(&stream);
	return err;
}

int pinned_private_route(struct pinned_private *priv, struct CUstream_st *stream)
{
	return route_change(priv, stream, route_add);
}

int pinned_private_unroute(struct pinned_private *priv, struct CUstream_st *stream)
{
	return route_change(priv, stream, route_remove);
}

int pinned_private_usage(struct pinned_private *priv, size_t *allocated, size_t *reserved)
{
	int err = private_check(priv);
	struct lane *lane;

	if (err)
		return err;
	pool_lock(priv->pool);
	if (allocated)
		*allocated = priv->allocated;
	if (reserved) {
		*reserved = priv->allocated + priv->clean.bytes;
		list_for_each(lane, &priv->pool->lanes, link)
			*reserved +=
				lane->arena == priv ? lane->idle.bytes + lane->frozen.bytes : 0;
	}
	pool_unlock(priv->pool);
	return 0;
}
