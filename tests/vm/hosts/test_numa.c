// SPDX-License-Identifier: MIT
/* Placement on two nodes, as the kernel reports it. */
#include <sched.h>
#include <sys/syscall.h>

#include "host.h"

#define SIZE (16 * MIB)

static const char *const backends[] = { "thp", "pages", "hugetlb", "kmod" };

static void *block_expect_node(struct pinned_pool *pool, size_t size, int node)
{
	void *block = block_checked(pool, size);

	assert_cmp(memory_node(block, size), ==, node);
	assert_cmp(stats_of(pool).node, ==, node);
	return block;
}

static void every_backend_uses_the_node_asked_for(void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(backends); i++) {
		backend_provide(backends[i], SIZE, SIZE);
		for (int node = 0; node < NODES; node++) {
			struct pinned_pool *pool;

			assert_ok(cpu_bind_to_node(!node));
			pool = pool_with("backend:%s,node:%d,numa:require", backends[i], node);
			block_expect_node(pool, SIZE, node);
			assert_string_equal(pinned_backend_name(stats_of(pool).backend),
					    backends[i]);
			assert_cmp(stats_of(pool).fallbacks, ==, 0);
			assert_ok(pinned_pool_destroy(pool));
		}
	}
}

static void cached_blocks_of_another_node_are_not_used(void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(backends); i++) {
		struct pinned_pool *pool;
		void *small, *large;

		backend_provide(backends[i], 4 * SIZE, 4 * SIZE);
		pool = pool_with("backend:%s,node:0", backends[i]);
		small = block_new(pool, 4096);
		large = block_expect_node(pool, SIZE, 0);
		assert_ok(pinned_free(pool, block_new(pool, 4096)));
		assert_ok(pinned_free(pool, block_new(pool, SIZE)));

		assert_ok(pinned_pool_set(pool, "node:1"));
		block_expect_node(pool, SIZE, 1);
		assert_cmp(memory_node(block_new(pool, 4096), 1), ==, 1);

		/* Nor are those that were live at the change. */
		assert_ok(pinned_free(pool, small));
		assert_ok(pinned_free(pool, large));
		block_expect_node(pool, SIZE, 1);
		assert_cmp(memory_node(block_new(pool, 4096), 1), ==, 1);
		assert_ok(pinned_pool_destroy(pool));
	}
}

static void the_default_is_the_gpus_node(void **state)
{
	gpu_place(1);
	assert_ok(cpu_bind_to_node(0));
	block_expect_node(host_pool(NULL), SIZE, 1);
}

static void a_gpu_with_no_node_gets_the_callers(void **state)
{
	struct pinned_pool *pool;

	gpu_place(-1);
	assert_ok(cpu_bind_to_node(1));
	pool = host_pool(NULL);
	block_expect_node(pool, SIZE, 1);
	assert_false(stats_of(pool).fallbacks & PINNED_FALLBACK_NUMA);
}

static void a_node_with_none_of_our_cpus_still_serves(void **state)
{
	cpuset_limit("0-1", "0-1");
	gpu_place(1);
	block_expect_node(host_pool(NULL), SIZE, 1);
}

static void forbidden_mbind_in_a_cpuset_without_the_gpus_node(void **state)
{
	cpu_set_t before, after;
	struct pinned_pool *pool;

	cpuset_limit("0-1", "0");
	gpu_place(1);
	syscalls_forbid((const int[]){ SYS_mbind, SYS_set_mempolicy, -1 });
	assert_that(!sched_getaffinity(0, sizeof(before), &before));

	pool = host_pool(NULL);
	for (int i = 0; i < 3; i++)
		block_expect_node(pool, 4 * SIZE, 0);
	assert_non_null(pinned_fallback_reason(pool, PINNED_FALLBACK_NUMA));
	assert_cmp(log_count(PINNED_LOG_WARNING, ""), ==, 1);
	assert_cmp(stats_of(pool).threads, ==, 2);
	assert_that(!sched_getaffinity(0, sizeof(after), &after));
	assert_true(CPU_EQUAL(&before, &after));
}

static void reserves_outside_the_cpuset_are_left_alone(void **state)
{
	struct pinned_pool *pool;

	backend_provide("kmod", SIZE, 4 * SIZE);
	backend_provide("hugetlb", 0, 4 * SIZE);
	cpuset_limit("0-1", "0");
	assert_cmp(lease_create(HUGE, 1), ==, -EINVAL);
	assert_cmp(lease_create(2 * SIZE, ANY), ==, -ENOMEM);

	pool = host_pool("node:1");
	block_expect_node(pool, SIZE, 0);
	assert_cmp(stats_of(pool).backend, ==, PINNED_BACKEND_KMOD);
	block_expect_node(pool, SIZE, 0);
	assert_non_null(pinned_fallback_reason(pool, PINNED_FALLBACK_NUMA));
}

static void reserve_on_the_other_node(const char *backend)
{
	struct pinned_pool *pool;
	void *block;

	backend_provide(backend, 4 * SIZE, 0);
	pool = pool_with("backend:%s,node:1,numa:require", backend);
	assert_error(pinned_alloc(pool, SIZE, &block), ENOMEM, "node");
	assert_cmp(backend_free_bytes(backend), ==, 4 * SIZE);

	pool = pool_with("backend:%s,node:1", backend);
	if (!pinned_alloc(pool, SIZE, &block)) {
		assert_cmp(memory_node(block, SIZE), ==, stats_of(pool).node);
		assert_non_null(pinned_fallback_reason(pool, PINNED_FALLBACK_NUMA));
	}

	/* The right node matters more than the faster backend. */
	pool = host_pool("node:1");
	block_expect_node(pool, SIZE, 1);
	assert_non_null(pinned_fallback_reason(
		pool, strcmp(backend, "kmod") ? PINNED_FALLBACK_HUGETLB : PINNED_FALLBACK_KMOD));
}

static void hugetlb_pages_on_the_other_node(void **state)
{
	reserve_on_the_other_node("hugetlb");
}

static void module_pages_on_the_other_node(void **state)
{
	reserve_on_the_other_node("kmod");
}

static void a_full_node_spills_over_or_refuses(void **state)
{
	const size_t size = 512 * MIB;
	struct pinned_pool *pool;
	void *block;

	backend_provide("kmod", 0, 0);
	assert_cmp(node_resize(1, 1L << 40), ==, -ENOMEM);

	pool = host_pool("backend:thp,node:1,numa:require");
	assert_error(pinned_alloc(pool, size, &block), ENOMEM, "node");

	pool = host_pool("backend:thp,node:1");
	block = block_checked(pool, size);
	assert_cmp(stats_of(pool).node, !=, 1);
	assert_non_null(pinned_fallback_reason(pool, PINNED_FALLBACK_NUMA));
	assert_ok(pinned_pool_destroy(pool));

	/* With nowhere to spill to, asking would wake the OOM killer. */
	cpuset_limit("0-3", "1");
	assert_error(pinned_alloc(host_pool("backend:thp"), size, &block), ENOMEM, "cpuset");
}

int main(void)
{
	static const struct CMUnitTest tests[] = {
		host_test(every_backend_uses_the_node_asked_for),
		host_test(cached_blocks_of_another_node_are_not_used),
		host_test(the_default_is_the_gpus_node),
		host_test(a_gpu_with_no_node_gets_the_callers),
		host_test(a_node_with_none_of_our_cpus_still_serves),
		host_test(forbidden_mbind_in_a_cpuset_without_the_gpus_node),
		host_test(reserves_outside_the_cpuset_are_left_alone),
		host_test(hugetlb_pages_on_the_other_node),
		host_test(module_pages_on_the_other_node),
		host_test(a_full_node_spills_over_or_refuses),
	};

	GROUP_RUN("numa", tests);
	return groups_finish();
}
