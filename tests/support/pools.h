/* SPDX-License-Identifier: MIT */
/* Library calls that a test expects to succeed, and a log that it can read. */
#ifndef SUPPORT_POOLS_H
#define SUPPORT_POOLS_H

#include "harness.h"

int host_pool_try(const char *settings, struct pinned_pool **pool);
struct pinned_pool *host_pool(const char *settings);
struct pinned_pool *device_pool(int device, const char *settings);

struct pinned_stats stats_of(struct pinned_pool *pool);

/* Checks the pool's invariants if the library is a debug build. @alone: no other thread uses it. */
void assert_invariants(struct pinned_pool *pool, bool alone);

/* Valid until this thread's next call. */
const char *setting_of(struct pinned_pool *pool, const char *key);

/* Sets host_max or device_max, whichever applies. */
void pool_cap(struct pinned_pool *pool, size_t bytes);

void *block_new(struct pinned_pool *pool, size_t size);
void *block_new_on(struct pinned_pool *pool, size_t size, struct CUstream_st *stream);

static inline bool blocks_overlap(const void *a, size_t a_size, const void *b, size_t b_size)
{
	return (uintptr_t)a < (uintptr_t)b + b_size && (uintptr_t)b < (uintptr_t)a + a_size;
}

/* Starts collecting the library's messages afresh. */
void log_collect(void);

/* How many of those at @level contain @text, in any letter case. */
unsigned int log_count(enum pinned_log_level level, const char *text);

#endif
