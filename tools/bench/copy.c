// SPDX-License-Identifier: MIT
/* Copy bandwidth between a pinned block and the GPU. */
#include "base/size.h"
#include "base/util.h"
#include "bench.h"
#include "cli/cli.h"

enum direction {
	TO_DEVICE,
	TO_HOST,
	DIRECTIONS
};

struct copy {
	struct bench *bench;
	struct row *rows[DIRECTIONS];
	size_t size;
	void *host;
	CUdeviceptr device;
};

static int copy_time(const struct copy *copy, enum direction direction, double *seconds)
{
	uint64_t start = clock_ns();
	CUresult result = direction == TO_DEVICE ?
				  cuda.copy_to_device(copy->device, copy->host, copy->size, NULL) :
				  cuda.copy_to_host(copy->host, copy->device, copy->size, NULL);

	if (!result)
		result = cuda.stream_sync(NULL);
	*seconds = seconds_of(clock_ns() - start);
	return cuda_check(result, "copying");
}

/* The first round only warms up. */
static int copies_run(struct copy *copy)
{
	int err = cuda_check(cuda.mem_alloc(&copy->device, copy->size), "cuMemAlloc");
	double seconds;

	if (err)
		return err;
	for (int round = 0; round <= bench_quick_samples(copy->bench); round++) {
		for (int direction = 0; !err && direction < DIRECTIONS; direction++) {
			err = copy_time(copy, direction, &seconds);
			if (!err && round)
				row_add(copy->rows[direction], (double)copy->size / seconds);
		}
	}
	cuda.mem_free(copy->device);
	return err;
}

static int peer_measure(struct copy *copy, const struct peer *peer)
{
	void *state;
	int err = peer_open(peer, &copy->bench->gpu, &state);

	if (err)
		return err;
	if (peer->allocator->alloc(state, copy->size, NULL, &copy->host)) {
		err = peer_error(peer);
	} else {
		err = copies_run(copy);
		peer->allocator->free(state, copy->host, NULL);
	}
	peer->allocator->close(state);
	return err;
}

void bench_copy(struct bench *bench)
{
	static const enum peer_id ids[] = { OURS_HOST, DRIVER_HOST };
	struct copy copy = { .bench = bench, .size = MIN(bench->size, GIB) };
	struct metric *metrics[DIRECTIONS];

	metrics[TO_DEVICE] = bench_metric(bench, "copy.to_device", UNIT_BYTES_PER_SECOND,
					  "Copying %s to the GPU", SIZE_TEXT(copy.size));
	metrics[TO_HOST] = bench_metric(bench, "copy.to_host", UNIT_BYTES_PER_SECOND,
					"Copying %s from the GPU", SIZE_TEXT(copy.size));
	for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
		const struct peer *peer = &bench->peers.list[ids[i]];
		const char *missing = bench->gpu.ctx ? peer->missing : "no GPU";

		cli_progress("copy", i, ARRAY_SIZE(ids));
		for (int direction = 0; direction < DIRECTIONS; direction++)
			copy.rows[direction] = metric_row(metrics[direction], peer->name, missing);
		if (!missing && peer_measure(&copy, peer)) {
			bench_fail(bench, copy.rows[TO_DEVICE]);
			bench_fail(bench, copy.rows[TO_HOST]);
		}
	}
	for (int direction = 0; direction < DIRECTIONS; direction++)
		metric_target(metrics[direction], "the speed relative to cudaHostAlloc memory",
			      metric_lead(metrics[direction], 1), AT_LEAST, BENCH_EQUAL);
}
