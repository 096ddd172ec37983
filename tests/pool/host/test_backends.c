// SPDX-License-Identifier: MIT
/* Where host pages come from, and what a pool does and says without its first choice. */
#include <numaif.h>
#include <sched.h>

#include "support/fake.h"

#define SIZE (8 * MIB)

static void need_shared_thp(void)
{
	if (!os_has_shared_thp())
		test_skip("this kernel gives memory files no huge pages");
}

static void need_no_reserved_pages(void)
{
	if (os_field("/proc/meminfo", "Hugetlb:") || !access("/dev/pinned", F_OK))
		test_skip("needs a machine without hugetlb pages or the module");
}

static void need_numa(void)
{
	if (get_mempolicy(NULL, NULL, 0, NULL, 0))
		test_skip("NUMA calls are not available");
}

/* Makes a pool, checks that a block of it is usable, and destroys it. */
static struct pinned_stats pool_exercise(const char *settings)
{
	struct pinned_pool *pool = host_pool(settings);
	void *block = block_new(pool, SIZE);
	struct pinned_stats stats = stats_of(pool);

	/* The fake driver's own memory takes no pages until it is written. */
	assert_true(stats.backend == PINNED_BACKEND_DRIVER || os_resident(block, SIZE));
	pattern_fill(block, SIZE, 1);
	if (stats.registered) {
		gpu_use(0);
		assert_true(gpu_matches(block, SIZE, 1));
		assert_cmp(fake_cuda_state().pageable_copies, <=,
			   fake_cuda_calls("cuMemcpyAsync") / 2);
	}
	for (unsigned int bit = 1; bit <= PINNED_FALLBACK_RELEASE; bit <<= 1)
		assert_cmp(!!pinned_fallback_reason(pool, bit), ==, !!(stats.fallbacks & bit));
	assert_ok(pinned_pool_destroy(pool));
	return stats;
}

/* The refusal may come when the pool is made or when it first grows. */
static void pool_expect_refusal(const char *settings, const char *cause)
{
	struct pinned_pool *pool;
	void *block;

	if (!host_pool_try(settings, &pool)) {
		assert_cmp(pinned_alloc(pool, SIZE, &block), <, 0);
		assert_cmp(stats_of(pool).reserved_bytes, ==, 0);
		assert_cmp(os_usage().file_bytes, ==, 0);
		assert_ok(pinned_pool_destroy(pool));
	}
	require(strcasestr(pinned_last_error(), cause), "%s: \"%s\" is not in: %s", settings, cause,
		pinned_last_error());
}

static void the_default_is_huge_pages_with_no_warning(void **state)
{
	struct pinned_pool *pool = host_pool(NULL);
	struct pinned_stats stats;

	need_shared_thp();
	need_no_reserved_pages();
	need_numa();
	block_new(pool, SIZE);
	stats = stats_of(pool);
	assert_cmp(stats.backend, ==, PINNED_BACKEND_THP);
	assert_cmp(stats.page_size, ==, 2 * MIB);
	assert_cmp(stats.huge_bytes, ==, SIZE);
	assert_cmp(os_mapped("ShmemPmdMapped:"), ==, SIZE);
	assert_true(stats.registered && stats.locked);
	assert_cmp(stats.fallbacks, ==, PINNED_FALLBACK_KMOD);
	assert_cmp(log_count(PINNED_LOG_WARNING, ""), ==, 0);
	assert_cmp(log_count(PINNED_LOG_INFO, "module"), ==, 1);
	assert_ok(pinned_pool_destroy(pool));
}

static void small_pages_can_be_chosen(void **state)
{
	static const char *const settings[] = { "backend:pages", "huge:off" };

	for (size_t i = 0; i < ARRAY_SIZE(settings); i++) {
		struct pinned_stats stats = pool_exercise(settings[i]);

		assert_cmp(stats.backend, ==, PINNED_BACKEND_PAGES);
		assert_cmp(stats.page_size, ==, getpagesize());
		assert_cmp(stats.huge_bytes, ==, 0);
		assert_false(stats.fallbacks & PINNED_FALLBACK_HUGE);
	}
}

static void the_driver_backend_registers_nothing(void **state)
{
	struct pinned_stats stats = pool_exercise("backend:driver");

	assert_cmp(stats.backend, ==, PINNED_BACKEND_DRIVER);
	assert_true(stats.registered);
	assert_cmp(fake_cuda_calls("cuMemHostRegister"), ==, 0);
}

static void idle_driver_memory_serves_a_larger_block(void **state)
{
	struct pinned_pool *pool = host_pool("backend:driver,host_max:16M");
	void *first = block_new(pool, SIZE), *second = block_new(pool, SIZE), *both;

	assert_ok(pinned_free_idle(pool, first));
	assert_ok(pinned_free_idle(pool, second));
	both = block_new(pool, 2 * SIZE);
	assert_ok(pinned_trim(pool, 0));
	pattern_fill(both, 2 * SIZE, 1);
	gpu_use(0);
	assert_true(gpu_matches(both, 2 * SIZE, 1));
	assert_cmp(fake_cuda_state().host_bytes, ==, 2 * SIZE);
	assert_ok(pinned_pool_destroy(pool));
}

static void a_forced_backend_that_cannot_serve_is_an_error(void **state)
{
	need_no_reserved_pages();
	pool_expect_refusal("backend:hugetlb", "hugetlb");
	pool_expect_refusal("backend:kmod", "/dev/pinned");
	pool_expect_refusal("backend:driver,cuda:off", "CUDA");
	pool_expect_refusal("backend:pages,huge:require", "huge");
	fake_cuda_fail_from("cuMemCreate", 1, CUDA_ERROR_NOT_SUPPORTED);
	pool_expect_refusal("backend:driver", "support");
}

static void a_block_that_the_driver_will_not_register_comes_from_the_driver(void **state)
{
	struct pinned_pool *pool = host_pool(NULL), *forced = host_pool("backend:pages");
	size_t size = scaled(3 * GIB);
	char *block;

	fake_cuda_set("FAKE_CUDA_REGISTER_MAX", scaled(2 * GIB));
	block = block_new(pool, size);
	assert_cmp(stats_of(pool).backend, ==, PINNED_BACKEND_DRIVER);
	assert_cmp(stats_of(pool).reserved_bytes, ==, size);
	assert_cmp(os_usage().file_bytes, ==, 0);
	assert_non_null(pinned_fallback_reason(pool, PINNED_FALLBACK_REGISTER));
	assert_cmp(log_count(PINNED_LOG_WARNING, "regist"), ==, 1);
	gpu_use(0);
	assert_true(fake_cuda_reachable(0, block, size));
	pattern_fill(block + size - MIB, MIB, 1);
	assert_true(gpu_matches(block + size - MIB, MIB, 1));
	assert_ok(pinned_pool_destroy(pool));

	fake_cuda_set("FAKE_CUDA_REGISTER_MAX", SIZE);
	assert_cmp(pinned_alloc(forced, 2 * SIZE, (void **)&block), <, 0);
	assert_non_null(strcasestr(pinned_last_error(), "regist"));
	block_new(forced, SIZE);
	assert_ok(pinned_pool_destroy(forced));
}

static void so_does_a_block_whose_view_it_will_not_register(void **state)
{
	struct pinned_pool *pool = host_pool("host_max:2G");

	fake_cuda_set("FAKE_CUDA_REGISTER_MAX", 100 * MIB);
	assert_ok(pinned_free(pool, block_new(pool, 32 * MIB)));
	assert_true(fake_cuda_reachable(0, block_new(pool, 128 * MIB), 128 * MIB));
	assert_cmp(stats_of(pool).backend, ==, PINNED_BACKEND_DRIVER);
	assert_ok(pinned_pool_destroy(pool));
}

static void without_madv_collapse_pages_are_small_and_it_says_so_once(void **state)
{
	struct pinned_pool *pool = host_pool(NULL);
	struct pinned_stats stats;

	need_no_reserved_pages();
	syscall_forget_advice(MADV_COLLAPSE);
	syscall_forget_advice(MADV_HUGEPAGE);
	for (int i = 0; i < 3; i++)
		assert_true(os_resident(block_new(pool, SIZE), SIZE));
	if (os_mapped("ShmemPmdMapped:"))
		test_skip("this kernel gives memory files huge pages unasked");
	stats = stats_of(pool);
	assert_cmp(stats.backend, ==, PINNED_BACKEND_PAGES);
	assert_cmp(stats.page_size, ==, getpagesize());
	assert_cmp(stats.huge_bytes, ==, 0);
	assert_true(stats.fallbacks & PINNED_FALLBACK_HUGE);
	assert_cmp(log_count(PINNED_LOG_WARNING, "huge"), ==, 1);
	assert_ok(pinned_pool_destroy(pool));

	pool_expect_refusal("huge:require", "huge");
	pool_expect_refusal("backend:thp", "huge");
}

/* In a block of this size, one call collapses several huge pages. */
static void a_large_block_gets_all_its_huge_pages(void **state)
{
	struct pinned_pool *pool;

	if (!os_has_shared_thp())
		test_skip("this kernel gives memory files no huge pages");
	pool = host_pool("backend:thp,huge:require");
	block_new(pool, 96 * MIB);
	assert_cmp(stats_of(pool).huge_bytes, ==, 96 * MIB);
	assert_cmp(os_mapped("ShmemPmdMapped:"), >=, 96 * MIB);
	assert_ok(pinned_pool_destroy(pool));
}

static void a_mincore_that_always_says_yes_does_not_make_pages_count_as_huge(void **state)
{
	need_no_reserved_pages();
	syscall_fake_residence();
	for (int can_collapse = 1; can_collapse >= 0; can_collapse--) {
		bool all_huge = can_collapse && os_has_shared_thp();
		/* By default, a pool gives up on huge pages that are slow to come. */
		struct pinned_pool *pool = host_pool(all_huge ? "huge:require" : NULL);

		if (!can_collapse) {
			syscall_forget_advice(MADV_COLLAPSE);
			syscall_forget_advice(MADV_HUGEPAGE);
		}
		block_new(pool, SIZE);
		assert_cmp(stats_of(pool).huge_bytes, <=, os_mapped("ShmemPmdMapped:"));
		if (all_huge)
			assert_cmp(stats_of(pool).huge_bytes, ==, SIZE);
		assert_ok(pinned_pool_destroy(pool));
	}
}

static void once_huge_pages_run_out_they_are_not_asked_for_and_a_block_is_part_small(void **state)
{
	struct pinned_pool *pool = host_pool("threads:2");
	struct pinned_stats stats;
	uint64_t asked;

	need_no_reserved_pages();
	need_shared_thp();
	syscall_limit_collapses(4);
	assert_true(os_resident(block_new(pool, 64 * MIB), 64 * MIB));
	if (!syscall_collapses())
		test_skip("this kernel gives memory files huge pages unasked");
	stats = stats_of(pool);
	assert_cmp(stats.huge_bytes, ==, 8 * MIB);
	assert_cmp(stats.huge_bytes, ==, os_mapped("ShmemPmdMapped:"));
	assert_cmp(stats.backend, ==, PINNED_BACKEND_THP);
	assert_cmp(stats.page_size, ==, getpagesize());
	assert_cmp(log_count(PINNED_LOG_WARNING, "fragmented"), ==, 1);

	/* That was 32 chunks. */
	asked = syscall_collapses();
	assert_cmp(asked, <, 24);
	assert_true(os_resident(block_new(pool, 64 * MIB), 64 * MIB));
	assert_cmp(syscall_collapses(), ==, asked);
	assert_ok(pinned_pool_destroy(pool));

	/* Those who insist go on asking, and the others do again after a while. */
	syscall_limit_collapses(UINT64_MAX);
	assert_cmp(pool_exercise("huge:require").huge_bytes, ==, SIZE);
	assert_eventually((sleep_ms(100), pool_exercise(NULL).huge_bytes == SIZE));
}

static void large_base_pages_get_no_advice_that_cannot_help(void **state)
{
	struct pinned_pool *pool = host_pool(NULL);
	const char *reason;

	need_no_reserved_pages();
	syscall_fake_page_size(64 * KIB);
	block_new(pool, SIZE);
	assert_cmp(stats_of(pool).page_size, ==, 64 * KIB);
	reason = pinned_fallback_reason(pool, PINNED_FALLBACK_HUGE);
	assert_that(reason && strstr(reason, "64 KiB") && !strstr(reason, "shmem_enabled"));
	assert_cmp(log_count(PINNED_LOG_WARNING, ""), ==, 0);
	assert_ok(pinned_pool_destroy(pool));
	pool_expect_refusal("huge:require", "64 KiB");
}

static void by_default_the_driver_allocates_for_a_gpu_that_uses_the_hosts_page_tables(void **state)
{
	struct pinned_shared *shared;
	struct pinned_pool *pool;

	fake_cuda_set("FAKE_CUDA_HOST_PAGE_TABLES", 1);
	pool = host_pool(NULL);
	for (int i = 0; i < 2; i++) {
		assert_true(fake_cuda_reachable(0, block_new(pool, SIZE), SIZE));
		assert_cmp(stats_of(pool).backend, ==, PINNED_BACKEND_DRIVER);
	}
	assert_true(stats_of(pool).locked);
	assert_cmp(fake_cuda_calls("cuMemHostRegister"), ==, 0);
	assert_cmp(os_usage().file_bytes, ==, 0);
	assert_cmp(log_count(PINNED_LOG_WARNING, ""), ==, 0);

	/* The driver's memory cannot be shared. */
	assert_ok(pinned_shared_create(pool, SIZE, &shared));
	assert_ok(pinned_shared_close(shared));
	assert_ok(pinned_pool_destroy(pool));
}

static void without_madv_populate_write_pages_are_still_resident(void **state)
{
	syscall_forget_advice(MADV_POPULATE_WRITE);
	pool_exercise("backend:pages,cuda:off");
	pool_exercise("cuda:off");
	syscall_forget_advice(MADV_COLLAPSE);
	pool_exercise("cuda:off");
}

static void without_a_gpu_memory_is_resident_and_not_registered(void **state)
{
	struct pinned_pool *pool;
	struct pinned_stats stats;

	fake_cuda_set("FAKE_CUDA_DEVICES", 0);
	stats = pool_exercise(NULL);
	assert_false(stats.registered);
	assert_cmp(stats.device, ==, -1);
	assert_true(stats.fallbacks & PINNED_FALLBACK_CUDA);
	assert_cmp(log_count(PINNED_LOG_WARNING, "not registered"), ==, 1);
	if (os_has_shared_thp())
		assert_cmp(stats.huge_bytes, ==, SIZE);

	assert_error(host_pool_try("cuda:require", &pool), ENODEV, "CUDA");
	assert_error(pinned_device_pool_create(0, NULL, &pool), ENODEV, "CUDA");
	assert_null(pinned_torch_alloc(1, 0, NULL));
}

static void cuda_off_never_calls_the_driver_and_ignores_streams(void **state)
{
	struct pinned_pool *pool = host_pool("cuda:off");
	CUstream stream = (CUstream)0x1234;
	void *block = block_new_on(pool, MIB, stream);

	assert_ok(pinned_record_stream(pool, block, stream));
	assert_ok(pinned_record_work(pool, block, stream));
	assert_ok(pinned_wait(pool, block, 0));
	assert_ok(pinned_free_async(pool, block, stream));
	assert_cmp(stats_of(pool).pending_bytes, ==, 0);
	assert_false(stats_of(pool).fallbacks & PINNED_FALLBACK_CUDA);
	assert_ok(pinned_pool_destroy(pool));
	assert_cmp(fake_cuda_calls(NULL), ==, 0);
}

static void unregistered_memory_is_locked_where_the_limit_allows(void **state)
{
	struct pinned_pool *pool = host_pool("cuda:off,backend:pages");
	struct pinned_stats stats;

	block_new(pool, MIB);
	assert_cmp(syscall_count("mlock"), >, 0);
	/* The sanitizers replace mlock() with a function that does nothing. */
	if (!SANITIZED)
		assert_cmp(os_field("/proc/self/status", "VmLck:"), ==,
			   stats_of(pool).locked ? 2 * MIB : 0);
	assert_ok(pinned_pool_destroy(pool));

	log_collect();
	syscall_fail_from("mlock", 1, ENOMEM);
	stats = pool_exercise("cuda:off");
	assert_false(stats.locked);
	assert_true(stats.fallbacks & PINNED_FALLBACK_LOCK);
	assert_cmp(log_count(PINNED_LOG_WARNING, "lock"), ==, 1);
}

static void memory_is_not_locked_for_a_gpu_that_uses_the_hosts_page_tables(void **state)
{
	struct pinned_stats stats;

	fake_cuda_set("FAKE_CUDA_HOST_PAGE_TABLES", 1);
	stats = pool_exercise("backend:pages");
	assert_true(stats.registered);
	assert_false(stats.locked);
	assert_cmp(log_count(PINNED_LOG_WARNING, ""), ==, 0);
}

static void each_pool_warns_once_of_a_fallback(void **state)
{
	syscall_fail_from("mlock", 1, ENOMEM);
	for (unsigned int pools = 1; pools <= 2; pools++) {
		struct pinned_pool *pool = host_pool("cuda:off,backend:pages");

		block_new(pool, SIZE);
		block_new(pool, SIZE);
		assert_cmp(log_count(PINNED_LOG_WARNING, "mlock"), ==, pools);
		assert_ok(pinned_pool_destroy(pool));
	}
}

static void pages_are_on_the_node_that_stats_name(void **state)
{
	struct pinned_pool *pool;
	int node = -1;

	need_numa();
	pool = host_pool("node:0,numa:require");
	assert_that(
		!get_mempolicy(&node, NULL, 0, block_new(pool, SIZE), MPOL_F_NODE | MPOL_F_ADDR));
	assert_cmp(node, ==, 0);
	assert_cmp(stats_of(pool).node, ==, 0);
	assert_ok(pinned_pool_destroy(pool));
	pool_expect_refusal("node:999,numa:require", "node");
}

static void a_gpu_with_no_node_gets_one_that_exists(void **state)
{
	struct pinned_stats stats;
	char path[64];

	need_numa();
	stats = pool_exercise(NULL);
	snprintf(path, sizeof(path), "/sys/devices/system/node/node%d", stats.node);
	assert_return_code(access(path, F_OK), errno);
	assert_false(stats.fallbacks & PINNED_FALLBACK_NUMA);
}

static void a_machine_with_one_node_needs_no_numa_call(void **state)
{
	struct pinned_stats stats;

	if (!access("/sys/devices/system/node/node1", F_OK))
		test_skip("this machine has several nodes");
	syscall_fail_from("mbind", 1, EPERM);
	syscall_fail_from("get_mempolicy", 1, EPERM);
	stats = pool_exercise("node:0,numa:require");
	assert_cmp(stats.node, ==, 0);
	assert_false(stats.fallbacks & PINNED_FALLBACK_NUMA);
}

static void workers_persist_and_leave_the_callers_affinity_alone(void **state)
{
	struct pinned_pool *pool = host_pool("threads:3,cuda:off");
	cpu_set_t before, after;
	uint64_t started;

	assert_that(!sched_getaffinity(0, sizeof(before), &before));
	block_new(pool, 64 * MIB);
	started = syscall_count("pthread_create");
	assert_in_range(stats_of(pool).threads, 2, 3);
	block_new(pool, 64 * MIB);
	assert_cmp(syscall_count("pthread_create"), ==, started);
	assert_that(!sched_getaffinity(0, sizeof(after), &after));
	assert_true(CPU_EQUAL(&before, &after));
	assert_ok(pinned_pool_destroy(pool));
}

static void lowering_threads_leaves_the_other_workers_idle(void **state)
{
	struct pinned_pool *pool = host_pool("threads:4,cuda:off,backend:pages");

	block_new(pool, 32 * MIB);
	assert_ok(pinned_pool_set(pool, "threads:1"));
	syscalls_reset();
	block_new(pool, 64 * MIB);
	assert_cmp(syscall_peak_threads("madvise"), ==, 1);
	assert_cmp(stats_of(pool).threads, ==, 4);
	assert_ok(pinned_pool_destroy(pool));
}

static void without_threads_the_caller_does_the_work(void **state)
{
	struct pinned_pool *pool = host_pool("threads:4");

	syscall_fail_from("pthread_create", 1, EAGAIN);
	assert_true(os_resident(block_new(pool, 64 * MIB), 64 * MIB));
	assert_ok(pinned_reserve(pool, 128 * MIB, 0));
	assert_cmp(stats_of(pool).reserved_bytes, ==, 128 * MIB);
	assert_cmp(stats_of(pool).threads, ==, 0);
	assert_non_null(pinned_fallback_reason(pool, PINNED_FALLBACK_THREADS));
	assert_ok(pinned_pool_destroy(pool));
}

static void backends_have_the_names_that_settings_use(void **state)
{
	struct pinned_pool *pool = host_pool(NULL);
	char settings[32];

	for (int backend = PINNED_BACKEND_KMOD; backend <= PINNED_BACKEND_DRIVER; backend++) {
		snprintf(settings, sizeof(settings), "backend:%s", pinned_backend_name(backend));
		assert_ok(pinned_pool_set(pool, settings));
		assert_string_equal(setting_of(pool, "backend"), pinned_backend_name(backend));
	}
	assert_null(pinned_backend_name(100));
	assert_null(pinned_backend_name(-1));
	assert_ok(pinned_pool_destroy(pool));
}

int main(void)
{
	static const struct CMUnitTest tests[] = {
		fake_test(the_default_is_huge_pages_with_no_warning),
		fake_test(small_pages_can_be_chosen),
		fake_test(the_driver_backend_registers_nothing),
		fake_test(idle_driver_memory_serves_a_larger_block),
		fake_test(a_forced_backend_that_cannot_serve_is_an_error),
		fake_test(a_block_that_the_driver_will_not_register_comes_from_the_driver),
		fake_test(so_does_a_block_whose_view_it_will_not_register),
		fake_test(without_madv_collapse_pages_are_small_and_it_says_so_once),
		fake_test(a_large_block_gets_all_its_huge_pages),
		fake_test(a_mincore_that_always_says_yes_does_not_make_pages_count_as_huge),
		fake_test(once_huge_pages_run_out_they_are_not_asked_for_and_a_block_is_part_small),
		fake_test(large_base_pages_get_no_advice_that_cannot_help),
		fake_test(
			by_default_the_driver_allocates_for_a_gpu_that_uses_the_hosts_page_tables),
		fake_test(without_madv_populate_write_pages_are_still_resident),
		fake_test(without_a_gpu_memory_is_resident_and_not_registered),
		fake_test(cuda_off_never_calls_the_driver_and_ignores_streams),
		fake_test(unregistered_memory_is_locked_where_the_limit_allows),
		fake_test(memory_is_not_locked_for_a_gpu_that_uses_the_hosts_page_tables),
		fake_test(each_pool_warns_once_of_a_fallback),
		fake_test(pages_are_on_the_node_that_stats_name),
		fake_test(a_gpu_with_no_node_gets_one_that_exists),
		fake_test(a_machine_with_one_node_needs_no_numa_call),
		fake_test(workers_persist_and_leave_the_callers_affinity_alone),
		fake_test(lowering_threads_leaves_the_other_workers_idle),
		fake_test(without_threads_the_caller_does_the_work),
		fake_test(backends_have_the_names_that_settings_use),
	};

	GROUP_RUN("backends", tests);
	return groups_finish();
}
