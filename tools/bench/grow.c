// SPDX-License-Identifier: MIT
/* Pinned buffers whose sizes keep changing: the time they take, and the memory held for them. */
#include "base/size.h"
#include "base/util.h"
#include "bench.h"
#include "cli/cli.h"
#include "sys/sysfile.h"

#define MAX_BUFFERS 5

/* Each step replaces one buffer. */
static const struct job {
	const char *id, *title;
	size_t buffers, steps;
	size_t largest;
	bool wanders; /* a random buffer gets a random size; otherwise they grow in turn */
	bool overlaps; /* the new buffer is made before the old one is freed, as in Python */
} jobs[] = {
	{ "one", "One pinned buffer that grows", 1, 180, 360 * MIB, false, false },
	{ "several", "Four pinned buffers that grow", 4, 512, 128 * MIB, false, true },
	{ "wander", "Five pinned buffers of random sizes", 5, 300, 256 * MIB, true, false },
};

enum {
	TIME,
	HELD,
	RESIDENT,
	METRICS
};

struct round {
	const struct job *job;
	const struct peer *peer;
	size_t largest;
	void *state;
	uint64_t random;
	struct buffer {
		void *block;
		size_t size;
	} buffers[MAX_BUFFERS];

	uint64_t elapsed_ns, live, peak_live, peak_resident;
};

static uint64_t resident_bytes(void)
{
	char text[4096] = "";

	sysfile_read(text, sizeof(text), "/proc/self/status");
	return sysfile_field(text, "VmRSS");
}

static int buffer_free(struct round *round, struct buffer *buffer)
{
	struct buffer old = *buffer;

	*buffer = (struct buffer){ 0 };
	round->live -= old.size;
	return old.block ? round->peer->allocator->free(round->state, old.block, NULL) : 0;
}

/* Every page is written to, so that work which an allocator puts off until then is counted. */
static int buffer_replace(struct round *round, struct buffer *buffer, size_t size)
{
	const struct allocator *allocator = round->peer->allocator;
	volatile char *bytes;
	void *block;
	int err;

	if (!round->job->overlaps && buffer_free(round, buffer))
		return -1;
	if (allocator->alloc(round->state, size, NULL, &block))
		return -1;
	round->live += size;
	round->peak_live = MAX(round->peak_live, round->live);
	bytes = allocator->address ? allocator->address(block) : block;
	for (size_t offset = 0; offset < size; offset += SMALL_PAGE)
		bytes[offset] = 1;
	err = buffer_free(round, buffer);
	*buffer = (struct buffer){ block, size };
	return err;
}

static int step_run(struct round *round, size_t step)
{
	const struct job *job = round->job;
	size_t index = step % job->buffers, smallest = round->largest / 16;
	size_t size = round->largest * (step / job->buffers + 1) / (job->steps / job->buffers);
	uint64_t start = clock_ns();

	if (job->wanders) {
		index = random_below(&round->random, job->buffers);
		size = smallest + random_below(&round->random, round->largest - smallest);
	}
	if (buffer_replace(round, &round->buffers[index], size))
		return peer_error(round->peer);
	round->elapsed_ns += clock_ns() - start;
	round->peak_resident = MAX(round->peak_resident, resident_bytes());
	return 0;
}

static int round_run(struct round *round, const struct gpu *gpu, struct row **rows)
{
	int err = peer_open(round->peer, gpu, &round->state);
	uint64_t resident_before = resident_bytes();

	if (err)
		return err;
	for (size_t step = 0; !err && step < round->job->steps; step++)
		err = step_run(round, step);
	if (!err) {
		double held = (double)round->peer->allocator->peak_reserved(round->state);

		row_add(rows[TIME], seconds_of(round->elapsed_ns));
		row_add(rows[HELD], held / (double)round->peak_live);
		row_add(rows[RESIDENT],
			(double)sub_or_zero(round->peak_resident, resident_before) / held);
	}
	for (size_t i = 0; i < MAX_BUFFERS; i++)
		buffer_free(round, &round->buffers[i]);
	round->peer->allocator->close(round->state);
	return err;
}

static void metrics_add(struct bench *bench, const struct job *job, size_t largest,
			struct metric **metrics)
{
	static const char *const ids[METRICS] = { "time", "held", "resident" };
	static const char *const titles[METRICS] = { "time", "memory held over peak live",
						     "RSS over memory held" };

	for (int m = 0; m < METRICS; m++) {
		char id[48];

		snprintf(id, sizeof(id), "grow.%s.%s", job->id, ids[m]);
		metrics[m] =
			bench_metric(bench, id, m == TIME ? UNIT_SECONDS : UNIT_RATIO,
				     "%s, up to %s: %s", job->title, SIZE_TEXT(largest), titles[m]);
	}
}

static void job_measure(struct bench *bench, const struct job *job)
{
	static const enum peer_id ids[] = { OURS_HOST, TORCH_HOST, TORCH_REGISTER };
	/* A small --size shrinks the job, leaving room for a peer that holds far too much. */
	size_t largest = MIN(job->largest, bench->size / 16);
	struct metric *metrics[METRICS];

	metrics_add(bench, job, largest, metrics);
	for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
		struct row *rows[METRICS];

		for (int m = 0; m < METRICS; m++)
			rows[m] = bench_row(bench, metrics[m], ids[i]);
		for (int n = 0; n < bench->repeat && !rows[TIME]->missing[0]; n++) {
			struct round round = { .job = job,
					       .peer = &bench->peers.list[ids[i]],
					       .largest = largest };

			if (!round_run(&round, &bench->gpu, rows))
				continue;
			for (int m = 0; m < METRICS; m++)
				bench_fail(bench, rows[m]);
		}
	}
	if (job->wanders) {
		metric_target(metrics[RESIDENT], "RSS over held",
			      row_summary(&metrics[RESIDENT]->rows[0]).median, AT_MOST, 1.25);
		return;
	}
	metric_target(metrics[TIME], "the lead over PyTorch", metric_lead(metrics[TIME], 1),
		      AT_LEAST, 1);
	metric_target(metrics[HELD], "held over live", row_summary(&metrics[HELD]->rows[0]).median,
		      AT_MOST, 1.5);
}

void bench_grow(struct bench *bench)
{
	for (size_t i = 0; i < ARRAY_SIZE(jobs); i++) {
		cli_progress("grow", i, ARRAY_SIZE(jobs));
		job_measure(bench, &jobs[i]);
	}
}
