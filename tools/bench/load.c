// SPDX-License-Identifier: MIT
/* From a file to the GPU: cached, cold, and in small cold records. */
#include "load.h"

#include <fcntl.h>
#include <stdlib.h>

#include "base/size.h"
#include "bench.h"
#include "cli/cli.h"

#define RECORDS ((size_t)100000)
#define COLD_SIZE GIB
#define TRIAL_NS (300 * NS_PER_MS)
#define DISK_NS (1200 * NS_PER_MS)

enum {
	FIRST,
	CACHED,
	COLD,
	COLD_RECORDS,
	STAGING,
	METRICS
};

/* The readers that are tried for the disk's own limit. Each list ends with an empty one. */
#define THREADS(count, size, text)                                                         \
	{                                                                                  \
		"no GPU, " #count " threads x " text, read_with_threads, .width = (count), \
									 .block = (size)   \
	}
#define RING(depth, size, text)                                                         \
	{                                                                               \
		"no GPU, ring of " #depth " x " text, read_with_ring, .width = (depth), \
								      .block = (size)   \
	}

static const struct reader file_readers[] = {
	THREADS(4, 4 * MIB, "4 MiB"),	   THREADS(16, 4 * MIB, "4 MiB"),
	THREADS(32, 256 * KIB, "256 KiB"), RING(16, MIB, "1 MiB"),
	RING(128, MIB, "1 MiB"),	   { 0 },
};

static const struct reader record_readers[] = {
	THREADS(32, RECORD_SIZE, "16 KiB"),
	THREADS(128, RECORD_SIZE, "16 KiB"),
	RING(128, RECORD_SIZE, "16 KiB"),
	RING(1024, RECORD_SIZE, "16 KiB"),
	{ 0 },
};

static const struct reader loader = { .name = "libpinned", .read = read_with_loader };
static const struct reader ordered_loader = { "libpinned, in stream order", read_with_loader,
					      .ordered = true };

static struct reader peer_make(struct reader reader, const struct source *source)
{
	reader.source = source;
	reader.limit_ns = TRIAL_NS;
	return reader;
}

static struct reader simple_loop(const struct load *load)
{
	return peer_make(
		(struct reader){ "one thread, pread + copy", read_and_copy, .block = 16 * MIB },
		&load->cached);
}

static struct reader cufile_reader(const struct source *source)
{
	return peer_make((struct reader){ "cuFile, 16 threads", read_with_cufile, .width = 16,
					  .block = 16 * MIB },
			 source);
}

/* The bytes of libpinned's first sample are checked. */
static void sample_take(struct bench *bench, struct row *row, const struct reader *reader,
			const struct work *work)
{
	bool checked = reader->read == read_with_loader && !row->count;
	double rate = 0;

	if (row->missing[0])
		return;
	if ((checked && work_wipe(work)) || reader->read(reader, work, &rate) ||
	    (checked && work_verify(work)))
		bench_fail(bench, row);
	else
		row_add(row, rate);
}

static void turns_take(struct bench *bench, struct metric *metric, const struct work *work,
		       const struct reader *readers, size_t count, bool cold)
{
	int rounds = cold ? bench->repeat : bench_quick_samples(bench);

	for (const struct reader *reader = readers; reader < readers + count; reader++)
		metric_row(metric, reader->name,
			   reader->read == read_with_cufile ? reader->source->no_cufile : NULL);
	for (int round = 0; round < rounds; round++) {
		cli_progress(metric->id, round, rounds);
		for (size_t i = 0; i < count; i++) {
			if (cold)
				posix_fadvise(work->load->cached.fd, 0, 0, POSIX_FADV_DONTNEED);
			sample_take(bench, &metric->rows[i], &readers[i], work);
		}
	}
}

static void cached_measure(struct bench *bench, struct metric **metrics, const struct load *load)
{
	struct pinned_io_range range = { load->cached.fd, 0, load->size, load->device };
	struct work work = { load, &range, 1 };
	const struct reader readers[] = {
		loader,
		ordered_loader,
		peer_make((struct reader)THREADS(16, 4 * MIB, "4 MiB"), &load->cached),
		simple_loop(load),
		cufile_reader(&load->cached),
	};

	sample_take(bench, metric_row(metrics[FIRST], loader.name, NULL), &loader, &work);
	turns_take(bench, metrics[CACHED], &work, readers, ARRAY_SIZE(readers), false);
	metric_target(metrics[CACHED], "the rate in stream order, relative to that without",
		      1 / metric_lead(metrics[CACHED], 1), AT_LEAST, BENCH_EQUAL);
}

/* One that fails, as where io_uring is refused, is passed over. */
static struct reader fastest_find(const struct work *work, const struct reader *candidates)
{
	struct reader best = peer_make(*candidates, &work->load->direct);
	double best_rate = 0, rate;

	for (; candidates->name; candidates++) {
		struct reader trial = peer_make(*candidates, &work->load->direct);

		if (!trial.read(&trial, work, &rate) && rate > best_rate) {
			best_rate = rate;
			best = trial;
		}
	}
	best.limit_ns = DISK_NS;
	return best;
}

static void cold_measure(struct bench *bench, struct metric *metric, const struct work *work,
			 const struct reader *candidates)
{
	const struct reader readers[] = {
		loader,
		fastest_find(work, candidates),
		simple_loop(work->load),
		cufile_reader(&work->load->direct),
	};

	turns_take(bench, metric, work, readers, ARRAY_SIZE(readers), true);
}

static void cold_file_measure(struct bench *bench, struct metric *metric, const struct load *load)
{
	struct pinned_io_range range = { load->cached.fd, 0, MIN(load->size, COLD_SIZE),
					 load->device };

	cold_measure(bench, metric, &(struct work){ load, &range, 1 }, file_readers);
}

/* Distinct records, in a fixed random order over the whole file. */
static void records_measure(struct bench *bench, struct metric *metric, const struct load *load)
{
	size_t places = load->size / RECORD_SIZE;
	struct work work = { load, calloc(places, sizeof(*work.ranges)), MIN(places, RECORDS) };
	uint64_t random = 0;

	if (!work.ranges)
		exit(cli_fail("out of memory"));
	for (size_t i = 0; i < places; i++) {
		size_t other = random_below(&random, i + 1);

		work.ranges[i] =
			(struct pinned_io_range){ load->cached.fd, work.ranges[other].offset,
						  RECORD_SIZE, load->device + i * RECORD_SIZE };
		work.ranges[other].offset = i * RECORD_SIZE;
	}
	cold_measure(bench, metric, &work, record_readers);
	free(work.ranges);
}

static void all_measure(struct bench *bench, struct metric **metrics, const struct load *load)
{
	struct row *staging = metric_row(metrics[STAGING], loader.name, NULL);
	struct pinned_stats stats = { .size = sizeof(stats) };

	cached_measure(bench, metrics, load);
	if (load->direct.fd >= 0) {
		cold_file_measure(bench, metrics[COLD], load);
		records_measure(bench, metrics[COLD_RECORDS], load);
	} else {
		for (int m = COLD; m <= COLD_RECORDS; m++)
			metric_row(metrics[m], loader.name, "the filesystem refuses O_DIRECT");
	}
	if (pinned_pool_stats(load->staging_pool, &stats))
		bench_fail(bench, staging);
	else
		row_add(staging, (double)stats.peak_reserved_bytes);
}

static void metrics_add(struct bench *bench, size_t size, struct metric **metrics)
{
	const enum unit rate = UNIT_BYTES_PER_SECOND;

	metrics[FIRST] = bench_metric(bench, "load.first", rate,
				      "A cached file of %s to the GPU: first call on an empty pool",
				      SIZE_TEXT(size));
	metrics[CACHED] =
		bench_metric(bench, "load.cached", rate,
			     "A cached file of %s to the GPU: later calls", SIZE_TEXT(size));
	metrics[COLD] = bench_metric(bench, "load.cold", rate, "A cold file of %s to the GPU",
				     SIZE_TEXT(MIN(size, COLD_SIZE)));
	metrics[COLD_RECORDS] =
		bench_metric(bench, "load.records", rate, "%zu cold records of %s to the GPU",
			     MIN(size / RECORD_SIZE, RECORDS), SIZE_TEXT(RECORD_SIZE));
	metrics[STAGING] = bench_metric(bench, "load.staging", UNIT_BYTES,
					"The loader's staging memory at its peak");
}

void bench_load(struct bench *bench)
{
	size_t size = MAX(round_down(bench->size / 2, CHUNK_SIZE), CHUNK_SIZE);
	struct metric *metrics[METRICS];
	struct load load;

	if (!bench->folder) {
		cli_note("no file is loaded: name a folder for it with --dir");
		return;
	}
	metrics_add(bench, size, metrics);
	if (!bench->gpu.ctx) {
		for (int m = 0; m < METRICS; m++)
			metric_row(metrics[m], loader.name, "no GPU");
		return;
	}
	cli_progress("writing the file", 0, 1);
	if (load_open(&load, &bench->gpu, bench->folder, size)) {
		for (int m = 0; m < METRICS; m++)
			bench_fail(bench, metric_row(metrics[m], loader.name, NULL));
	} else {
		all_measure(bench, metrics, &load);
	}
	load_close(&load);
}
