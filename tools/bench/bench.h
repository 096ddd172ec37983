/* SPDX-License-Identifier: MIT */
/* One run of `pinned bench`, as its sections see it. */
#ifndef PINNED_BENCH_H
#define PINNED_BENCH_H

#include "cli/trace_parse.h"
#include "metric.h"
#include "peers.h"
#include "pinned.h"

#define BENCH_MAX_TRACES 16

/* Measurements of a few milliseconds take this many samples for each --repeat. */
#define BENCH_QUICK_SAMPLES 3

struct bench {
	size_t size; /* of the big block */
	int repeat;
	struct gpu gpu;
	struct peers peers;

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

static inline double seconds_of(uint64_t ns)
{
	return (double)ns / 1e9;
}

#endif
