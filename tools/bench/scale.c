// SPDX-License-Identifier: MIT
/* Whether the cost per GiB and per call stays flat when the job is ten times as large. */
#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/size.h"
#include "base/util.h"
#include "bench.h"
#include "cli/cli.h"

/* The most that counts as flat; a cost that grew with the job would show as 10. */
#define FLAT 1.5
#define CHURN_PAIRS 100000
#define CHURN_MAX_SIZE (4 * KIB)

struct churn {
	const struct peer *peer;
	void *state;
	CUstream stream;
	void **blocks;
	size_t count;
	uint64_t random;
};

static void flat_target(struct metric *metric)
{
	double worst = 0;

	metric->compared = false;
	for (size_t i = 1; i < metric->row_count; i++) {
		double step = row_summary(&metric->rows[i]).median /
			      row_summary(&metric->rows[i - 1]).median;

		/* Written so that NAN wins. */
		worst = step <= worst ? worst : step;
	}
	metric_target(metric, "the growth over a tenfold step", worst, AT_MOST, FLAT);
}

static void size_measure(struct bench *bench)
{
	const size_t sizes[] = { round_up(bench->size / 10, 2 * MIB), bench->size };
	struct metric *metric = bench_metric(bench, "scale.size", UNIT_SECONDS,
					     "One pinned block from nothing, per GiB");

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		struct row *row = metric_row(metric, SIZE_TEXT(sizes[i]), NULL);
		double seconds;

		for (int round = 0; round < bench->repeat && !row->missing[0]; round++) {
			if (cold_block_time(bench, OURS_HOST, sizes[i], &seconds))
				bench_fail(bench, row);
			else
				row_add(row, seconds * GIB / (double)sizes[i]);
		}
	}
	flat_target(metric);
}

/* From 0 to @limit - 1, and the same on every run. */
static size_t random_below(struct churn *churn, size_t limit)
{
	churn->random = churn->random * 6364136223846793005ULL + 1442695040888963407ULL;
	return (churn->random >> 32) * limit >> 32;
}

static int block_replace(struct churn *churn, size_t index)
{
	const struct allocator *allocator = churn->peer->allocator;
	void **block = &churn->blocks[index];

	return allocator->free(churn->state, *block, churn->stream) ||
	       allocator->alloc(churn->state, 1 + random_below(churn, CHURN_MAX_SIZE),
				churn->stream, block);
}

/* The first round only warms up. Closing the pool frees the blocks. */
static int churn_run(struct churn *churn, struct row *row, int samples)
{
	for (size_t i = 0; i < churn->count; i++) {
		if (block_replace(churn, i))
			return peer_error(churn->peer);
	}
	for (int round = 0; round <= samples; round++) {
		uint64_t start = clock_ns();

		for (int i = 0; i < CHURN_PAIRS; i++) {
			if (block_replace(churn, random_below(churn, churn->count)))
				return peer_error(churn->peer);
		}
		if (round)
			row_add(row, seconds_of(clock_ns() - start) / CHURN_PAIRS);
	}
	return 0;
}

static int churn_measure(struct bench *bench, enum peer_id id, size_t count, struct row *row)
{
	struct churn churn = { .peer = &bench->peers.list[id], .count = count };
	int err;

	churn.blocks = calloc(count, sizeof(*churn.blocks));
	if (!churn.blocks)
		return error_set(ENOMEM, "out of memory");
	err = gpu_streams_create(&bench->gpu, &churn.stream, 1);
	if (!err)
		err = peer_open(churn.peer, &bench->gpu, &churn.state);
	if (!err) {
		err = churn_run(&churn, row, bench_quick_samples(bench));
		churn.peer->allocator->close(churn.state);
	}
	gpu_streams_destroy(&churn.stream, 1);
	free(churn.blocks);
	return err;
}

static void live_measure(struct bench *bench, enum peer_id id, const char *name, const char *kind)
{
	struct metric *metric =
		bench_metric(bench, name, UNIT_SECONDS, "Replacing a random %s block of up to %s",
			     kind, SIZE_TEXT(CHURN_MAX_SIZE));

	for (size_t count = 1000; count <= 100000; count *= 10) {
		char label[32];
		struct row *row;

		snprintf(label, sizeof(label), "%zu live blocks", count);
		row = metric_row(metric, label, bench->peers.list[id].missing);
		if (!row->missing[0] && churn_measure(bench, id, count, row))
			bench_fail(bench, row);
	}
	flat_target(metric);
}

void bench_scale(struct bench *bench)
{
	cli_progress("scale", 0, 3);
	size_measure(bench);
	cli_progress("scale", 1, 3);
	live_measure(bench, OURS_HOST, "scale.host", "pinned");
	cli_progress("scale", 2, 3);
	live_measure(bench, OURS_DEVICE, "scale.device", "device");
}
