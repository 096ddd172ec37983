/* SPDX-License-Identifier: MIT */
/* Arenas, which users know as private pools, and the routes from streams to them. */
#ifndef PINNED_POOL_ARENA_H
#define PINNED_POOL_ARENA_H

#include "pool/pool.h"
#include "sys/stream.h"

void arena_init(struct pinned_pool *pool, struct pinned_private *arena);
void arenas_destroy(struct pinned_pool *pool);

static inline struct pinned_private *arena_hold(struct pinned_private *arena)
{
	arena->users++;
	return arena;
}

void arena_put(struct pinned_private *arena);

/* Who gets what is freed in @arena. */
static inline struct pinned_private *arena_heir(struct pinned_private *arena)
{
	return arena->refs ? arena : &arena->pool->general;
}

/* Frees a taken range that has no work outstanding. */
void arena_keep(struct pinned_private *arena, struct heap_range *range);

/* Hands the clean memory of users' private pools, but not captures', to the general arena. */
bool arenas_surrender(struct pinned_pool *pool);

/* Sets all clean memory aside, as the settings that it was obtained under have changed. */
void arenas_retire(struct pinned_pool *pool);

/* The arena that allocations on @stream go to. */
struct pinned_private *arena_for(struct pinned_pool *pool, const struct stream *stream);

/* Decides anew whether calls may take the fast path. */
void pool_divert(struct pinned_pool *pool);

#endif
