/* SPDX-License-Identifier: MIT */
/*
 * A pool is the sum of the layers below it, and the policy that ties them
 * together. Documentation/architecture.md explains the terms and the lock order.
 */
#ifndef PINNED_POOL_POOL_H
#define PINNED_POOL_POOL_H

#include "base/error.h"
#include "base/trace.h"
#include "cache/cache.h"
#include "pool/slack.h"

#define BLOCK_SIZE_MAX ((size_t)1 << 46)
#define RESERVE_THREADS_MAX 4
/*
 * Freeing a large device block records an event, so that other streams can have it soon.
 * That costs ten times the fast path, so it stops unless streams compete for memory.
 */
#define FENCES_OWED_AT_FIRST 16
#define FENCES_OWED_WHEN_SHARED 256
/* A core dump may have this much idle memory, and half as much as is in use besides. */
#define DUMP_SPARE GIB

struct reserve {
	size_t target;
	atomic_bool cancel;
	unsigned int running; /* threads at work, callers included */
	unsigned int callers; /* that are blocked in it, so that a trim must not stop it */
	unsigned int started;
	pthread_t threads[RESERVE_THREADS_MAX];
	bool background;
	int err;
	char message[ERROR_MAX];
};

struct pinned_pool {
	/* These may be read without the lock, and seldom change. */
	struct source *source;
	bool on_device;
	atomic_bool has_peers;
	size_t alignment, page; /* blocks of a page or more are whole pages */
	atomic_uint fences_owed; /* how many more large frees will record an event */

	struct caches caches;
	struct blocks blocks;
	struct monitor monitor;
	struct views views;
	struct arenas arenas;
	struct supply supply;
	struct timelines timelines;

	size_t high_water; /* the most that was needed at once since the last trim */
	size_t dumped; /* about how many bytes a core dump would include */
	struct slack slack;
	uint64_t last_miss; /* names the stream that last found no idle memory, or is 0 */
	size_t streams_kept; /* by the latest streams_collect() */
	bool was_short; /* a growth has failed since the last trim */
	bool configuring, releasing;
	struct reserve reserve;
	pinned_oom_fn oom_fn;
	void *oom_arg;
	struct list clients;
	size_t users; /* open shared regions and transfers */
	bool is_default;
	_Atomic uint64_t failures;
	struct trace trace;
};

/* Needs no lock. Refuses NULL and inherited pools. */
static inline int pool_check(const struct pinned_pool *pool)
{
	if (!pool)
		return error_null("the pool");
	if (pool->caches.inherited)
		return error_set(
			EPERM, "the pool was inherited through fork(); create one in this process");
	return 0;
}

/* A size of 0, or one that overflows, gives 0. */
static inline size_t pool_round(const struct pinned_pool *pool, size_t size)
{
	return round_up(size, size > pool->page ? pool->page : pool->alignment);
}

/* Bytes in blocks that are live, or freed but still waited for. */
static inline size_t pool_in_use(const struct pinned_pool *pool)
{
	return caches_live(&pool->caches) + pool->blocks.pending;
}

/* Decides anew whether calls may take the fast path. */
static inline void pool_update_bypass(struct pinned_pool *pool)
{
	pool->caches.bypassed = !list_empty(&pool->arenas.routes) || pool->trace.on;
}

/* Adds memory to the general arena. Unlocks. */
static inline int pool_grow(struct pinned_pool *pool, struct demand demand)
{
	struct heap_range *range;
	int err = supply_grow(&pool->supply, demand, &range);

	if (!err)
		arena_keep(&pool->arenas.general, range);
	return err;
}

/* pool.c: these take the lock themselves */

/* The pool owns @source from here on, also on failure. */
int pool_create(struct source *source, const struct settings *settings, struct pinned_pool **pool);
int pool_destroy(struct pinned_pool *pool);
int pool_configure(struct pinned_pool *pool, const char *text);

/* alloc.c, free.c, record.c: as in pinned.h. All unlock. */

/* With no @arena, the stream's route decides. @cache is the thread's, or NULL. */
int pool_alloc(struct pinned_pool *pool, struct cache *cache, struct arena *arena, size_t size,
	       const struct stream *stream, void **ptr);
/* *@requested is the size that the block had. */
int pool_free(struct pinned_pool *pool, uintptr_t addr, const struct stream *stream,
	      size_t *requested);
/* Ends a free on the fast path that found no room. @handle is the freeing stream's, or NULL. */
void pool_free_cached(struct pinned_pool *pool, struct cache *cache, struct block *block,
		      CUstream handle);
int pool_record(struct pinned_pool *pool, uintptr_t addr, const struct stream *stream,
		bool until_free);
int pool_wait(struct pinned_pool *pool, uintptr_t addr, int timeout_ms);

/* Takes the slack back from live blocks. True if there was any. */
bool pool_cut_slack(struct pinned_pool *pool);

/* dump.c */

/* Makes core dumps include a block that has just got its memory. */
void dump_show(struct pinned_pool *pool, const struct block *block);
/* Leaves idle memory out of them, if they would have much of it. */
void dump_hide_idle(struct pinned_pool *pool);

/* release.c: gives clean memory back to the source until at most @keep bytes are held. Unlocks. */
int pool_release(struct pinned_pool *pool, size_t keep);

/* reserve.c; the first two unlock */

int pool_reserve(struct pinned_pool *pool, size_t size, bool background);
void reserve_stop(struct pinned_pool *pool);
size_t reserve_remaining(const struct pinned_pool *pool);

/* trim.c, grant.c: both unlock */

int pool_trim(struct pinned_pool *pool, size_t keep);
int pool_grant(struct pinned_pool *pool, int peer);

/* client.c: asks the clients for their idle blocks. False if there are none to ask. Unlocks. */
bool clients_trim(struct pinned_pool *pool);

/* stats.c: all but what the source's describe() adds */
void pool_stats(struct pinned_pool *pool, struct pinned_stats *stats);

#endif
