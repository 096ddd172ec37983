// SPDX-License-Identifier: MIT
/* Graph capture and private pools. */
#include "contract.h"

#define SIZE (4 * MIB)

static bool pool_drains(void)
{
	assert_ok(pinned_trim(pool, 0));
	return !stats_of(pool).reserved_bytes;
}

static void pool_scribble(void)
{
	void *blocks[8];

	for (size_t i = 0; i < ARRAY_SIZE(blocks); i++) {
		blocks[i] = block_new(pool, SIZE);
		gpu_fill(blocks[i], SIZE, 99);
	}
	for (size_t i = 0; i < ARRAY_SIZE(blocks); i++)
		assert_ok(pinned_free(pool, blocks[i]));
	assert_ok(pinned_trim(pool, 0));
}

static void graph_run(CUgraphExec graph, CUstream stream)
{
	assert_cuda(cuGraphLaunch(graph, stream));
	assert_cuda(cuStreamSynchronize(stream));
}

static void a_graphs_block_is_kept_until_the_graph_goes(void **state)
{
	void *block = block_new(pool, SIZE), *copy = gpu_buffer(SIZE);
	CUstream stream = stream_new();
	CUgraphExec graph;

	gpu_fill(block, SIZE, 1);
	capture_begin(stream);
	stream_copy(stream, copy, block, SIZE);
	assert_ok(pinned_record_stream(pool, block, stream));
	graph = capture_end(stream);
	assert_ok(pinned_free(pool, block));

	pool_scribble();
	assert_cmp(stats_of(pool).pending_bytes, ==, SIZE);
	assert_true(stats_of(pool).in_graph);
	graph_run(graph, stream);
	assert_true(gpu_matches(copy, SIZE, 1));
	assert_cuda(cuGraphExecDestroy(graph));
	assert_eventually(!stats_of(pool).in_graph);
	assert_eventually(pool_drains());
}

static void a_block_made_and_freed_in_a_capture_belongs_to_the_graph(void **state)
{
	void *in = gpu_buffer(SIZE), *out = gpu_buffer(SIZE), *block, *bystander;
	CUstream stream = stream_new();
	CUgraphExec graph;

	gpu_fill(in, SIZE, 1);
	capture_begin(stream);
	block = block_new_on(pool, SIZE, stream);
	stream_copy(stream, block, in, SIZE);
	stream_copy(stream, out, block, SIZE);
	assert_ok(pinned_free_async(pool, block, stream));
	graph = capture_end(stream);

	pool_scribble();
	bystander = block_new_on(pool, SIZE, stream);
	gpu_fill(bystander, SIZE, 2);
	graph_run(graph, stream);
	assert_true(gpu_matches(out, SIZE, 1));
	assert_true(gpu_matches(bystander, SIZE, 2));
	assert_ok(pinned_free(pool, bystander));
	assert_cuda(cuGraphExecDestroy(graph));
	assert_eventually(pool_drains());
}

static void a_capture_that_ended_unseen_holds_nothing_up(void **state)
{
	struct pinned_pool *other = pool_another();
	CUstream captured = stream_new(), stream = stream_new();
	void *block, *copy = gpu_buffer(SIZE);
	CUgraphExec graph;

	/* No call names this stream again, and its graph lives on. */
	capture_begin(captured);
	block = block_new_on(other, SIZE, captured);
	stream_copy(captured, copy, block, SIZE);
	graph = capture_end(captured);

	pool_cap(pool, SIZE);
	for (int i = 0; i < 2; i++)
		assert_ok(pinned_free(pool, block_new_on(pool, SIZE, i ? stream_new() : stream)));
	assert_eventually(pool_drains());
	/* The driver's own memory cannot be shared. */
	if (pool_device == PINNED_HOST && stats_of(pool).backend != PINNED_BACKEND_DRIVER) {
		struct pinned_shared *shared;

		assert_ok(pinned_shared_create(pool, SIZE, &shared));
		assert_ok(pinned_record_stream(pool, pinned_shared_data(shared), stream));
		assert_ok(pinned_shared_close(shared));
	}
	assert_cuda(cuGraphExecDestroy(graph));
	assert_ok(pinned_pool_destroy(other));
}

static void a_private_pool_keeps_its_blocks_until_released(void **state)
{
	CUstream stream = stream_new();
	struct pinned_private *priv;
	size_t allocated, reserved;
	void *block, *outsider;

	assert_ok(pinned_private_create(pool, 0, &priv));
	assert_ok(pinned_private_alloc(priv, SIZE, stream, &block));
	assert_ok(pinned_private_usage(priv, &allocated, NULL));
	assert_cmp(allocated, ==, SIZE);
	assert_ok(pinned_free_async(pool, block, stream));
	assert_cuda(cuStreamSynchronize(stream));
	outsider = block_new_on(pool, SIZE, stream);
	assert_false(blocks_overlap(outsider, SIZE, block, SIZE));
	assert_ok(pinned_private_usage(priv, &allocated, &reserved));
	assert_cmp(allocated, ==, 0);
	assert_cmp(reserved, ==, SIZE);

	assert_ok(pinned_private_route(priv, stream));
	assert_ptr_equal(block_new_on(pool, SIZE, stream), block);
	assert_ok(pinned_private_unroute(priv, stream));

	/* A block may outlive the last reference. */
	assert_ok(pinned_private_retain(priv));
	assert_ok(pinned_private_release(priv));
	assert_ok(pinned_private_release(priv));
	gpu_fill(block, SIZE, 1);
	pool_scribble();
	assert_true(gpu_matches(block, SIZE, 1));
	assert_ok(pinned_free(pool, block));
	assert_ok(pinned_free(pool, outsider));
	assert_eventually(pool_drains());
}

static void captures_share_a_private_pools_device_memory(void **state)
{
	void *in = gpu_buffer(SIZE), *out = gpu_buffer(SIZE), *blocks[2];
	CUstream stream = stream_new();
	struct pinned_private *priv;
	CUgraphExec graphs[2];

	assert_ok(pinned_private_create(pool, PINNED_LEND, &priv));
	for (int i = 0; i < 2; i++) {
		capture_begin(stream);
		assert_ok(pinned_private_route(priv, stream));
		blocks[i] = block_new_on(pool, SIZE, stream);
		stream_copy(stream, blocks[i], in, SIZE);
		stream_copy(stream, out, blocks[i], SIZE);
		assert_ok(pinned_free_async(pool, blocks[i], stream));
		assert_ok(pinned_private_unroute(priv, stream));
		graphs[i] = capture_end(stream);
	}
	/* The CPU may fill a host block before any replay, so each graph keeps its own. */
	assert_cmp(blocks[0] == blocks[1], ==, pool_device != PINNED_HOST);

	assert_ok(pinned_private_release(priv));
	pool_cap(pool, SIZE);
	assert_ok(pinned_pool_set(pool, "max_wait_ms:0"));
	for (int i = 0; i < 2; i++) {
		assert_error(pinned_alloc(pool, SIZE, &blocks[i]), ENOMEM, "_max");
		gpu_fill(in, SIZE, i);
		graph_run(graphs[i], stream);
		assert_true(gpu_matches(out, SIZE, i));
	}
	for (int i = 0; i < 2; i++)
		assert_cuda(cuGraphExecDestroy(graphs[i]));
	assert_eventually(pool_drains());
}

void graphs_run(const char *group)
{
	static const struct CMUnitTest tests[] = {
		contract_test(a_graphs_block_is_kept_until_the_graph_goes),
		contract_test(a_block_made_and_freed_in_a_capture_belongs_to_the_graph),
		contract_test(a_capture_that_ended_unseen_holds_nothing_up),
		contract_test(a_private_pool_keeps_its_blocks_until_released),
		contract_test(captures_share_a_private_pools_device_memory),
	};

	GROUP_RUN(group, tests);
}
