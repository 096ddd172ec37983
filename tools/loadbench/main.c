// SPDX-License-Identifier: MIT
/*
 * Measures the loader beside its peers, from a scratch file to GPU 0.
 * Contenders take turns, and each figure is a median with its range.
 */
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "loadbench.h"

#define RUNS 5
#define COLD_RUNS 3
#define RECORDS ((size_t)100000)
#define RECORD_SIZE (16 * KIB)
#define COLD_SIZE GIB
#define MIN_SIZE (64 * MIB)
#define TRIAL_NS (300 * NS_PER_MS)
#define DISK_NS (1200 * NS_PER_MS)

struct series {
	double rates[RUNS];
	unsigned int count;
};

void bench_check(int err)
{
	if (err)
		errx(1, "%s", pinned_last_error());
}

static void series_add(struct series *series, double rate)
{
	unsigned int at = series->count++;

	for (; at && series->rates[at - 1] > rate; at--)
		series->rates[at] = series->rates[at - 1];
	series->rates[at] = rate;
}

static double series_median(const struct series *series)
{
	return series->rates[series->count / 2];
}

static void series_print(const char *name, const struct series *series, const struct series *ours)
{
	if (!series_median(series)) {
		printf("  %-44s did not run\n", name);
		return;
	}
	printf("  %-44s %6.2f GB/s  (%.2f to %.2f)", name, series_median(series) / 1e9,
	       series->rates[0] / 1e9, series->rates[series->count - 1] / 1e9);
	if (ours)
		printf("  libpinned: %.2fx", series_median(ours) / series_median(series));
	putchar('\n');
}

static uint64_t word_at(uint64_t offset)
{
	return (offset + 1) * 0x9e3779b97f4a7c15ULL;
}

static void file_create(struct bench *bench, const char *folder)
{
	uint64_t *words = (uint64_t *)bench->scratch;
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/loadbench-XXXXXX", folder);
	bench->fd = mkstemp(path);
	if (bench->fd < 0)
		err(1, "creating a file in %s", folder);
	bench->direct_fd = open(path, O_RDONLY | O_DIRECT);
	if (!gpu_is_fake()) {
		bench->cufile = cufile_open(bench->fd);
		bench->cufile_direct = cufile_open(bench->direct_fd);
	}
	unlink(path);
	for (size_t offset = 0; offset < bench->size; offset += MIN_SIZE) {
		for (size_t i = 0; i < MIN_SIZE / sizeof(*words); i++)
			words[i] = word_at(offset + i * sizeof(*words));
		if (write(bench->fd, words, MIN_SIZE) != (ssize_t)MIN_SIZE)
			err(1, "writing %s to %s", SIZE_TEXT(bench->size), folder);
		sync_file_range(bench->fd, (off_t)offset, MIN_SIZE, SYNC_FILE_RANGE_WRITE);
	}
	if (fsync(bench->fd))
		err(1, "fsync");
}

static void file_evict(const struct bench *bench)
{
	posix_fadvise(bench->fd, 0, 0, POSIX_FADV_DONTNEED);
}

static void device_copy(const struct bench *bench, char *device, size_t size, bool back)
{
	CUresult result =
		back ? cuda.copy_to_host(bench->scratch, (uintptr_t)device, size, bench->stream) :
		       cuda.copy_to_device((uintptr_t)device, bench->scratch, size, bench->stream);

	bench_check(cuda_check(result, "copying"));
	bench_check(cuda_check(cuda.stream_sync(bench->stream), "waiting"));
}

static void device_wipe(const struct bench *bench)
{
	memset(bench->scratch, 0, MIN_SIZE);
	for (size_t offset = 0; offset < bench->size; offset += MIN_SIZE)
		device_copy(bench, bench->device + offset, MIN_SIZE, false);
}

/* The ranges' destinations lie side by side from the start of the device buffer. */
static void work_verify(const struct bench *bench, const struct work *work)
{
	size_t each = work->ranges[0].size, total = each * work->count;
	const uint64_t *words = (uint64_t *)bench->scratch;

	for (size_t at = 0; at < total; at += RECORD_SIZE) {
		uint64_t offset = work->ranges[at / each].offset + at % each;
		const uint64_t *record = words + at % MIN_SIZE / sizeof(*words);

		if (at % MIN_SIZE == 0)
			device_copy(bench, bench->device + at, MIN_SIZE, true);
		for (size_t i = 0; i < RECORD_SIZE / sizeof(*words); i++) {
			if (record[i] != word_at(offset + i * sizeof(*words)))
				errx(1, "wrong bytes near offset %zu", (size_t)offset);
		}
	}
}

static double ours_run(const struct bench *bench, const struct work *work, bool ordered)
{
	struct pinned_io_opts opts = {
		.size = sizeof(opts),
		.stream = ordered ? bench->stream : NULL,
		.flags = ordered ? PINNED_IO_STREAM : 0,
	};
	uint64_t start = clock_ns();
	struct pinned_io *io;

	bench_check(pinned_io_read(bench->host, work->ranges, work->count, &opts, &io));
	bench_check(pinned_io_wait(io, -1));
	bench_check(pinned_io_destroy(io));
	return (double)(work->ranges[0].size * work->count) * 1e9 / (double)(clock_ns() - start);
}

static double ours_verified(const struct bench *bench, const struct work *work, bool ordered)
{
	double rate;

	device_wipe(bench);
	rate = ours_run(bench, work, ordered);
	work_verify(bench, work);
	return rate;
}

static void cached_measure(const struct bench *bench, const struct work *work)
{
	struct series first = { 0 }, ours = { 0 }, ordered = { 0 }, loop = { 0 }, nvidia = { 0 };
	struct shape shape = { .width = 16, .block = 16 * MIB, .limit_ns = TRIAL_NS };
	struct shape readers = { .width = 16, .block = 4 * MIB, .limit_ns = TRIAL_NS };
	struct series cache = { 0 };

	series_add(&first, ours_verified(bench, work, false));
	ours_verified(bench, work, true);
	for (int run = 0; run < RUNS; run++) {
		series_add(&ours, ours_run(bench, work, false));
		series_add(&cache, peer_disk(bench, work, bench->fd, &readers));
		series_add(&ordered, ours_run(bench, work, true));
		series_add(&loop, peer_pread_copy(bench, work, TRIAL_NS));
		series_add(&nvidia, peer_cufile(bench, work, bench->cufile, &shape));
	}
	printf("Cached file, %s\n", SIZE_TEXT(bench->size));
	series_print("libpinned", &ours, NULL);
	series_print("libpinned, in stream order", &ordered, NULL);
	series_print("libpinned, first call on an empty pool", &first, NULL);
	series_print("page cache, no GPU: threads, 16 x 4096 KiB", &cache, &ours);
	series_print("one thread, pread + copy", &loop, &ours);
	series_print("cuFile, 16 threads", &nvidia, &ours);
}

static struct shape disk_best(const struct bench *bench, const struct work *work,
			      const struct shape *shapes)
{
	struct shape best = *shapes;
	double best_rate = 0;

	for (; shapes->width; shapes++) {
		struct shape trial = *shapes;
		double rate;

		trial.limit_ns = TRIAL_NS;
		rate = peer_disk(bench, work, bench->direct_fd, &trial);
		if (rate > best_rate) {
			best_rate = rate;
			best = trial;
		}
	}
	best.limit_ns = DISK_NS;
	return best;
}

static void cold_measure(const struct bench *bench, const struct work *work,
			 const struct shape *shapes)
{
	struct series ours = { 0 }, disk = { 0 }, loop = { 0 }, nvidia = { 0 };
	struct shape shape = { .width = 16, .block = 16 * MIB, .limit_ns = TRIAL_NS };
	struct shape best;
	char name[64];

	file_evict(bench);
	best = disk_best(bench, work, shapes);
	for (int run = 0; run < COLD_RUNS; run++) {
		series_add(&ours, (run ? ours_run : ours_verified)(bench, work, false));
		series_add(&disk, peer_disk(bench, work, bench->direct_fd, &best));
		series_add(&nvidia, peer_cufile(bench, work, bench->cufile_direct, &shape));
		file_evict(bench);
		series_add(&loop, peer_pread_copy(bench, work, TRIAL_NS));
		file_evict(bench);
	}
	snprintf(name, sizeof(name), "O_DIRECT, no GPU: %s %u x %zu KiB",
		 best.ring ? "ring," : "threads,", best.width, best.block / KIB);
	series_print("libpinned", &ours, NULL);
	series_print(name, &disk, &ours);
	series_print("one thread, pread + copy", &loop, &ours);
	series_print("cuFile, 16 threads", &nvidia, &ours);
}

static void cold_file_measure(const struct bench *bench)
{
	static const struct shape shapes[] = {
		{ .width = 4, .block = 4 * MIB },
		{ .width = 16, .block = 4 * MIB },
		{ .width = 32, .block = 256 * KIB },
		{ .width = 16, .block = MIB, .ring = true },
		{ .width = 128, .block = MIB, .ring = true },
		{ 0 },
	};
	struct pinned_io_range range = { bench->fd, 0, MIN(bench->size, COLD_SIZE), bench->device };

	printf("Cold file, %s\n", SIZE_TEXT(range.size));
	cold_measure(bench, &(struct work){ &range, 1 }, shapes);
}

/* Distinct records, in a fixed random order over the whole file. */
static void records_measure(const struct bench *bench)
{
	static const struct shape shapes[] = {
		{ .width = 32, .block = RECORD_SIZE },
		{ .width = 128, .block = RECORD_SIZE },
		{ .width = 128, .block = RECORD_SIZE, .ring = true },
		{ .width = 1024, .block = RECORD_SIZE, .ring = true },
		{ 0 },
	};
	size_t places = bench->size / RECORD_SIZE;
	struct work work = { calloc(places, sizeof(*work.ranges)), MIN(places, RECORDS) };

	if (!work.ranges)
		err(1, "calloc");
	for (size_t i = 0; i < places; i++) {
		size_t other = (word_at(i * i) >> 24) % (i + 1);

		work.ranges[i] =
			(struct pinned_io_range){ bench->fd, work.ranges[other].offset, RECORD_SIZE,
						  bench->device + i * RECORD_SIZE };
		work.ranges[other].offset = i * RECORD_SIZE;
	}
	printf("%zu cold records of 16 KiB\n", work.count);
	cold_measure(bench, &work, shapes);
	free(work.ranges);
}

static char *block_new(int device, size_t size)
{
	struct pinned_pool *pool;
	void *block;

	bench_check(pinned_default_pool(device, &pool));
	bench_check(pinned_alloc(pool, size, &block));
	return block;
}

static void bench_open(struct bench *bench, const char *folder)
{
	bench_check(gpu_open(&bench->gpu, 0));
	if (gpu_is_fake())
		puts("This is the test driver: the figures mean nothing.");
	bench_check(gpu_streams_create(&bench->gpu, &bench->stream, 1));
	bench_check(pinned_host_pool_create(NULL, &bench->host));
	bench->device = block_new(0, bench->size);
	bench->scratch = block_new(PINNED_HOST, SCRATCH_SIZE);
	file_create(bench, folder);
}

int main(int argc, char **argv)
{
	struct pinned_stats stats = { .size = sizeof(stats) };
	struct bench bench = { .size = 4 * GIB };
	struct pinned_io_range whole;

	if (argc < 2 || argc > 3 || argv[1][0] == '-')
		errx(2, "usage: loadbench FOLDER [SIZE]");
	if (argc == 3)
		bench_check(size_parse(argv[2], &bench.size));
	bench.size = MAX(round_down(bench.size, MIN_SIZE), MIN_SIZE);
	setvbuf(stdout, NULL, _IOLBF, 0);
	bench_open(&bench, argv[1]);
	printf("%s, %ld CPUs\n", bench.gpu.name, sysconf(_SC_NPROCESSORS_ONLN));

	whole = (struct pinned_io_range){ bench.fd, 0, bench.size, bench.device };
	cached_measure(&bench, &(struct work){ &whole, 1 });
	if (bench.direct_fd >= 0) {
		cold_file_measure(&bench);
		records_measure(&bench);
	} else {
		printf("No cold figures: %s refuses O_DIRECT\n", argv[1]);
	}
	bench_check(pinned_pool_stats(bench.host, &stats));
	printf("Staging memory at its peak: %s\n", SIZE_TEXT(stats.peak_reserved_bytes));
	return 0;
}
