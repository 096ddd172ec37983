// SPDX-License-Identifier: MIT
/* Getting pinned memory from nothing, while another thread launches kernels. */
#include "base/size.h"
#include "base/util.h"
#include "bench.h"
#include "cli/cli.h"
#include "driver_peer.h"

/* The rows of the stall metric. The block metric has all but the first. */
enum way {
	RESERVE,
	BLOCK,
	HOST_ALLOC,
	TORCH,
	TORCH_WITH_REGISTER,
	WAYS
};

static const enum peer_id way_peers[WAYS] = {
	OURS_HOST, OURS_HOST, DRIVER_HOST, TORCH_HOST, TORCH_REGISTER,
};

struct attempt {
	const struct peer *peer;
	const struct gpu *gpu;
	size_t size;
	bool reserve;
	struct launcher *launcher; /* or NULL */

	bool opened;
	void *state, *block;
	uint64_t elapsed_ns;
	struct pinned_stats stats; /* for libpinned */
};

struct cold {
	struct metric *block, *reserve, *stall, *registering, *faulting;
	struct launcher *launcher; /* or NULL */
};

static int memory_get(struct attempt *attempt)
{
	uint64_t start = clock_ns();
	int err = peer_open(attempt->peer, attempt->gpu, &attempt->state);

	attempt->opened = !err;
	if (!err && attempt->reserve)
		err = pinned_reserve(attempt->state, attempt->size, 0);
	else if (!err && attempt->peer->allocator->alloc(attempt->state, attempt->size, NULL,
							 &attempt->block))
		err = peer_error(attempt->peer);
	attempt->elapsed_ns = clock_ns() - start;
	return err;
}

static int attempt_run(struct attempt *attempt)
{
	const struct allocator *allocator = attempt->peer->allocator;
	int err = attempt->launcher ? launcher_start(attempt->launcher) : 0;

	if (err)
		return err;
	err = memory_get(attempt);
	if (attempt->launcher) {
		int launch_err = launcher_stop(attempt->launcher);

		err = err ? err : launch_err;
	}
	attempt->stats.size = sizeof(attempt->stats);
	if (!err && allocator == &allocator_host)
		err = pinned_pool_stats(attempt->state, &attempt->stats);
	if (attempt->block)
		allocator->free(attempt->state, attempt->block, NULL);
	if (attempt->opened)
		allocator->close(attempt->state);
	return err;
}

int cold_block_time(const struct bench *bench, enum peer_id id, size_t size, double *seconds)
{
	struct attempt attempt = { .peer = &bench->peers.list[id],
				   .gpu = &bench->gpu,
				   .size = size };
	int err = attempt_run(&attempt);

	*seconds = seconds_of(attempt.elapsed_ns);
	return err;
}

static void metrics_add(struct bench *bench, struct cold *cold, const char *no_launcher)
{
	struct size_text size = size_format(bench->size);

	cold->block = bench_metric(bench, "cold.block", UNIT_SECONDS,
				   "One pinned block of %s, from nothing", size.text);
	cold->stall = bench_metric(bench, "cold.stall", UNIT_SECONDS,
				   "Longest wait of another thread's launches meanwhile");
	cold->reserve =
		bench_metric(bench, "cold.reserve", UNIT_SECONDS, "Reserving %s", size.text);
	cold->faulting =
		bench_metric(bench, "cold.fault", UNIT_SECONDS,
			     "Faulting the block's pages, which the module does beforehand");
	cold->registering = bench_metric(bench, "cold.register", UNIT_SECONDS,
					 "Registering the block's pages once they are resident");
	cold->block->charted = cold->stall->charted = true;

	metric_row(cold->stall, "libpinned, reserve", no_launcher);
	metric_row(cold->stall, "libpinned, one block", no_launcher);
	for (int way = BLOCK; way < WAYS; way++) {
		const struct peer *peer = &bench->peers.list[way_peers[way]];

		bench_row(bench, cold->block, way_peers[way]);
		if (way != BLOCK)
			metric_row(cold->stall, peer->name,
				   peer->missing ? peer->missing : no_launcher);
	}
	bench_row(bench, cold->reserve, OURS_HOST);
	bench_row(bench, cold->reserve, DRIVER_HOST);
	bench_row(bench, cold->faulting, OURS_HOST);
	metric_row(cold->registering, "libpinned", bench->gpu.ctx ? NULL : "no GPU");
	bench_row(bench, cold->registering, DRIVER_HOST);
}

static void row_record(struct bench *bench, struct row *row, int err, uint64_t ns)
{
	if (row->missing[0])
		return;
	if (err)
		bench_fail(bench, row);
	else
		row_add(row, seconds_of(ns));
}

static void way_sample(struct bench *bench, struct cold *cold, enum way way)
{
	struct row *row =
		way == RESERVE ? &cold->reserve->rows[0] : &cold->block->rows[way - BLOCK];
	struct attempt attempt = {
		.peer = &bench->peers.list[way_peers[way]],
		.gpu = &bench->gpu,
		.size = bench->size,
		.reserve = way == RESERVE,
		.launcher = cold->launcher,
	};
	int err;

	if (row->missing[0])
		return;
	err = attempt_run(&attempt);
	row_record(bench, row, err, attempt.elapsed_ns);
	if (cold->launcher)
		row_record(bench, &cold->stall->rows[way], err, cold->launcher->longest_ns);
	if (way == BLOCK) {
		row_record(bench, &cold->faulting->rows[0], err, attempt.stats.fault_ns);
		row_record(bench, &cold->registering->rows[0], err, attempt.stats.register_ns);
	} else if (way == HOST_ALLOC) {
		row_record(bench, &cold->reserve->rows[1], err, attempt.elapsed_ns);
		row_record(bench, &cold->registering->rows[1], err, attempt.elapsed_ns);
	}
}

void bench_cold(struct bench *bench)
{
	const char *no_launcher = bench->peers.list[DRIVER_HOST].missing;
	struct launcher launcher;
	struct cold cold = { 0 };

	if (!no_launcher && launcher_open(&launcher, &bench->gpu))
		no_launcher = pinned_last_error();
	cold.launcher = no_launcher ? NULL : &launcher;
	metrics_add(bench, &cold, no_launcher);

	/* The contenders take turns, so that a drift in the machine's speed hits them all. */
	for (int round = 0; round < bench->repeat; round++) {
		for (int way = 0; way < WAYS; way++) {
			cli_progress("cold", round * WAYS + way, (uint64_t)bench->repeat * WAYS);
			/* Plain PyTorch takes seconds, and is cudaHostAlloc underneath. */
			if (way != TORCH || round % 3 == 0)
				way_sample(bench, &cold, way);
		}
	}
	if (cold.launcher)
		launcher_close(cold.launcher);

	metric_target(cold.block, "the lead over cudaHostAlloc",
		      metric_lead(cold.block, HOST_ALLOC - BLOCK), AT_LEAST, 8);
	metric_target(cold.block, "the lead over PyTorch with register",
		      metric_lead(cold.block, TORCH_WITH_REGISTER - BLOCK), AT_LEAST, 2);
	metric_target(cold.reserve, "the lead over cudaHostAlloc", metric_lead(cold.reserve, 1),
		      AT_LEAST, 12);
	metric_target(cold.stall, "the longest wait in any reserve, in ms",
		      row_summary(&cold.stall->rows[RESERVE]).max * 1e3, AT_MOST, 20);
}
