// SPDX-License-Identifier: MIT
/* Real cgroups, seccomp filters and resource limits: an error or a fallback, never a signal. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "host.h"

#define LIMIT (256 * MIB)

/* On the guest's disk, with its pages cached and clean. */
static int file_create(size_t size)
{
	int fd = open("/disk", O_TMPFILE | O_RDWR, 0600);
	static char chunk[MIB];

	assert_cmp(fd, >=, 0);
	pattern_fill(chunk, MIB, 1);
	for (size_t done = 0; done < size; done += MIB)
		assert_cmp(write(fd, chunk, MIB), ==, MIB);
	assert_that(!fsync(fd));
	return fd;
}

/* A refusal must come before the faulting: at the limit, any other allocation may be the last. */
static void limit_expect_untouched(void)
{
	bool v1 = cgroup_version() == 1;

	assert_cmp(cgroup_get("memory.failcnt", "memory.events", v1 ? "" : "max "), ==, 0);
	/* Version 2 keeps a peak from Linux 5.19. */
	if (cgroup_has("memory.max_usage_in_bytes", "memory.peak"))
		assert_cmp(cgroup_get("memory.max_usage_in_bytes", "memory.peak", ""), <,
			   LIMIT / 8);
}

static void limit_expect_refusal(void)
{
	const char *name = cgroup_version() == 1 ? "limit" : "memory.max";
	struct pinned_pool *pool = host_pool(NULL);
	struct pinned_shared *shared;
	void *block;

	assert_error(pinned_alloc(pool, 2 * LIMIT, &block), ENOMEM, name);
	assert_error(pinned_reserve(pool, 2 * LIMIT, 0), ENOMEM, "256 MiB");
	assert_error(pinned_shared_create(pool, 2 * LIMIT, &shared), ENOMEM, name);
	if (!pinned_reserve(pool, 2 * LIMIT, PINNED_BACKGROUND))
		assert_eventually(stats_of(pool).reserve_error == -ENOMEM);
	limit_expect_untouched();
	block_checked(pool, LIMIT / 2);
}

static void twice_the_limit_is_refused_before_faulting(void **state)
{
	memory_limit(LIMIT);
	limit_expect_refusal();
}

static void an_ancestors_limit_counts(void **state)
{
	memory_limit(LIMIT);
	cgroup_descend();
	memory_limit(8 * LIMIT);
	limit_expect_refusal();
}

static void the_limit_is_found_inside_a_container(void **state)
{
	cgroup_descend();
	memory_limit(LIMIT);
	/* Version 2 tells a container nothing of the limits above it. */
	if (cgroup_version() == 1)
		cgroup_descend();
	cgroup_contain();
	limit_expect_refusal();
}

static void a_limit_lowered_later_counts(void **state)
{
	struct pinned_pool *pool;
	void *block;

	memory_limit(8 * LIMIT);
	pool = host_pool(NULL);
	block_new(pool, MIB);
	cgroup_set("memory.limit_in_bytes", "memory.max", "%zu", LIMIT);
	assert_error(pinned_alloc(pool, 2 * LIMIT, &block), ENOMEM, "256 MiB");
}

static void clean_page_cache_is_not_in_the_way(void **state)
{
	memory_limit(LIMIT);
	file_create(LIMIT * 3 / 4);
	assert_cmp(cgroup_get("memory.usage_in_bytes", "memory.current", ""), >=, LIMIT * 3 / 4);
	block_checked(host_pool(NULL), LIMIT / 2);
}

static void reclaimable_dentries_are_not_in_the_way(void **state)
{
	char path[300];

	if (cgroup_version() == 1)
		test_skip("version 1 does not say how much kernel memory can be reclaimed");
	memory_limit(LIMIT / 2);
	for (int i = 0; cgroup_get("", "memory.current", "") < (long)LIMIT / 3; i++) {
		for (int j = 0; j < 10000; j++) {
			snprintf(path, sizeof(path), "/disk/%0200d.%d", i, j);
			assert_cmp(access(path, F_OK), ==, -1);
		}
	}
	block_checked(host_pool(NULL), LIMIT / 4);
}

static void growing_up_to_the_limit_ends_in_an_error(void **state)
{
	static const char *const backends[] = { "auto", "pages" };

	memory_limit(LIMIT);
	for (size_t i = 0; i < ARRAY_SIZE(backends); i++) {
		struct pinned_pool *pool = pool_with("backend:%s", backends[i]);
		void *block;
		int err;

		while (!(err = pinned_alloc(pool, 3 * MIB, &block)))
			;
		assert_cmp(err, ==, -ENOMEM);
		assert_cmp(stats_of(pool).reserved_bytes, >, LIMIT * 2 / 3);
		assert_ok(pinned_pool_destroy(pool));
	}
}

static void pool_ask_for_half(unsigned int index, void *served)
{
	void *block;
	int err = pinned_alloc(host_pool(NULL), LIMIT / 2, &block);

	assert_that(!err || err == -ENOMEM);
	*(atomic_int *)served += !err;
}

static void pools_growing_at_once_share_the_limit(void **state)
{
	atomic_int served = 0;

	memory_limit(LIMIT);
	threads_run(4, pool_ask_for_half, &served);
	assert_cmp(served, ==, 1);
}

#define RANKS 8
#define RANK_BYTES (96 * MIB)

struct ranks {
	pthread_barrier_t step;
	atomic_int started, served;
};

static void rank_run(void *arg)
{
	struct ranks *ranks = arg;
	struct pinned_pool *pool;
	void *block;
	int err;

	if (ranks->started++ % 2)
		assert_ok(user_become(USER, false));
	pool = host_pool("cuda:off");
	pthread_barrier_wait(&ranks->step);
	err = pinned_alloc(pool, RANK_BYTES, &block);
	assert_that(!err || err == -ENOMEM);
	ranks->served += !err;
	pthread_barrier_wait(&ranks->step);
}

static void of_eight_processes_four_are_served_and_four_refused(void **state)
{
	struct ranks *ranks = mmap(NULL, sizeof(*ranks), PROT_READ | PROT_WRITE,
				   MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pthread_barrierattr_t shared;
	pid_t children[RANKS];

	pthread_barrierattr_init(&shared);
	pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(&ranks->step, &shared, RANKS);
	memory_limit(RANK_BYTES * 19 / 4);
	for (int i = 0; i < RANKS; i++)
		children[i] = child_start(rank_run, ranks);
	for (int i = 0; i < RANKS; i++)
		child_join(children[i]);
	assert_cmp(ranks->served, ==, 4);
}

static void a_process_that_locks_all_its_memory_is_refused_too(void **state)
{
	struct pinned_pool *pool;
	void *block;

	memory_limit(LIMIT);
	pool = host_pool("cuda:off,threads:1");
	assert_that(!mlockall(MCL_FUTURE));
	assert_error(pinned_alloc(pool, 2 * LIMIT, &block), ENOMEM, "256 MiB");
	block_new(pool, LIMIT / 4);
}

static void reserved_pages_are_outside_the_memory_limit(void **state)
{
	backend_provide("kmod", LIMIT / 2, 0);
	backend_provide("hugetlb", LIMIT / 2, 0);
	memory_limit(LIMIT / 4);
	block_checked(host_pool("backend:kmod,node:0"), LIMIT / 2);
	block_checked(host_pool("backend:hugetlb,node:0"), LIMIT / 2);
}

static void hugetlb_expect_limit(void)
{
	struct pinned_pool *pool = host_pool("backend:hugetlb,node:0");
	void *block;

	assert_error(pinned_alloc(pool, 64 * MIB, &block), ENOMEM, "hugetlb");
	block_checked(pool, 16 * MIB);

	pool = host_pool("node:0");
	block_checked(pool, 64 * MIB);
	assert_cmp(stats_of(pool).backend, ==, PINNED_BACKEND_THP);
	assert_non_null(pinned_fallback_reason(pool, PINNED_FALLBACK_HUGETLB));
}

static void a_hugetlb_limit_gives_no_sigbus(void **state)
{
	backend_provide("hugetlb", 128 * MIB, 0);
	cgroup_descend();
	cgroup_set("hugetlb.2MB.limit_in_bytes", "hugetlb.2MB.max", "%zu", 32 * MIB);
	cgroup_descend();
	hugetlb_expect_limit();
}

static void a_hugetlb_limit_out_of_sight_gives_no_sigbus(void **state)
{
	backend_provide("hugetlb", 128 * MIB, 0);
	cgroup_descend();
	cgroup_set("hugetlb.2MB.limit_in_bytes", "hugetlb.2MB.max", "%zu", 32 * MIB);
	cgroup_descend();
	cgroup_contain();
	hugetlb_expect_limit();
}

static void a_hugetlb_reservation_limit_gives_no_sigbus(void **state)
{
	backend_provide("hugetlb", 128 * MIB, 0);
	cgroup_descend();
	cgroup_set("hugetlb.2MB.rsvd.limit_in_bytes", "hugetlb.2MB.rsvd.max", "%zu", 32 * MIB);
	hugetlb_expect_limit();
}

static void hugetlb_that_counts_as_memory_is_refused(void **state)
{
	void *block;

	if (cgroup_version() == 1)
		test_skip("only version 2 can count hugetlb pages as memory");
	if (system("grep -q memory_hugetlb_accounting /sys/kernel/cgroup/features"))
		test_skip("hugetlb pages can count as memory from Linux 6.7");
	assert_that(!mount(NULL, "/sys/fs/cgroup", NULL, MS_REMOUNT, "memory_hugetlb_accounting"));
	backend_provide("hugetlb", LIMIT, 0);
	memory_limit(LIMIT / 2);
	assert_error(pinned_alloc(host_pool("node:0"), LIMIT, &block), ENOMEM, "memory.max");
	limit_expect_untouched();
	block_checked(host_pool("backend:hugetlb,node:0"), LIMIT / 4);
	assert_that(!mount(NULL, "/sys/fs/cgroup", NULL, MS_REMOUNT, ""));
}

static void a_cpu_quota_bounds_the_workers(void **state)
{
	struct pinned_pool *pool;

	cgroup_descend();
	cgroup_set("cpu.cfs_quota_us", "cpu.max", "100000");
	pool = host_pool(NULL);
	block_checked(pool, 64 * MIB);
	assert_cmp(stats_of(pool).threads, <=, 1);
}

static void with_no_threads_allowed_the_caller_works(void **state)
{
	struct pinned_pool *pool;

	gpu_use(0);
	cgroup_descend();
	cgroup_set("pids.max", "pids.max", "1");
	pool = host_pool(NULL);
	block_checked(pool, 64 * MIB);
	assert_non_null(pinned_fallback_reason(pool, PINNED_FALLBACK_THREADS));
}

static void a_file_size_limit_gives_no_sigxfsz(void **state)
{
	struct pinned_pool *pool;
	void *block;

	rlimit_set(RLIMIT_FSIZE, 8 * MIB);
	pool = host_pool(NULL);
	block_checked(pool, 4 * MIB);
	if (pinned_alloc(pool, 32 * MIB, &block))
		assert_non_null(strstr(pinned_last_error(), "RLIMIT_FSIZE"));
}

static void an_address_space_limit_is_an_error(void **state)
{
	struct pinned_pool *pool;
	void *block;

	rlimit_set(RLIMIT_AS, GIB);
	pool = host_pool("cuda:off");
	block_new(pool, 16 * MIB);
	assert_error(pinned_alloc(pool, GIB, &block), ENOMEM, NULL);
	block_new(pool, 16 * MIB);
}

static void locked_down_pool_works(const char *settings, enum pinned_backend backend)
{
	static const int forbidden[] = {
		SYS_mbind,
		SYS_get_mempolicy,
		SYS_set_mempolicy,
		SYS_move_pages,
		SYS_migrate_pages,
		SYS_io_uring_setup,
		SYS_io_uring_register,
		SYS_io_uring_enter,
		-1,
	};
	int fd = file_create(8 * MIB);
	struct pinned_pool *pool;
	char *block;

	rlimit_set(RLIMIT_NOFILE, 64);
	rlimit_set(RLIMIT_MEMLOCK, 64 * KIB);
	assert_ok(user_become(USER, true));
	syscalls_forbid(forbidden);

	pool = host_pool(settings);
	/* More growths than descriptors. */
	for (int i = 0; i < 80; i++)
		memory_mark(block_new(pool, 2 * MIB), 2 * MIB, i);
	block = block_new(pool, 8 * MIB);
	assert_cmp(stats_of(pool).backend, ==, backend);
	assert_ok(pinned_read(pool, fd, 0, 8 * MIB, block));
	assert_true(pattern_matches(block + 7 * MIB, MIB, 1));
	assert_ok(pinned_pool_destroy(pool));
}

static void a_locked_down_user_gets_a_pool(void **state)
{
	locked_down_pool_works("cuda:require", PINNED_BACKEND_THP);
}

static void a_locked_down_user_gets_a_pool_without_cuda(void **state)
{
	locked_down_pool_works("cuda:off", PINNED_BACKEND_THP);
	assert_cmp(log_count(PINNED_LOG_WARNING, "RLIMIT_MEMLOCK"), ==, 1);
}

static void a_locked_down_user_gets_the_modules_pages(void **state)
{
	backend_provide("kmod", LIMIT, LIMIT);
	locked_down_pool_works("cuda:off", PINNED_BACKEND_KMOD);
	assert_cmp(log_count(PINNED_LOG_WARNING, "RLIMIT_MEMLOCK"), ==, 0);
}

int main(void)
{
	static const struct CMUnitTest tests[] = {
		host_test(twice_the_limit_is_refused_before_faulting),
		host_test(an_ancestors_limit_counts),
		host_test(the_limit_is_found_inside_a_container),
		host_test(a_limit_lowered_later_counts),
		host_test(clean_page_cache_is_not_in_the_way),
		host_test(reclaimable_dentries_are_not_in_the_way),
		host_test(growing_up_to_the_limit_ends_in_an_error),
		host_test(pools_growing_at_once_share_the_limit),
		host_test(of_eight_processes_four_are_served_and_four_refused),
		host_test(a_process_that_locks_all_its_memory_is_refused_too),
		host_test(reserved_pages_are_outside_the_memory_limit),
		host_test(a_hugetlb_limit_gives_no_sigbus),
		host_test(a_hugetlb_limit_out_of_sight_gives_no_sigbus),
		host_test(a_hugetlb_reservation_limit_gives_no_sigbus),
		host_test(hugetlb_that_counts_as_memory_is_refused),
		host_test(a_cpu_quota_bounds_the_workers),
		host_test(with_no_threads_allowed_the_caller_works),
		host_test(a_file_size_limit_gives_no_sigxfsz),
		host_test(an_address_space_limit_is_an_error),
		host_test(a_locked_down_user_gets_a_pool),
		host_test(a_locked_down_user_gets_a_pool_without_cuda),
		host_test(a_locked_down_user_gets_the_modules_pages),
	};

	GROUP_RUN("limits", tests);
	return groups_finish();
}
