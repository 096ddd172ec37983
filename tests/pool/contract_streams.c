// SPDX-License-Identifier: MIT
/* No block is reused while a stream may still touch it, and every block is reused after that. */
#include "contract.h"

/* One size that thread caches hold, and one that they do not. */
#define SMALL (16 * KIB)
#define LARGE (6 * MIB)

/* A block whose bytes a held stream has still to copy out. */
struct flight {
	CUstream stream;
	struct gate *gate;
	void *block, *copy;
	size_t size;
};

static struct flight flight_new(CUstream stream, void *block, size_t size)
{
	struct flight flight = { stream, NULL, block, gpu_buffer(size), size };

	gpu_fill(block, size, 1);
	return flight;
}

static void flight_hold(struct flight *flight)
{
	flight->gate = gate_close(flight->stream);
	stream_copy(flight->stream, flight->copy, flight->block, flight->size);
}

/* Takes and overwrites blocks as an unrelated user would, then lets the copy go. */
static void flight_check(struct flight *flight)
{
	CUstream other = stream_new();

	for (int i = 0; i < 4; i++) {
		void *block = i % 2 ? block_new_on(pool, flight->size, other) :
				      block_new(pool, flight->size);

		/* A wait for the stream would have lasted until the gate gave up. */
		assert_false(gate_is_open(flight->gate));
		assert_false(blocks_overlap(block, flight->size, flight->block, flight->size));
		gpu_fill(block, flight->size, 2);
	}
	gate_open(flight->gate);
	assert_cuda(cuCtxSynchronize());
	assert_true(gpu_matches(flight->copy, flight->size, 1));
}

static void free_async_outlasts_the_streams_work(void **state)
{
	for (size_t size = SMALL; size <= LARGE; size += LARGE - SMALL) {
		struct flight flight = flight_new(stream_new(), block_new(pool, size), size);

		flight_hold(&flight);
		assert_ok(pinned_free_async(pool, flight.block, flight.stream));
		flight_check(&flight);
	}
}

static void record_stream_covers_work_queued_after_it(void **state)
{
	for (size_t size = SMALL; size <= LARGE; size += LARGE - SMALL) {
		struct flight flight = flight_new(stream_new(), block_new(pool, size), size);

		assert_ok(
			pinned_record_stream(pool, (char *)flight.block + size - 1, flight.stream));
		flight_hold(&flight);
		assert_ok(pinned_free(pool, flight.block));
		flight_check(&flight);
	}
}

static void the_allocating_stream_counts_as_a_user(void **state)
{
	for (size_t size = SMALL; size <= LARGE; size += LARGE - SMALL) {
		CUstream stream = stream_new();
		struct flight flight = flight_new(stream, block_new_on(pool, size, stream), size);

		flight_hold(&flight);
		assert_ok(pinned_free_async(pool, flight.block, stream_new()));
		flight_check(&flight);
	}
}

static void a_destroyed_streams_work_still_counts(void **state)
{
	for (size_t size = SMALL; size <= LARGE; size += LARGE - SMALL) {
		struct flight flight = flight_new(stream_new(), block_new(pool, size), size);

		flight_hold(&flight);
		assert_ok(pinned_record_stream(pool, flight.block, flight.stream));
		assert_cuda(cuStreamDestroy(flight.stream));
		assert_ok(pinned_free(pool, flight.block));
		flight_check(&flight);
	}
}

static void record_work_can_be_waited_for(void **state)
{
	struct flight flight = flight_new(stream_new(), block_new(pool, SMALL), SMALL);

	assert_ok(pinned_wait(pool, flight.block, 0));
	flight_hold(&flight);
	assert_ok(pinned_record_work(pool, flight.block, flight.stream));
	assert_error(pinned_wait(pool, flight.block, 0), ETIMEDOUT, NULL);
	assert_error(pinned_wait(pool, flight.block, 20), ETIMEDOUT, NULL);
	gate_open_in(flight.gate, 30);
	assert_ok(pinned_wait(pool, flight.block, -1));
	assert_true(gate_is_open(flight.gate));
	gate_open(flight.gate);

	flight_hold(&flight);
	assert_ok(pinned_record_work(pool, flight.block, flight.stream));
	assert_ok(pinned_free(pool, flight.block));
	assert_error(pinned_wait(pool, flight.block, 0), EINVAL, NULL);
	flight_check(&flight);
}

static void a_borrowed_use_adds_to_what_a_free_waits_for(void **state)
{
	struct flight flight = flight_new(stream_new(), block_new(pool, SMALL), SMALL);
	CUstream idle = stream_new();

	assert_ok(pinned_record_borrowed(pool, flight.block, idle));
	assert_ok(pinned_wait(pool, flight.block, -1));
	flight_hold(&flight);
	assert_ok(pinned_free(pool, flight.block));
	assert_cmp(stats_of(pool).pending_bytes, >=, SMALL);
	gate_open(flight.gate);
	assert_ok(pinned_trim(pool, 0));

	flight = flight_new(flight.stream, block_new(pool, SMALL), SMALL);
	flight_hold(&flight);
	assert_ok(pinned_record_borrowed(pool, flight.block, flight.stream));
	assert_ok(pinned_free_idle(pool, flight.block));
	flight_check(&flight);
}

static void record_work_does_not_cover_later_work(void **state)
{
	CUstream stream = stream_new();
	struct gate *gate;
	void *block;

	pool_cap(pool, LARGE);
	block = block_new(pool, LARGE);
	assert_ok(pinned_record_work(pool, block, stream));
	gate = gate_close(stream);
	assert_ok(pinned_free(pool, block));
	block_new(pool, LARGE);
	assert_false(gate_is_open(gate));
	gate_open(gate);
}

static void only_device_memory_returns_to_its_stream_at_once(void **state)
{
	CUstream stream = stream_new();
	void *block = block_new_on(pool, SMALL, stream);
	struct gate *gate = gate_close(stream);

	assert_ok(pinned_free_async(pool, block, stream));
	assert_cmp(block_new_on(pool, SMALL, stream) == block, ==, pool_device != PINNED_HOST);
	gate_open(gate);
}

static void pending_bytes_show_until_the_stream_is_done(void **state)
{
	CUstream stream = stream_new();
	void *block = block_new(pool, LARGE);
	struct gate *gate = gate_close(stream);

	assert_ok(pinned_record_work(pool, block, stream));
	assert_ok(pinned_free(pool, block));
	assert_cmp(stats_of(pool).allocated_bytes, ==, 0);
	assert_cmp(stats_of(pool).pending_bytes, ==, LARGE);
	assert_ok(pinned_trim(pool, 0));
	assert_false(gate_is_open(gate));
	assert_cmp(stats_of(pool).reserved_bytes, ==, LARGE);

	gate_open(gate);
	assert_cuda(cuStreamSynchronize(stream));
	assert_cmp(stats_of(pool).pending_bytes, ==, 0);
	assert_cmp(stats_of(pool).peak_pending_bytes, ==, LARGE);
	assert_ok(pinned_trim(pool, 0));
	assert_cmp(stats_of(pool).reserved_bytes, ==, 0);
}

static void memory_idle_on_one_stream_serves_the_others(void **state)
{
	CUstream streams[] = { stream_new(), NULL, stream_new(), CU_STREAM_PER_THREAD,
			       CU_STREAM_LEGACY };

	pool_cap(pool, LARGE);
	for (size_t i = 0; i < 4 * ARRAY_SIZE(streams); i++) {
		CUstream stream = streams[i % ARRAY_SIZE(streams)];

		assert_ok(pinned_free_async(pool, block_new_on(pool, LARGE, stream), stream));
	}
	assert_cuda(cuCtxSynchronize());
	assert_ok(pinned_trim(pool, 0));
	assert_cmp(stats_of(pool).reserved_bytes, ==, 0);
}

static void one_trim_releases_what_two_finished_streams_used(void **state)
{
	CUstream first = stream_new(), second = stream_new();

	assert_ok(pinned_free_async(pool, block_new_on(pool, LARGE, first), second));
	assert_cuda(cuCtxSynchronize());
	assert_ok(pinned_trim(pool, 0));
	assert_cmp(stats_of(pool).reserved_bytes, ==, 0);
}

static void a_full_pool_waits_for_pending_blocks(void **state)
{
	struct flight flight;
	void *block;

	pool_cap(pool, LARGE);
	flight = flight_new(stream_new(), block_new(pool, LARGE), LARGE);
	flight_hold(&flight);
	assert_ok(pinned_free_async(pool, flight.block, flight.stream));

	assert_ok(pinned_pool_set(pool, "max_wait_ms:20"));
	assert_error(pinned_alloc(pool, LARGE, &block), ENOMEM, "pending");
	assert_false(gate_is_open(flight.gate));

	assert_ok(pinned_pool_set(pool, "max_wait_ms:60000"));
	gate_open_in(flight.gate, 50);
	block = block_new(pool, LARGE);
	assert_true(gate_is_open(flight.gate));
	gpu_fill(block, LARGE, 2);
	assert_true(gpu_matches(flight.copy, LARGE, 1));
	gate_open(flight.gate);
}

static void destroy_waits_for_work_on_live_and_freed_blocks(void **state)
{
	for (int freed = 0; freed < 2; freed++) {
		struct flight flight = flight_new(stream_new(), block_new(pool, LARGE), LARGE);

		flight_hold(&flight);
		assert_ok(freed ? pinned_free_async(pool, flight.block, flight.stream) :
				  pinned_record_stream(pool, flight.block, flight.stream));
		gate_open_in(flight.gate, 100);
		assert_ok(pinned_pool_destroy(pool));
		assert_true(gate_is_open(flight.gate));
		assert_true(gpu_matches(flight.copy, LARGE, 1));
		gate_open(flight.gate);
		pool = pool_another();
	}
}

void streams_run(const char *group)
{
	static const struct CMUnitTest tests[] = {
		contract_test(free_async_outlasts_the_streams_work),
		contract_test(record_stream_covers_work_queued_after_it),
		contract_test(the_allocating_stream_counts_as_a_user),
		contract_test(a_destroyed_streams_work_still_counts),
		contract_test(record_work_can_be_waited_for),
		contract_test(a_borrowed_use_adds_to_what_a_free_waits_for),
		contract_test(record_work_does_not_cover_later_work),
		contract_test(only_device_memory_returns_to_its_stream_at_once),
		contract_test(pending_bytes_show_until_the_stream_is_done),
		contract_test(memory_idle_on_one_stream_serves_the_others),
		contract_test(one_trim_releases_what_two_finished_streams_used),
		contract_test(a_full_pool_waits_for_pending_blocks),
		contract_test(destroy_waits_for_work_on_live_and_freed_blocks),
	};

	GROUP_RUN(group, tests);
}
