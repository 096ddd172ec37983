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
#define PATIENCE_SECONDS 2

struct churn {
	const struct peer *peer;
	void *state;
	CUstream stream;
	void **blocks;
	size_t count;
	uint64_t random;
	bool is_rival;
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

static int block_replace(struct churn *churn, size_t index)
{
	const struct allocator *allocator = churn->peer->allocator;
	void **block = &churn->blocks[index];

	if ((*block && allocator->free(churn->state, *block, churn->stream)) ||
	    allocator->alloc(churn->state, 1 + random_below(&churn->random, CHURN_MAX_SIZE),
			     churn->stream, block)) {
		*block = NULL;
		return peer_error(churn->peer);
	}
	return 0;
}

/* A rival that is very slow among so many blocks is given up on, and its row says so. */
static bool patience_ends(const struct churn *churn, uint64_t start, size_t done, struct row *row)
{
	if (done % 1024 || !churn->is_rival ||
	    clock_ns() - start < NS_PER_MS * 1000 * PATIENCE_SECONDS)
		return false;
	snprintf(row->missing, sizeof(row->missing), "%zu calls took more than %d seconds", done,
		 PATIENCE_SECONDS);
	return true;
}

/* The first round only warms up. */
static int churn_run(struct churn *churn, struct row *row, int samples)
{
	uint64_t start = clock_ns();
	int err = 0;

	for (size_t i = 0; !err && i < churn->count && !patience_ends(churn, start, i, row); i++)
		err = block_replace(churn, i);
	for (int round = 0; !err && !row->missing[0] && round <= samples; round++) {
		start = clock_ns();
		for (size_t i = 0; !err && i < CHURN_PAIRS && !patience_ends(churn, start, i, row);
		     i++)
			err = block_replace(churn, random_below(&churn->random, churn->count));
		if (round)
			row_add(row, seconds_of(clock_ns() - start) / CHURN_PAIRS);
	}
	for (size_t i = 0; i < churn->count; i++) {
		if (churn->blocks[i])
			churn->peer->allocator->free(churn->state, churn->blocks[i], churn->stream);
	}
	return err;
}

static int churn_measure(struct bench *bench, enum peer_id id, size_t count, struct row *row)
{
	struct churn churn = { .peer = &bench->peers.list[id], .count = count };
	int err;

	churn.is_rival = id != OURS_HOST && id != OURS_DEVICE;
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

static void flatness_measure(struct bench *bench, enum peer_id id, const char *name,
			     const char *kind)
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
	flatness_measure(bench, OURS_HOST, "scale.host", "pinned");
	cli_progress("scale", 2, 3);
	flatness_measure(bench, OURS_DEVICE, "scale.device", "device");
}

/* With this many blocks, their descriptors no longer fit in a core's own caches. */
static void live_compare(struct bench *bench, const char *side, const char *kind,
			 const enum peer_id *peers)
{
	static const size_t counts[] = { 20000, 200000 };
	struct metric *metrics[ARRAY_SIZE(counts)];

	for (size_t i = 0; i < ARRAY_SIZE(counts); i++) {
		char id[48];

		snprintf(id, sizeof(id), "live.%s.%zu", side, counts[i]);
		metrics[i] = bench_metric(bench, id, UNIT_SECONDS,
					  "Replacing a random %s block among %zu live ones", kind,
					  counts[i]);
		for (const enum peer_id *peer = peers; *peer != PEER_COUNT; peer++) {
			struct row *row = bench_row(bench, metrics[i], *peer);

			if (!row->missing[0] && churn_measure(bench, *peer, counts[i], row))
				bench_fail(bench, row);
		}
	}
	metric_target(metrics[1], "the time relative to a tenth as many blocks",
		      row_summary(&metrics[1]->rows[0]).median /
			      row_summary(&metrics[0]->rows[0]).median,
		      AT_MOST, 3);
}

void bench_live(struct bench *bench)
{
	cli_progress("live", 0, 2);
	live_compare(bench, "host", "pinned", host_peers);
	cli_progress("live", 1, 2);
	live_compare(bench, "device", "device", device_peers);
}
