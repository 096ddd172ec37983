// SPDX-License-Identifier: MIT
/* Kernels check what the pools' blocks really hold while the streams lag behind the CPU. */
#include <stdlib.h>

#include "kernels.h"
#include "support/pools.h"
#include "support/rng.h"

#define GRANULE FAKE_CUDA_GRANULE
#define CAP (128 * MIB)
#define STREAMS 3
#define SLOTS 12

struct slot {
	void *ptr;
	size_t size;
	uint32_t tag;
	unsigned int stream;
};

/* One thread's share of a churn. */
struct churner {
	struct pinned_pool *pool;
	struct rng rng;
	CUstream streams[STREAMS];
	CUevent event;
	struct slot slots[SLOTS];
};

static struct pinned_pool *device_pool_capped(void)
{
	struct pinned_pool *pool;

	kernels_load();
	pool = device_pool(0, NULL);
	pool_cap(pool, CAP);
	return pool;
}

static void pool_finish(struct pinned_pool *pool)
{
	assert_cmp(kernel_errors(), ==, 0);
	assert_ok(pinned_pool_destroy(pool));
}

static void the_checks_see_a_wrong_word(void **state)
{
	struct pinned_pool *pool = device_pool_capped();
	char *block = block_new(pool, 8 * MIB);

	kernel_fill(NULL, block, 8 * MIB, 1);
	kernel_check(NULL, block, 8 * MIB, 1);
	assert_cmp(kernel_errors(), ==, 0);
	assert_cuda(cuMemsetD32((CUdeviceptr)block + 8 * MIB - 4, 0, 1));
	kernel_check(NULL, block, 8 * MIB, 1);
	assert_cmp(kernel_errors(), ==, 1);
	pool_finish(pool);
}

static void slot_fill(struct churner *churner, struct slot *slot)
{
	struct rng *rng = &churner->rng;
	int result;

	slot->size = 4 * rng_size(rng, rng_below(rng, 2) ? 23 : 16);
	if (!rng_below(rng, 8))
		slot->size += 8 * MIB;
	slot->tag = rng_next(rng);
	slot->stream = rng_below(rng, STREAMS);
	result = pinned_alloc_async(churner->pool, slot->size, churner->streams[slot->stream],
				    &slot->ptr);
	if (result) {
		assert_error(result, ENOMEM, "device_max");
		slot->ptr = NULL;
		return;
	}
	kernel_fill(churner->streams[slot->stream], slot->ptr, slot->size, slot->tag);
}

/* The last check often lags, so a block that is handed on too early is overwritten first. */
static void slot_drain(struct churner *churner, struct slot *slot)
{
	CUstream owner = churner->streams[slot->stream];
	CUstream reader = churner->streams[rng_below(&churner->rng, STREAMS)];

	if (reader != owner) {
		assert_cuda(cuEventRecord(churner->event, owner));
		assert_cuda(cuStreamWaitEvent(reader, churner->event, 0));
		assert_ok(pinned_record_stream(churner->pool, slot->ptr, reader));
	}
	if (!rng_below(&churner->rng, 16))
		kernel_spin(reader, 2);
	kernel_check(reader, slot->ptr, slot->size, slot->tag);
	assert_ok(pinned_free_async(churner->pool, slot->ptr, owner));
	slot->ptr = NULL;
}

/* Its work is still running, and its blocks pass to a stream that may get its handle. */
static void stream_replace(struct churner *churner, unsigned int index)
{
	assert_cuda(cuEventRecord(churner->event, churner->streams[index]));
	assert_cuda(cuStreamDestroy(churner->streams[index]));
	churner->streams[index] = stream_new();
	for (struct slot *slot = churner->slots; slot < churner->slots + SLOTS; slot++)
		if (slot->ptr && slot->stream == index)
			assert_cuda(cuStreamWaitEvent(churner->streams[index], churner->event, 0));
}

static void churn(unsigned int index, void *pool)
{
	struct churner churner = { .pool = pool, .rng = rng_seeded(index) };

	gpu_use(0);
	assert_cuda(cuEventCreate(&churner.event, CU_EVENT_DISABLE_TIMING));
	if (index % 2 && !getenv("TEST_NO_PER_THREAD_STREAM"))
		churner.streams[0] = CU_STREAM_PER_THREAD;
	for (int i = 1; i < STREAMS; i++)
		churner.streams[i] = stream_new();
	for (size_t step = 1; step <= 100 + scaled(1900); step++) {
		struct slot *slot = &churner.slots[rng_below(&churner.rng, SLOTS)];

		if (slot->ptr)
			slot_drain(&churner, slot);
		else
			slot_fill(&churner, slot);
		if (step % 61 == 0)
			stream_replace(&churner, 1 + step % (STREAMS - 1));
		if (step % 197 == 0)
			assert_ok(pinned_trim(pool, CAP / 2));
	}
	for (struct slot *slot = churner.slots; slot < churner.slots + SLOTS; slot++)
		if (slot->ptr)
			slot_drain(&churner, slot);
}

static void contents_survive_churn_on_many_streams(void **state)
{
	struct pinned_pool *pool = device_pool_capped();
	struct pinned_stats stats;

	threads_run(4, churn, pool);
	stats = stats_of(pool);
	printf("note: %llu blocks checked, %llu remaps, %llu refusals\n",
	       (unsigned long long)stats.frees, (unsigned long long)stats.remaps,
	       (unsigned long long)stats.failures);
	assert_cmp(stats.remaps, >, 0);
	assert_cmp(stats.peak_reserved_bytes, <=, CAP);
	pool_finish(pool);
}

/* Writes and checks scratch memory that is freed again, and checks @input. */
static CUgraphExec graph_capture(struct pinned_pool *pool, CUstream stream, void *input)
{
	capture_begin(stream);
	assert_ok(pinned_record_stream(pool, input, stream));
	for (uint32_t tag = 1; tag <= 3; tag++) {
		void *scratch = block_new_on(pool, 6 * MIB, stream);

		kernel_fill(stream, scratch, 6 * MIB, tag << 24);
		kernel_spin(stream, 1);
		kernel_check(stream, scratch, 6 * MIB, tag << 24);
		assert_ok(pinned_free_async(pool, scratch, stream));
	}
	kernel_check(stream, input, MIB, 77);
	return capture_end(stream);
}

/* Takes every granule that the pool will give, and replays the graph among them. */
static void replay_in_a_full_pool(struct pinned_pool *pool, CUgraphExec graph, CUstream stream)
{
	void *blocks[CAP / GRANULE];
	size_t count = 0;

	while (count < ARRAY_SIZE(blocks) &&
	       !pinned_alloc_async(pool, GRANULE, stream, &blocks[count])) {
		kernel_fill(stream, blocks[count], GRANULE, count << 20);
		count++;
	}
	assert_cmp(count, <, ARRAY_SIZE(blocks));
	assert_cuda(cuGraphLaunch(graph, stream));
	while (count--) {
		kernel_check(stream, blocks[count], GRANULE, count << 20);
		assert_ok(pinned_free_async(pool, blocks[count], stream));
	}
}

static void graphs_replay_after_churn_trim_and_failure(void **state)
{
	struct pinned_pool *pool = device_pool_capped();
	CUstream stream = stream_new();
	void *input = block_new_on(pool, MIB, stream), *all;
	struct pinned_private *priv;
	CUgraphExec graphs[2];

	kernel_fill(stream, input, MIB, 77);
	graphs[0] = graph_capture(pool, stream, input);
	assert_ok(pinned_private_create(pool, PINNED_LEND, &priv));
	assert_ok(pinned_private_route(priv, stream));
	graphs[1] = graph_capture(pool, stream, input);
	assert_ok(pinned_private_unroute(priv, stream));
	assert_ok(pinned_free_async(pool, input, stream));

	churn(0, pool);
	assert_ok(pinned_trim(pool, 0));
	assert_error(pinned_alloc(pool, CAP, &all), ENOMEM, "device_max");
	replay_in_a_full_pool(pool, graphs[1], stream);
	assert_ok(pinned_private_release(priv));
	for (size_t i = 0; i < ARRAY_SIZE(graphs); i++) {
		replay_in_a_full_pool(pool, graphs[i], stream);
		assert_cuda(cuGraphExecDestroy(graphs[i]));
	}
	assert_cmp(kernel_errors(), ==, 0);
	assert_eventually(!pinned_alloc(pool, CAP, &all));
	pool_finish(pool);
}

static void stream_follow(CUstream stream, CUstream leader)
{
	CUevent event;

	assert_cuda(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
	assert_cuda(cuEventRecord(event, leader));
	assert_cuda(cuStreamWaitEvent(stream, event, 0));
	assert_cuda(cuEventDestroy(event));
}

/* The pool is shown only @seen. Returns NULL for a capture that was to be @ruined. */
static CUgraphExec capture_show(struct pinned_pool *pool, CUstream origin, CUstream seen,
				bool ruined)
{
	void *scratch;
	CUgraph graph;

	capture_begin(origin);
	stream_follow(seen, origin);
	kernel_spin(seen, 1);
	scratch = block_new_on(pool, MIB, seen);
	kernel_fill(seen, scratch, MIB, 9);
	kernel_check(seen, scratch, MIB, 9);
	assert_ok(pinned_free_async(pool, scratch, seen));
	stream_follow(origin, seen);
	if (!ruined)
		return capture_end(origin);
	assert_cmp(cuStreamSynchronize(origin), ==, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	assert_cmp(cuStreamEndCapture(origin, &graph), ==, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
	if (ON_FAKE)
		fake_cuda_violations_clear();
	return NULL;
}

static void the_pool_learns_that_a_capture_has_ended(void **state)
{
	struct pinned_pool *pool = device_pool_capped(), *small = device_pool(0, "device_max:2M");

	for (int variant = 0; variant < 8; variant++) {
		CUstream origin = variant & 1 ? CU_STREAM_PER_THREAD : stream_new(), stream;
		CUgraphExec graph = capture_show(pool, origin, variant & 2 ? stream_new() : origin,
						 variant & 4);

		/* Only a context-wide fence can pass this block on, and a capture bars one. */
		for (int i = 0; i < 2; i++) {
			stream = stream_new();
			assert_ok(pinned_free_async(small, block_new_on(small, GRANULE, stream),
						    stream));
		}
		if (graph) {
			assert_cuda(cuGraphLaunch(graph, stream));
			assert_cuda(cuGraphExecDestroy(graph));
		}
	}
	assert_ok(pinned_pool_destroy(small));
	pool_finish(pool);
}

static void delayed_copies_get_the_original_bytes(void **state)
{
	struct pinned_pool *pool = (kernels_load(), host_pool("cuda:require,host_max:32M"));
	CUstream streams[] = { stream_new(), stream_new() };
	void *targets[] = { gpu_buffer(4 * MIB), gpu_buffer(4 * MIB) };
	struct rng rng = rng_seeded(0);

	for (size_t round = 0; round < 20 + scaled(280); round++) {
		size_t size = 4 * rng_size(&rng, 20);
		uint32_t tag = rng_next(&rng);
		void *block = block_new(pool, size);

		words_fill(block, size, tag);
		kernel_spin(streams[rng_below(&rng, 2)], 2);
		for (int i = 0; i < 2; i++) {
			stream_copy(streams[i], targets[i], block, size);
			kernel_check(streams[i], targets[i], size, tag);
		}
		if (round % 2)
			assert_ok(pinned_record_stream(pool, block, streams[0]));
		else
			assert_ok(pinned_record_work(pool, block, streams[0]));
		assert_ok(pinned_free_async(pool, block, streams[1]));
	}
	pool_finish(pool);
}

static void a_second_mapping_survives_a_trim(void **state)
{
	struct pinned_pool *pool = (kernels_load(), host_pool("cuda:require,host_max:64M"));
	void *blocks[8], *large, *target = gpu_buffer(32 * MIB), *expected = malloc(32 * MIB);

	for (size_t i = 0; i < ARRAY_SIZE(blocks); i++)
		blocks[i] = block_new(pool, 8 * MIB);
	for (size_t i = 0; i < ARRAY_SIZE(blocks); i += 2)
		assert_ok(pinned_free(pool, blocks[i]));
	large = block_new(pool, 32 * MIB);
	assert_cmp(stats_of(pool).remaps, ==, 1);
	for (size_t i = 1; i < ARRAY_SIZE(blocks); i += 2)
		assert_ok(pinned_free(pool, blocks[i]));
	assert_ok(pinned_trim(pool, 0));
	assert_cmp(stats_of(pool).reserved_bytes, ==, 32 * MIB);
	assert_that(!ON_FAKE || !fake_cuda_violations(FAKE_CUDA_ANY));

	/* The CPU's writes reach the GPU, by copy and in place, and the other way round. */
	words_fill(large, 32 * MIB, 5);
	stream_copy(NULL, target, large, 32 * MIB);
	kernel_check(NULL, target, 32 * MIB, 5);
	kernel_check(NULL, large, 32 * MIB, 5);
	assert_that(expected);
	words_fill(expected, 32 * MIB, 6);
	stream_copy(NULL, target, expected, 32 * MIB);
	stream_copy(NULL, large, target, 32 * MIB);
	assert_cuda(cuCtxSynchronize());
	assert_cmp(memcmp(large, expected, 32 * MIB), ==, 0);
	free(expected);
	pool_finish(pool);
}

struct race {
	struct pinned_pool *host, *device;
	void *buffer;
	atomic_uint growths;
	atomic_bool over;
};

/* Each capture stays open until the pools have grown and shrunk once more. */
static void captures_repeat(struct race *race)
{
	CUstream stream = stream_new();

	for (uint32_t tag = 0; tag < 2 + scaled(8); tag++) {
		unsigned int growths;
		CUgraphExec graph;

		capture_begin(stream);
		growths = race->growths;
		kernel_fill(stream, race->buffer, MIB, tag);
		assert_eventually(race->growths > growths + 1);
		kernel_check(stream, race->buffer, MIB, tag);
		graph = capture_end(stream);
		assert_cuda(cuGraphLaunch(graph, stream));
		assert_cuda(cuGraphExecDestroy(graph));
	}
	race->over = true;
}

static void growths_repeat(struct race *race)
{
	CUstream stream = stream_new();

	for (; !race->over; race->growths++) {
		void *host = block_new(race->host, 8 * MIB),
		     *device = block_new(race->device, 8 * MIB);

		stream_copy(stream, device, host, 8 * MIB);
		assert_ok(pinned_record_work(race->device, device, stream));
		assert_ok(pinned_free_async(race->host, host, stream));
		assert_ok(pinned_wait(race->device, device, -1));
		assert_ok(pinned_free(race->device, device));
		assert_ok(pinned_trim(race->host, 0));
		assert_ok(pinned_trim(race->device, 0));
	}
}

static void race_run(unsigned int index, void *race)
{
	gpu_use(0);
	if (index)
		growths_repeat(race);
	else
		captures_repeat(race);
}

static void pools_grow_during_unannounced_captures(void **state)
{
	struct race race = { .device = device_pool_capped() };

	race.host = host_pool("cuda:require");
	race.buffer = gpu_buffer(MIB);
	threads_run(2, race_run, &race);
	assert_cmp(stats_of(race.device).driver_calls, >=, race.growths);
	assert_ok(pinned_pool_destroy(race.host));
	pool_finish(race.device);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_checks_see_a_wrong_word),
		cmocka_unit_test(graphs_replay_after_churn_trim_and_failure),
		cmocka_unit_test(the_pool_learns_that_a_capture_has_ended),
		cmocka_unit_test(delayed_copies_get_the_original_bytes),
		cmocka_unit_test(a_second_mapping_survives_a_trim),
		cmocka_unit_test(pools_grow_during_unannounced_captures),
		cmocka_unit_test(contents_survive_churn_on_many_streams),
	};

	GROUP_RUN("kernels", tests);
	return groups_finish();
}
