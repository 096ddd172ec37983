/* SPDX-License-Identifier: MIT */
/*
 * A pool holds one struct from each layer below it, and adds the policy that ties them together.
 * Documentation/architecture.md explains the terms and the lock order.
 *
 * A function here expects the pool's lock to be held unless it says otherwise. "Unlocks" means that
 * it drops the lock for a while.
 */
#ifndef PINNED_POOL_POOL_H
#define PINNED_POOL_POOL_H

#include "base/error.h"
#include "base/trace.h"
#include "pool/policy/held.h"
#include "pool/policy/slack.h"

#define BLOCK_SIZE_MAX ((size_t)1 << 46)
#define RESERVE_THREADS_MAX 4
/*
 * Freeing a large device block records an event, so that other streams can reuse the memory soon.
 * That costs ten times as much as the fast path, so only a pool's first few large frees do it. The
 * count is topped up whenever streams seem to compete for memory.
 */
#define FENCES_OWED_AT_FIRST 16
#define FENCES_OWED_WHEN_SHARED 256
/* Idle memory may stay in core dumps up to this much, plus half of the memory in use. */
#define DUMP_SPARE GIB

/* Time enough for the waiter to find that the GPU is idle. */
#define WAITER_LINGER_NS (20 * NS_PER_MS)

/* The state of pinned_reserve(), which grows the pool ahead of need. */
struct reserve {
	size_t target;
	atomic_bool cancel;
	unsigned int running; /* threads at work, callers included */
	/* Threads blocked in pinned_reserve(), whose work a trim must not cancel. */
	unsigned int callers;
	unsigned int started;
	pthread_t threads[RESERVE_THREADS_MAX];
	bool background;
	int err;
	char message[ERROR_MAX];
};

/* The thread that waits for the whole GPU on behalf of calls that have a time limit. */
struct waiter {
	pthread_t thread;
	bool started; /* @thread has yet to be joined */
	bool running, asked, failed;
};

struct pinned_pool {
	/* These may be read without the lock, and seldom change. */
	struct source *source;
	bool on_device, is_default;
	atomic_bool has_peers;
	size_t alignment, page; /* blocks of a page or more are whole pages */
	atomic_uint fences_owed; /* how many more large frees will record an event */

	struct caches caches;
	struct blocks blocks;
	struct held held;
	struct monitor monitor;
	struct views views;
	struct arenas arenas;
	struct supply supply;
	struct timelines timelines;
	struct waiter waiter;

	size_t peak_pending;
	size_t high_water; /* the peak of pool_in_use() since the last trim */
	size_t dumped; /* about how many bytes a core dump would include */
	bool dump_was_cut; /* idle memory has been hidden from it at least once */
	struct slack slack;
	uint64_t last_miss; /* the id of the stream that last found no idle memory, or 0 */
	size_t streams_kept; /* how many timelines the latest streams_collect() left */
	bool was_short; /* a request has run out of memory since the last trim */
	bool configuring, releasing;
	struct reserve reserve;
	pinned_oom_fn oom_fn;
	void *oom_arg;
	struct list clients;
	size_t users; /* open shared regions and transfers */
	_Atomic uint64_t failures;
	struct trace trace;
};

/* Returns an error for NULL, or for a pool inherited through fork(). Needs no lock. */
static inline int pool_check(const struct pinned_pool *pool)
{
	if (!pool)
		return error_null("the pool");
	if (pool->caches.inherited)
		return error_set(
			EPERM, "the pool was inherited through fork(); create one in this process");
	return 0;
}

/* Rounds a request up to a block size. Returns 0 if @size is 0 or the rounding overflows. */
static inline size_t pool_round(const struct pinned_pool *pool, size_t size)
{
	return round_up(size, size > pool->page ? pool->page : pool->alignment);
}

/* Bytes in freed blocks that a stream, a graph or a child may still use. */
static inline size_t pool_pending(const struct pinned_pool *pool)
{
	return pool->blocks.pending + held_bytes(&pool->held);
}

static inline void pool_note_pending(struct pinned_pool *pool)
{
	pool->peak_pending = MAX(pool->peak_pending, pool_pending(pool));
}

/* Bytes in live and in pending blocks. */
static inline size_t pool_in_use(const struct pinned_pool *pool)
{
	return caches_live(&pool->caches) + pool_pending(pool);
}

/* Turns the fast path off while there is a route or a trace, and otherwise on. */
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

/* The three calls that free. They differ in who may still be using the block. */
enum free_kind {
	FREE_PLAIN, /* children, and the named streams or, if there are none, any */
	FREE_ASYNC, /* children, the named streams and the one that is passed */
	FREE_IDLE, /* the named streams */
};

struct freed {
	size_t requested;
	bool completes_batch; /* the caller is to wait for it */
};

/* alloc.c, free.c, record.c: the slow paths of the calls in pinned.h. All unlock. */

/* If @arena is NULL, the stream's route picks one. @cache is this thread's, or NULL. */
int pool_alloc(struct pinned_pool *pool, struct cache *cache, struct arena *arena, size_t size,
	       const struct stream *stream, void **ptr);
int pool_free(struct pinned_pool *pool, uintptr_t addr, const struct stream *stream,
	      enum free_kind kind, struct freed *freed);
/*
 * Finishes a fast-path free whose block could not go straight into the thread's cache. @handle is
 * the stream that it was freed on, or NULL.
 */
void pool_free_cached(struct pinned_pool *pool, struct cache *cache, struct block *block,
		      CUstream handle);
int pool_record(struct pinned_pool *pool, uintptr_t addr, const struct stream *stream,
		enum use_kind kind);
int pool_wait(struct pinned_pool *pool, uintptr_t addr, int timeout_ms);

/* Whether a plain free would hold the block back for work on any stream. */
bool pool_would_hold(struct pinned_pool *pool, uintptr_t addr);

/* Takes the slack back from live blocks. True if there was any. */
bool pool_cut_slack(struct pinned_pool *pool);

/* waiter.c: all unlock */

/* Has the waiter call pool_wait_for_gpu(), once more if it is at it already. */
void waiter_ask(struct pinned_pool *pool);
/* Asks likewise, and gives it WAITER_LINGER_NS to finish. */
void waiter_linger(struct pinned_pool *pool);
void waiter_join(struct pinned_pool *pool);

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

/* trim.c, mappings.c: all unlock */

int pool_trim(struct pinned_pool *pool, size_t keep);
int pool_grant(struct pinned_pool *pool, int peer);
/* Registers the pool's memory again if the context has been reset. */
int pool_revive(struct pinned_pool *pool);

/* client.c: has each client free its idle blocks. False if there are no clients. Unlocks. */
bool clients_trim(struct pinned_pool *pool);

/* stats.c: fills in @stats, except for the fields that the source's describe() sets. */
void pool_stats(struct pinned_pool *pool, struct pinned_stats *stats);

#endif
