// SPDX-License-Identifier: MIT
/* pinned replay: runs an allocation log on a fresh pool. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "base/size.h"
#include "base/util.h"
#include "cli.h"
#include "json.h"
#include "pinned.h"
#include "player.h"
#include "replay_chart.h"
#include "svg.h"
#include "trace_file.h"

#define MAX_PASSES 1000

static const char help[] =
	"Usage: pinned replay [OPTION]... FILE\n"
	"Run an allocation log on a fresh pool; report time, driver calls and peaks.\n\n"
	"FILE is in RMM's CSV format (Thread,Time,Action,Pointer,Size,Stream), plain or\n"
	"packed by xz, gzip or zstd. - is standard input.\n\n"
	"  --device N   use this GPU (default 0)\n"
	"  --host       use a host pool, which needs no GPU\n"
	"  --repeat N   run the log N times; all but the first find the pool warm\n"
	"  --svg FILE   draw reserved against live memory, for the first pass\n"
	"  --json       print the result as one JSON object\n";

struct pass {
	uint64_t elapsed_ns;
	uint64_t driver_calls;
	uint64_t remaps;
	uint64_t peak_reserved_bytes; /* so far */
};

struct replay {
	const char *path, *svg_path;
	bool host;
	int device; /* -1: not given */
	int repeat;

	struct gpu gpu;
	struct trace trace;
	struct pinned_stats stats; /* after the latest pass */
	struct pass passes[MAX_PASSES];
	uint64_t reserved[REPLAY_STEPS];
};

static int arguments_read(struct replay *replay, int argc, char **argv)
{
	static const struct option options[] = {
		{ "device", required_argument, NULL, 'd' },
		{ "host", no_argument, NULL, 'H' },
		{ "repeat", required_argument, NULL, 'r' },
		{ "svg", required_argument, NULL, 's' },
		CLI_OPTIONS_END,
	};
	int option;

	while ((option = cli_option(argc, argv, options, help)) != -1) {
		if (option == 'd')
			replay->device =
				(int)cli_integer("--device", optarg, 0, CUDA_MAX_DEVICES - 1);
		else if (option == 'H')
			replay->host = true;
		else if (option == 'r')
			replay->repeat = (int)cli_integer("--repeat", optarg, 1, MAX_PASSES);
		else
			replay->svg_path = optarg;
	}
	if (argc - optind != 1)
		return cli_usage("replay takes one trace: a file, or - for standard input");
	replay->path = argv[optind];
	if (replay->svg_path && trace_is_file(replay->path, replay->svg_path))
		return cli_usage("--svg would overwrite the trace");
	return replay->svg_path && svg_check(replay->svg_path) ? cli_fail_library() : CLI_OK;
}

static int pass_run(struct replay *replay, struct player *player, int index)
{
	const struct pinned_stats before = replay->stats;
	size_t steps = replay_steps(&replay->trace);
	int err = player_rewind(player);

	for (size_t step = 0; !err && step < steps; step++) {
		cli_progress("replaying", index * steps + step, replay->repeat * steps);
		err = player_run(player, replay_step_end(&replay->trace, step));
		if (!err && replay->svg_path && index == 0) {
			err = pinned_pool_stats(player->state, &replay->stats);
			replay->reserved[step] = replay->stats.reserved_bytes;
		}
	}
	if (!err)
		err = pinned_pool_stats(player->state, &replay->stats);
	replay->passes[index] = (struct pass){
		.elapsed_ns = player->elapsed_ns,
		.driver_calls = replay->stats.driver_calls - before.driver_calls,
		.remaps = replay->stats.remaps - before.remaps,
		.peak_reserved_bytes = replay->stats.peak_reserved_bytes,
	};
	return err;
}

static int passes_run(struct replay *replay)
{
	struct player player;
	int status = CLI_OK;

	if (player_open(&player, &replay->trace, &replay->gpu,
			replay->host ? &allocator_host_async : &allocator_device))
		return cli_fail_library();
	for (int i = 0; !status && i < replay->repeat; i++) {
		if (pass_run(replay, &player, i))
			status = cli_fail("%s: %s", trace_name(replay->path), pinned_last_error());
	}
	player_close(&player);
	cli_progress_end();
	return status;
}

static void pass_json(struct json *json, const struct pass *pass)
{
	json_uint(json, "peak_reserved_bytes", pass->peak_reserved_bytes);
	json_double(json, "seconds", (double)pass->elapsed_ns / 1e9);
	json_uint(json, "driver_calls", pass->driver_calls);
	json_uint(json, "remaps", pass->remaps);
}

static void result_json(const struct replay *replay)
{
	const struct trace *trace = &replay->trace;
	struct pass total = {
		.driver_calls = replay->stats.driver_calls,
		.remaps = replay->stats.remaps,
		.peak_reserved_bytes = replay->stats.peak_reserved_bytes,
	};
	struct json json;

	for (int i = 0; i < replay->repeat; i++)
		total.elapsed_ns += replay->passes[i].elapsed_ns;
	json_begin(&json, stdout);
	json_string(&json, "file", replay->path);
	json_string(&json, "pool", replay->host ? "host" : "device");
	json_string(&json, "gpu", replay->gpu.ctx ? replay->gpu.name : NULL);
	json_uint(&json, "allocs", trace->allocs);
	json_uint(&json, "frees", trace->frees);
	json_uint(&json, "created_streams", trace->streams);
	json_uint(&json, "skipped_allocs", trace->failed_allocs);
	json_uint(&json, "skipped_frees", trace->unknown_frees);
	json_uint(&json, "peak_requested_bytes", trace->peak_bytes);
	json_uint(&json, "peak_allocated_bytes", replay->stats.peak_allocated_bytes);
	pass_json(&json, &total);
	json_array(&json, "passes");
	for (int i = 0; i < replay->repeat; i++) {
		json_object(&json, NULL);
		pass_json(&json, &replay->passes[i]);
		json_close(&json);
	}
	json_end(&json);
}

static void result_print(const struct replay *replay)
{
	const struct pinned_stats *stats = &replay->stats;
	const struct trace *trace = &replay->trace;

	printf("Pool            %s, %s\n", replay->host ? "host" : "device",
	       replay->gpu.ctx ? replay->gpu.name : "no GPU");
	printf("Allocations     %" PRIu64 "\n", trace->allocs);
	printf("Frees           %" PRIu64 "\n", trace->frees);
	if (trace->streams)
		printf("Streams made    %u\n", trace->streams);
	printf("Peak requested  %s\n", SIZE_TEXT(trace->peak_bytes));
	printf("Peak allocated  %s\n", SIZE_TEXT(stats->peak_allocated_bytes));
	printf("Peak reserved   %s", SIZE_TEXT(stats->peak_reserved_bytes));
	if (trace->peak_bytes)
		printf(", %.3f times the requested",
		       (double)stats->peak_reserved_bytes / (double)trace->peak_bytes);
	printf("\n\nPass        Time  Driver calls  Remaps  Peak reserved\n");
	for (int i = 0; i < replay->repeat; i++) {
		const struct pass *pass = &replay->passes[i];

		printf("%4d %8.2f ms  %12" PRIu64 "  %6" PRIu64 "  %13s\n", i + 1,
		       (double)pass->elapsed_ns / 1e6, pass->driver_calls, pass->remaps,
		       SIZE_TEXT(pass->peak_reserved_bytes));
	}
}

static void caveats_print(const struct replay *replay)
{
	if (replay->trace.failed_allocs)
		cli_note("allocations skipped because they failed in the log: %" PRIu64,
			 replay->trace.failed_allocs);
	if (replay->trace.unknown_frees)
		cli_note("frees skipped because the log never allocated their blocks: %" PRIu64,
			 replay->trace.unknown_frees);
	if (replay->trace.cut_line)
		cli_note("line %" PRIu32 " is skipped because the log ends in the middle of it",
			 replay->trace.cut_line);
	if (gpu_is_fake())
		cli_note("this is the tests' fake CUDA driver: times say nothing about a GPU");
}

static int trace_replay(struct replay *replay)
{
	int status, err = 0;

	/* CUDA starts here, outside the timed part. A host pool can do without it. */
	if (!replay->host || replay->device >= 0 || !cuda_load())
		err = gpu_open(&replay->gpu, MAX(replay->device, 0));
	if (err) {
		cli_fail_library();
		if (err == -ENODEV && !replay->host)
			cli_note("with --host the trace runs on a host pool, which needs no GPU");
		return CLI_FAILED;
	}
	status = passes_run(replay);
	if (!status) {
		caveats_print(replay);
		if (cli_json)
			result_json(replay);
		else
			result_print(replay);
	}
	gpu_close(&replay->gpu);
	if (!status && replay->svg_path &&
	    replay_chart_write(replay->svg_path, basename(trace_name(replay->path)), &replay->trace,
			       replay->reserved))
		return cli_fail_library();
	return status;
}

int cmd_replay(int argc, char **argv)
{
	struct replay replay = {
		.device = -1,
		.repeat = 1,
		.gpu.device = -1,
		.stats.size = sizeof(replay.stats),
	};
	int status = arguments_read(&replay, argc, argv);

	if (status)
		return status;
	if (trace_load(replay.path, &replay.trace))
		return cli_fail("%s: %s", trace_name(replay.path), pinned_last_error());
	status = trace_replay(&replay);
	trace_free(&replay.trace);
	return status;
}
