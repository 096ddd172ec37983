// SPDX-License-Identifier: MIT
/* Machines that the guest only resembles, once some of its files are covered or its memory used. */
#include <fcntl.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "host.h"
#include "pages/pages.h"
#include "sys/claim.h"
#include "sys/limits.h"

#define SIZE (16 * MIB)
#define LIMIT (256 * MIB)

/* Makes @path read as @text, for this process and its children. */
static void file_cover(const char *path, const char *text)
{
	char cover[] = "/tmp/cover-XXXXXX";
	int fd = mkstemp(cover);

	assert_cmp(write(fd, text, strlen(text)), ==, strlen(text));
	mounts_unshare();
	assert_that(!mount(cover, path, NULL, MS_BIND, NULL));
	close(fd);
}

static void neighbour_claims(void *ready)
{
	struct cgroups cgroups;
	struct claim claim = { 0 };

	memory_limit(8 * LIMIT);
	cgroup_contain();
	cgroups_find(&cgroups);
	claim.cgroup_tag = cgroups.tag;
	claim_post(&claim, 6 * LIMIT);
	assert_cmp(write(*(int *)ready, "", 1), ==, 1);
	pause();
}

static long sleeps(void)
{
	struct rusage usage;

	assert_that(!getrusage(RUSAGE_THREAD, &usage));
	return usage.ru_nvcsw;
}

/* lxcfs gives all containers one /proc/meminfo, which shows each of them its own limit. */
static void under_lxcfs_nobody_waits_for_another_containers_claim(void **state)
{
	struct pinned_pool *pool;
	pid_t neighbour;
	int ready[2];
	long before;
	char byte;

	file_cover("/proc/meminfo", "MemTotal: 262144 kB\nMemAvailable: 250000 kB\n");
	assert_that(!pipe(ready));
	neighbour = child_start(neighbour_claims, &ready[1]);
	close(ready[1]);
	assert_cmp(read(ready[0], &byte, 1), ==, 1);
	memory_limit(LIMIT);
	cgroup_contain();

	/* A wait would poll for seconds. */
	pool = host_pool("cuda:off");
	before = sleeps();
	block_new(pool, 4 * SIZE);
	assert_cmp(sleeps() - before, <, 100);
	child_kill(neighbour);
}

/* That is how Grace Hopper shows its GPU's memory. */
static void a_node_without_cpus_serves_only_if_it_is_named(void **state)
{
	struct pinned_shared_opts opts = { sizeof(opts), .flags = PINNED_INTERLEAVE };
	struct pinned_shared *shared;
	struct pinned_pool *pool;
	void *block;

	gpu_place(1);
	file_cover("/sys/devices/system/node/has_cpu", "0\n");
	pool = host_pool(NULL);
	assert_cmp(memory_node(block_checked(pool, SIZE), SIZE), ==, 0);
	assert_ok(pinned_shared_open(pool, NULL, SIZE, &opts, &shared));
	assert_cmp(memory_node(pinned_shared_data(shared), SIZE), ==, 0);
	assert_error(pinned_alloc(pool, 1800 * MIB, &block), ENOMEM, "that have CPUs");

	assert_cmp(memory_node(block_checked(host_pool("node:1"), SIZE), SIZE), ==, 1);
	assert_cmp(log_count(PINNED_LOG_WARNING, ""), ==, 0);
}

/* Uses all but @spare of the memory, holds a page of each 2 MiB in a pipe, and frees half. */
static void memory_fragment(size_t spare)
{
	size_t size = round_down(os_field("/proc/meminfo", "MemAvailable:") - spare, HUGE_PAGE);
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int ends[2];

	assert_that(memory != MAP_FAILED && !madvise(memory, size, MADV_NOHUGEPAGE));
	for (size_t at = 0; at < size; at += SMALL_PAGE)
		memory[at] = 1;
	for (size_t page = 0; page < size / HUGE_PAGE; page++) {
		struct iovec held = { memory + page * HUGE_PAGE, SMALL_PAGE };

		assert_that(page % 16 || !pipe(ends));
		assert_cmp(vmsplice(ends[1], &held, 1, SPLICE_F_NONBLOCK), ==, SMALL_PAGE);
	}
	for (size_t at = 128 * KIB; at < size; at += 256 * KIB)
		assert_that(!madvise(memory + at, 128 * KIB, MADV_DONTNEED));
}

static bool doctor_says(const char *pattern)
{
	char command[160];

	snprintf(command, sizeof(command), "pinned doctor | tr -d '\\n' | grep -q '%s'", pattern);
	return !system(command);
}

static void a_fragmented_host_serves_and_the_doctor_knows_it(void **state)
{
	const size_t size = 1000 * MIB;
	struct pinned_pool *pool = host_pool("numa:off");
	long stalls;

	assert_true(doctor_says("ok  *fragments"));
	memory_fragment(64 * MIB);
	assert_true(doctor_says("warning  *fragments.*pinned reserve"));

	stalls = text_number("/proc/vmstat", "compact_stall ");
	block_checked(pool, size);
	assert_cmp(stats_of(pool).huge_bytes, <, size);
	assert_cmp(stats_of(pool).huge_bytes, ==, os_mapped("ShmemPmdMapped:"));
	assert_cmp(log_count(PINNED_LOG_WARNING, "fragmented"), ==, 1);
	assert_cmp(text_number("/proc/vmstat", "compact_stall ") - stalls, <, size / HUGE_PAGE / 4);
}

static struct pages pages_of(const char *text, size_t size, int gpu_node)
{
	struct settings settings;
	struct pages pages;

	assert_ok(settings_load(&settings, text));
	assert_ok(pages_map(size, &settings, gpu_node, &pages));
	return pages;
}

static void pages_without_a_pool_last_as_long_as_their_mapping(void **state)
{
	static const char *const backends[] = { "kmod", "hugetlb", "thp" };
	size_t descriptors = os_usage().descriptors;
	struct pages pages[ARRAY_SIZE(backends)];

	backend_provide("kmod", 0, SIZE);
	backend_provide("hugetlb", 0, SIZE);
	for (size_t i = 0; i < ARRAY_SIZE(backends); i++) {
		pages[i] = pages_of(NULL, SIZE - 1, 1);
		assert_string_equal(pinned_backend_name(pages[i].backend), backends[i]);
		assert_true(pages[i].node == 1 && pages[i].huge_bytes == SIZE);
		assert_true(memory_is(pages[i].addr, SIZE, 0));
	}
	assert_cmp(os_usage().descriptors, ==, descriptors);
	for (size_t i = 0; i < 2; i++) {
		assert_cmp(backend_free_bytes(backends[i]), ==, 0);
		pages_unmap(&pages[i]);
		assert_eventually(backend_free_bytes(backends[i]) == SIZE);
	}
}

static void a_module_that_cannot_hold_futexes_is_passed_over(void **state)
{
	backend_provide("kmod", SIZE, 0);
	syscall_refuse(SYS_futex, 1, FUTEX_WAKE, EFAULT);
	assert_cmp(pages_of(NULL, SIZE, 0).backend, ==, PINNED_BACKEND_THP);
	assert_eventually(backend_free_bytes("kmod") == SIZE);
}

static void a_run_of_small_requests_stops_at_the_limit(void **state)
{
	struct settings settings;
	struct pages pages;
	size_t total = 0;

	memory_limit(LIMIT);
	settings_defaults(&settings);
	while (!pages_map(HUGE_PAGE, &settings, -1, &pages))
		total += pages.size;
	assert_in_range(total, LIMIT * 2 / 3, LIMIT);
}

int main(void)
{
	static const struct CMUnitTest tests[] = {
		host_test(under_lxcfs_nobody_waits_for_another_containers_claim),
		host_test(a_node_without_cpus_serves_only_if_it_is_named),
		host_test(pages_without_a_pool_last_as_long_as_their_mapping),
		host_test(a_module_that_cannot_hold_futexes_is_passed_over),
		host_test(a_run_of_small_requests_stops_at_the_limit),
		host_test(a_fragmented_host_serves_and_the_doctor_knows_it),
	};

	GROUP_RUN("machines", tests);
	return groups_finish();
}
