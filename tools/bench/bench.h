/* SPDX-License-Identifier: MIT */
/* One run of `pinned bench`, as its sections see it. */
#ifndef PINNED_BENCH_H
#define PINNED_BENCH_H

#include <sys/types.h>

#include "cli/trace_parse.h"
#include "metric.h"
#include "peers.h"
#include "pinned.h"

#define BENCH_MAX_TRACES 16
#define BENCH_RANKS 8

/* Measurements of a few milliseconds take this many samples for each --repeat. */
#define BENCH_QUICK_SAMPLES 3

/* The least ratio of two rates that counts as equal. */
#define BENCH_EQUAL 0.97

/* The processes of the section "ranks". */
struct ranks {
	int count;
	int sockets[BENCH_RANKS];
	pid_t pids[BENCH_RANKS];
};

struct bench {
	size_t size; /* of the big block */
	size_t available; /* host memory, at the start */
	int repeat;
	const char *folder; /* for the file of the section "load", or NULL */
	struct gpu gpu;
	struct peers peers;
	struct ranks ranks;

	size_t trace_count;
	const char *trace_paths[BENCH_MAX_TRACES];
	struct trace traces[BENCH_MAX_TRACES];

	struct metric *metrics, **tail;
	bool failed;
};

void bench_cold(struct bench *bench);
void bench_host(struct bench *bench);
void bench_device(struct bench *bench);
void bench_scale(struct bench *bench);
void bench_copy(struct bench *bench);
void bench_trace(struct bench *bench);
void bench_grow(struct bench *bench);
void bench_live(struct bench *bench);
void bench_ranks(struct bench *bench);
void bench_load(struct bench *bench);

/* Must come before CUDA starts, since a child that is forked later cannot use it. */
int ranks_fork(struct ranks *ranks);
void ranks_end(struct ranks *ranks);

/* Adds a metric that compares rivals. Exits if there is no memory for it. */
struct metric *bench_metric(struct bench *bench, const char *id, enum unit unit, const char *title,
			    ...) __attribute__((format(printf, 4, 5)));

/* Adds a peer's row, marked as missing if the peer is. */
struct row *bench_row(struct bench *bench, struct metric *metric, enum peer_id id);

/* Marks the row with pinned_last_error(), and the run as failed. The run goes on. */
void bench_fail(struct bench *bench, struct row *row);

/* Seconds from nothing to one block of @size. */
int cold_block_time(const struct bench *bench, enum peer_id id, size_t size, double *seconds);

static inline int bench_quick_samples(const struct bench *bench)
{
	return BENCH_QUICK_SAMPLES * bench->repeat;
}

/* From 0 to @limit - 1, where @limit is at most 2^32, and the same on every run. */
static inline size_t random_below(uint64_t *state, size_t limit)
{
	*state = *state * 6364136223846793005ULL + 1442695040888963407ULL;
	return (*state >> 32) * limit >> 32;
}

static inline double seconds_of(uint64_t ns)
{
	return (double)ns / 1e9;
}

#endif
