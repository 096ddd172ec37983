// SPDX-License-Identifier: MIT
/* Models' allocation traces on each device allocator: memory held, and time cold and warm. */
#include <string.h>

#include "base/size.h"
#include "base/util.h"
#include "bench.h"
#include "cli/cli.h"
#include "cli/player.h"
#include "cli/trace_file.h"

enum {
	PEAK,
	FIRST,
	WARM,
	METRICS
};

static int passes_run(struct bench *bench, const struct trace *trace, const struct peer *peer,
		      int warm_passes, struct row **rows)
{
	struct player player;
	int err = player_open(&player, trace, &bench->gpu, peer->allocator);

	if (err)
		return err;
	for (int pass = 0; !err && pass <= warm_passes; pass++) {
		err = player_run(&player, trace->count);
		if (!err) {
			row_add(rows[pass ? WARM : FIRST], seconds_of(player.elapsed_ns));
			err = player_rewind(&player);
		}
	}
	/* Over all passes, so that creeping growth shows. */
	if (warm_passes)
		row_add(rows[PEAK], (double)peer->allocator->peak_reserved(player.state) /
					    (double)trace->peak_bytes);
	player_close(&player);
	return err;
}

/* Every round gives a first pass, and the last one goes on to the warm passes. */
static int rounds_run(struct bench *bench, const struct trace *trace, const struct peer *peer,
		      struct row **rows)
{
	int err = 0;

	for (int round = 1; !err && round < bench->repeat; round++)
		err = passes_run(bench, trace, peer, 0, rows);
	return err ? err : passes_run(bench, trace, peer, bench_quick_samples(bench), rows);
}

static void metrics_add(struct bench *bench, size_t index, struct metric **metrics)
{
	const char *name = basename(trace_name(bench->trace_paths[index]));
	const char *extension = strcasestr(name, ".csv");
	int length = (int)MIN(extension ? (size_t)(extension - name) : strlen(name), 64);
	char id[48];

	snprintf(id, sizeof(id), "trace.%zu.peak", index + 1);
	metrics[PEAK] = bench_metric(bench, id, UNIT_RATIO, "%.*s: peak reserved over %s live",
				     length, name, SIZE_TEXT(bench->traces[index].peak_bytes));
	snprintf(id, sizeof(id), "trace.%zu.first", index + 1);
	metrics[FIRST] = bench_metric(bench, id, UNIT_SECONDS, "%.*s: first replay", length, name);
	snprintf(id, sizeof(id), "trace.%zu.warm", index + 1);
	metrics[WARM] = bench_metric(bench, id, UNIT_SECONDS, "%.*s: second and later replays",
				     length, name);
	metrics[PEAK]->charted = index == 0;
}

void bench_trace(struct bench *bench)
{
	static const enum peer_id ids[] = { OURS_DEVICE, DRIVER_DEVICE, TORCH_DEVICE,
					    TORCH_EXPANDABLE };

	if (!bench->trace_count)
		cli_note("no trace is replayed: name one with --trace");
	for (size_t index = 0; index < bench->trace_count; index++) {
		struct metric *metrics[METRICS];

		metrics_add(bench, index, metrics);
		for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
			const struct peer *peer = &bench->peers.list[ids[i]];
			struct row *rows[METRICS];

			cli_progress("trace", index * ARRAY_SIZE(ids) + i,
				     bench->trace_count * ARRAY_SIZE(ids));
			for (int m = 0; m < METRICS; m++)
				rows[m] = bench_row(bench, metrics[m], ids[i]);
			if (peer->missing || !rounds_run(bench, &bench->traces[index], peer, rows))
				continue;
			for (int m = 0; m < METRICS; m++)
				bench_fail(bench, rows[m]);
		}
		metric_target(metrics[PEAK], "reserved over live",
			      row_summary(&metrics[PEAK]->rows[0]).median, AT_MOST, 1.05);
		metric_target(metrics[FIRST], "the time relative to cudaMallocAsync",
			      1 / metric_lead(metrics[FIRST], 1), AT_MOST, 1.5);
		metric_target(metrics[WARM], "the lead over cudaMallocAsync",
			      metric_lead(metrics[WARM], 1), AT_LEAST, 1);
	}
}
