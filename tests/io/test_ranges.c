// SPDX-License-Identifier: MIT
/* Seeded random ranges, on every path and into every kind of memory. Runs on a real GPU too. */
#include <sys/stat.h>

#include "faults.h"
#include "fixture.h"
#include "support/rng.h"

#define FILE_SIZE (12 * MIB + 777)
#define MEMORY_SIZE (10 * MIB)
#define MAX_RANGES 300

struct round {
	struct pinned_pool *host;
	struct rng rng;
	CUstream stream;
	int files[2];
	uint64_t flags;
	struct pinned_io_range ranges[MEMORY_KINDS * MAX_RANGES];
	size_t count;
};

/* Often aligned or touching its neighbour, because those take paths of their own. */
static size_t random_gap(struct rng *rng, size_t at)
{
	switch (rng_below(rng, 3)) {
	case 0:
		return at;
	case 1:
		return round_up(at, 4096);
	default:
		return at + rng_size(rng, 13);
	}
}

static size_t random_size(struct rng *rng, unsigned int bits)
{
	size_t size = rng_size(rng, bits);

	return rng_below(rng, 3) ? size : round_down(size, 4096);
}

static uint64_t random_offset(struct rng *rng, size_t place, size_t size)
{
	uint64_t offset = rng_below(rng, FILE_SIZE - size - 4096);

	switch (rng_below(rng, 4)) {
	case 0:
		return FILE_SIZE - size;
	case 1:
		return offset;
	default:
		return round_down(offset, 4096) + place % 4096;
	}
}

static void ranges_draw(struct round *round, const struct memory *memory)
{
	unsigned int bits = rng_below(&round->rng, 2) ? 23 : 16;
	size_t place = 0;

	for (int i = 0; i < MAX_RANGES; i++) {
		size_t size = random_size(&round->rng, bits);

		place = random_gap(&round->rng, place);
		if (place + size >= memory->size)
			continue;
		round->ranges[round->count++] = (struct pinned_io_range){
			.fd = round->files[rng_below(&round->rng, 2)],
			.offset = random_offset(&round->rng, place, size),
			.size = size,
			.data = memory->data + place,
		};
		place += size;
	}
}

static void ranges_shuffle(struct round *round)
{
	for (size_t i = 1; i < round->count; i++) {
		size_t other = rng_below(&round->rng, i + 1);
		struct pinned_io_range range = round->ranges[i];

		round->ranges[i] = round->ranges[other];
		round->ranges[other] = range;
	}
}

/* A @kind of MEMORY_KINDS mixes them all in one batch. */
static void round_read(struct round *round, int kind)
{
	int count = kind == MEMORY_KINDS ? MEMORY_KINDS : 1;
	struct memory memories[MEMORY_KINDS];

	round->count = 0;
	for (int i = 0; i < count; i++) {
		memories[i] =
			memory_new(round->host, (kind + i) % MEMORY_KINDS, MEMORY_SIZE / count);
		ranges_draw(round, &memories[i]);
	}
	if (count > 1)
		ranges_shuffle(round);
	if (rng_below(&round->rng, 2))
		file_evict(round->files[0]);
	assert_ok(batch_end(batch_read(round->host, round->ranges, round->count, round->flags,
				       round->stream))
			  .result);
	for (int i = 0; i < count; i++) {
		assert_loaded(&memories[i], round->ranges, round->count);
		memory_free(&memories[i]);
	}
}

/* Ranges do not overlap in the file, and the last ones make it longer. */
static void round_write(struct round *round, int kind)
{
	struct memory memory = memory_new(round->host, kind % MEMORY_KINDS, MEMORY_SIZE);
	char *source = malloc(MEMORY_SIZE), *wanted = calloc(2, 2 * MEMORY_SIZE), *got;
	size_t end = MEMORY_SIZE / 8 + 3, offset = 0;
	int fd = file_new(end, 1);
	struct stat st;

	assert_that(source && wanted);
	file_read(fd, 0, end, wanted);
	pattern_fill(source, MEMORY_SIZE, rng_next(&round->rng));
	memory_set(&memory, source);
	round->count = 0;
	ranges_draw(round, &memory);
	for (struct pinned_io_range *at = round->ranges; at < round->ranges + round->count; at++) {
		at->fd = fd;
		at->offset = random_gap(&round->rng, offset);
		offset = at->offset + at->size;
		end = at->size ? MAX(end, offset) : end;
		memcpy(wanted + at->offset, source + ((char *)at->data - memory.data), at->size);
	}
	if (kind == MEMORY_KINDS)
		ranges_shuffle(round);
	assert_ok(batch_end(batch_write(round->host, round->ranges, round->count, round->flags,
					round->stream))
			  .result);
	assert_that(!fstat(fd, &st));
	assert_cmp(st.st_size, ==, end);
	got = wanted + 2 * MEMORY_SIZE;
	file_read(fd, 0, end, got);
	assert_that(!memcmp(got, wanted, end));
	close(fd);
	free(wanted);
	free(source);
	memory_free(&memory);
}

static void rounds_run(void (*run)(struct round *round, int kind), const char *settings,
		       bool ordered, bool jitter)
{
	static const uint64_t paths[] = {
		0,
		PINNED_IO_DIRECT,
		PINNED_IO_BUFFERED,
		PINNED_IO_DIRECT | PINNED_IO_NO_URING,
	};
	static struct round round;

	gpu_use(0);
	round.host = host_pool(settings);
	round.rng = rng_seeded(2 * ordered + jitter);
	round.stream = ordered ? stream_new() : NULL;
	round.files[0] = file_new(FILE_SIZE, 1);
	round.files[1] = file_new(FILE_SIZE, 2);
	for (size_t path = 0; path < ARRAY_SIZE(paths); path++) {
		round.flags = paths[path] | (ordered ? PINNED_IO_STREAM : 0);
		for (int kind = 0; kind <= MEMORY_KINDS; kind++) {
			faults.jitter = jitter;
			run(&round, kind);
		}
	}
	assert_that(!jitter || faults.injected);
	assert_ok(pinned_pool_destroy(round.host));
}

static void reads(void **state)
{
	rounds_run(round_read, NULL, false, false);
}

static void reads_in_stream_order(void **state)
{
	rounds_run(round_read, NULL, true, false);
}

static void reads_cut_short(void **state)
{
	rounds_run(round_read, "threads:16", false, true);
}

static void reads_through_few_small_buffers(void **state)
{
	rounds_run(round_read, "host_max:16M", true, true);
}

static void writes(void **state)
{
	rounds_run(round_write, NULL, false, false);
}

static void writes_in_stream_order(void **state)
{
	rounds_run(round_write, NULL, true, false);
}

static void writes_cut_short(void **state)
{
	rounds_run(round_write, "threads:16", false, true);
}

static void writes_through_few_small_buffers(void **state)
{
	rounds_run(round_write, "host_max:16M", true, true);
}

static void blocking_reads_thread(unsigned int index, void *arg)
{
	struct round *round = arg;
	struct rng rng = rng_seeded(100 + index);

	gpu_use(0);
	for (int i = 0; i < 12; i++) {
		size_t place = rng_below(&rng, 2) * rng_below(&rng, 5000),
		       size = rng_size(&rng, 23);
		struct memory memory = memory_new(round->host, i % MEMORY_KINDS, place + size + 64);
		struct pinned_io_range range = { round->files[index % 2],
						 random_offset(&rng, place, size), size,
						 memory.data + place };

		file_evict(round->files[0]);
		assert_ok(pinned_read(round->host, range.fd, range.offset, size, range.data));
		assert_loaded(&memory, &range, 1);
		memory_free(&memory);
		if (!index)
			assert_ok(pinned_trim(round->host, 0));
	}
}

static void blocking_reads_on_many_threads_with_trims(void **state)
{
	static struct round round;

	round.host = host_pool(NULL);
	round.files[0] = file_new(FILE_SIZE, 1);
	round.files[1] = file_new(FILE_SIZE, 2);
	threads_run(6, blocking_reads_thread, &round);
	assert_ok(pinned_pool_destroy(round.host));
}

/* More copies than a real stream's queue holds. */
static void a_hundred_thousand_records(void **state)
{
	size_t count = scaled(100000), size = 200;
	struct pinned_io_range *ranges = calloc(count, sizeof(*ranges));
	struct pinned_pool *host = host_pool(NULL);
	int fd = file_new(FILE_SIZE, 3);
	struct rng rng = rng_seeded(7);

	assert_that(ranges);
	gpu_use(0);
	for (uint64_t flags = 0; flags <= PINNED_IO_STREAM; flags += PINNED_IO_STREAM) {
		struct memory memory = memory_new(host, MEMORY_DEVICE, count * (size + 1));

		for (size_t i = 0; i < count; i++)
			ranges[i] = (struct pinned_io_range){ fd, rng_below(&rng, FILE_SIZE - size),
							      size, memory.data + i * (size + 1) };
		assert_ok(batch_end(batch_read(host, ranges, count, flags, NULL)).result);
		assert_loaded(&memory, ranges, count);
		memory_free(&memory);
	}
	free(ranges);
	assert_ok(pinned_pool_destroy(host));
}

/* The driver refuses one copy that spans two allocations, even where they touch. */
static void neighbouring_device_allocations(void **state)
{
	struct pinned_pool *host = host_pool(NULL);
	struct pinned_io_range ranges[16];
	int fd = file_new(FILE_SIZE, 4);

	gpu_use(0);
	for (size_t i = 0; i < ARRAY_SIZE(ranges); i++)
		ranges[i] = (struct pinned_io_range){ fd, 0, 4096, gpu_buffer(4096) };
	assert_ok(batch_end(batch_read(host, ranges, ARRAY_SIZE(ranges), 0, NULL)).result);
	for (size_t i = 0; i < ARRAY_SIZE(ranges); i++)
		assert_that(gpu_matches(ranges[i].data, 4096, 4));
	assert_error(pinned_read(host, fd, 0, 4 * MIB + 1, gpu_buffer(4 * MIB)), EINVAL,
		     "end of their device allocation");
	assert_ok(pinned_pool_destroy(host));
}

int main(void)
{
	static const struct CMUnitTest tests[] = {
		cmocka_unit_test(reads),
		cmocka_unit_test(reads_in_stream_order),
		cmocka_unit_test(reads_cut_short),
		cmocka_unit_test(reads_through_few_small_buffers),
		cmocka_unit_test(writes),
		cmocka_unit_test(writes_in_stream_order),
		cmocka_unit_test(writes_cut_short),
		cmocka_unit_test(writes_through_few_small_buffers),
		cmocka_unit_test(blocking_reads_on_many_threads_with_trims),
		cmocka_unit_test(a_hundred_thousand_records),
		cmocka_unit_test(neighbouring_device_allocations),
	};

	GROUP_RUN("ranges", tests);
	return groups_finish();
}
