/* SPDX-License-Identifier: MIT */
/*
 * The inside of a pool. Documentation/architecture.md explains the terms and
 * gives the lock order.
 *
 * Every function declared in the pool's internal headers expects the pool's lock
 * to be held, unless it says otherwise. "Unlocks" means that it drops the lock
 * for a while, so anything read before may be stale afterwards.
 */
#ifndef PINNED_POOL_POOL_H
#define PINNED_POOL_POOL_H

#include "base/error.h"
#include "base/heap.h"
#include "pool/extension.h"
#include "pool/source.h"

#define POOLS_MAX 256
#define BLOCK_SIZE_MAX ((size_t)1 << 46)
#define FALLBACKS 9
#define RESERVE_THREADS_MAX 4
#define CACHE_LINE 64

/* An arena: who owns idle memory. The general one is the pool's; the rest are private pools. */
struct pinned_private {
	struct pinned_pool *pool;
	struct list link;
	uint64_t id;
	unsigned int
		refs; /* the user's; at 0 it is dead and passes all it gets to the general one */
	size_t users; /* blocks, lanes and requests */
	unsigned int flags;
	bool captured;
	struct heap_bin clean; /* idle, with no work outstanding */
	size_t allocated;
};

struct usage {
	int64_t requested, allocated;
};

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

struct trace {
	pthread_mutex_t lock;
	int fd;
	int err;
	atomic_bool on;
};

struct pinned_pool {
	/* The fast path reads these, and they seldom change. */
	unsigned int slot;
	bool on_device;
	bool inherited;
	atomic_bool diverted; /* routes or a trace need every call to take the slow path */
	atomic_bool has_peers;
	atomic_uint generation;
	size_t alignment;
	_Atomic(struct block_table *) table;
	struct source *source;

	_Alignas(CACHE_LINE) pthread_mutex_t lock;
	pthread_cond_t changed; /* a source operation or a reserve has ended */
	struct settings settings;
	struct appetite appetite;
	bool configuring;

	struct heap heap;
	struct pinned_private general;
	struct heap_bin retired; /* idle, but of an earlier generation */
	struct list privates, routes;
	uint64_t last_private_id;

	struct block_slab *block_slabs;
	struct block *spare_blocks;
	size_t block_count;
	struct list caches;

	struct tree lanes_by_key;
	struct list lanes, spare_fences;
	size_t lane_count, lane_sweep_at;

	struct tree views; /* by address */
	struct list idle_views; /* least recently used first */
	size_t idle_view_count, idle_view_bytes;
	unsigned int unmapping; /* views on their way out */

	size_t reserved;
	size_t growing; /* counts against the cap already */
	unsigned int operations; /* of the source, in flight */
	bool exclusive; /* no further operation may begin */
	bool releasing;
	size_t high_water; /* the most that was needed at once since the last trim */
	struct reserve reserve;

	struct usage live, peak;
	size_t pending, peak_pending, peak_reserved;
	uint64_t allocs, frees, remaps;
	_Atomic uint64_t failures;
	struct obtained obtained;
	char *fallbacks[FALLBACKS];
	unsigned int fallback_mask;

	pinned_oom_fn oom_fn;
	void *oom_arg;
	const struct pool_extension_ops *extension_ops;
	void *extension;
	size_t users;
	bool is_default;
	struct trace trace;
};

static inline void pool_lock(struct pinned_pool *pool)
{
	pthread_mutex_lock(&pool->lock);
}

static inline void pool_unlock(struct pinned_pool *pool)
{
	pthread_mutex_unlock(&pool->lock);
}

/* Unlocks. */
static inline void pool_sleep(struct pinned_pool *pool, uint64_t ns)
{
	pool_unlock(pool);
	if (ns)
		sleep_ns(ns);
	pool_lock(pool);
}

/* Unlocks, until something signals pool->changed. */
static inline void pool_await(struct pinned_pool *pool)
{
	pthread_cond_wait(&pool->changed, &pool->lock);
}

/* Until every cache is folded in, a block freed through the lock can make the sum negative. */
static inline size_t pool_live(const struct pinned_pool *pool)
{
	return (size_t)MAX(pool->live.allocated, 0);
}

static inline size_t pool_cap(const struct pinned_pool *pool)
{
	return pool->on_device ? pool->settings.device_max : pool->settings.host_max;
}

static inline const char *pool_cap_name(const struct pinned_pool *pool)
{
	return pool->on_device ? "device_max" : "host_max";
}

static inline struct config pool_snapshot(struct pinned_pool *pool)
{
	return (struct config){ pool->settings, atomic_load(&pool->generation) };
}

/* pool.c */

/* Needs no lock. Refuses NULL and inherited pools. */
int pool_check(const struct pinned_pool *pool);

/* Unlocks. Returns whether there was an extension to ask. */
bool pool_extension_trim(struct pinned_pool *pool);

/* grow.c */

/* Bracket a call of the source, which runs without the lock. */
void operation_begin(struct pinned_pool *pool);
void operation_end(struct pinned_pool *pool);

/* What the cap still allows, and the error for a request beyond it. */
size_t cap_room(const struct pinned_pool *pool);
int cap_error(const struct pinned_pool *pool, size_t need);

/* @obtained may be NULL. */
void reserved_add(struct pinned_pool *pool, size_t size, const struct obtained *obtained);

/* Adds at least @need bytes to the general arena, or @want if allowed. Unlocks. */
int pool_grow(struct pinned_pool *pool, size_t need, size_t want, const atomic_bool *cancel);

/* What the source could give within the cap. Unlocks. */
int pool_supply(struct pinned_pool *pool, struct supply *supply);

/* trim.c */

/* Gives clean memory back to the source until at most @keep bytes are held. Unlocks. */
int pool_release(struct pinned_pool *pool, size_t keep);

/* Waits for all work that uses the pool's memory, live or not. Unlocks. */
int pool_finish(struct pinned_pool *pool);

/* Gives everything back, which leaves the pool fit only to be freed. Unlocks. */
int pool_release_all(struct pinned_pool *pool);

/* reserve.c */

/* Ends a background reserve. Unlocks. */
void reserve_stop(struct pinned_pool *pool);
size_t reserve_remaining(const struct pinned_pool *pool);

/* trace.c: needs no lock */

void trace_init(struct trace *trace);
void trace_destroy(struct trace *trace);
void trace_write(struct trace *trace, const char *action, const void *ptr, size_t size,
		 CUstream stream);

#endif
