// SPDX-License-Identifier: MIT
/* pinned_prefault() on two nodes, under memory policies and under limits. */
#include <fcntl.h>
#include <numaif.h>
#include <sys/mman.h>

#include "host.h"

#define SIZE (16 * MIB)
#define NODE_BITS 8UL

static const int kinds[] = { MAP_PRIVATE, MAP_SHARED };

static char *mapping_new(size_t size, int flags)
{
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);

	assert_that(memory != MAP_FAILED);
	return memory;
}

static int prefaulted_node(char *memory)
{
	assert_ok(pinned_prefault(memory, SIZE, NULL));
	assert_that(os_resident(memory, SIZE));
	return memory_node(memory, SIZE);
}

static void absent_pages_go_to_the_gpus_node_and_no_policy_is_left(void **state)
{
	cpuset_limit("0-1", "0-1");
	gpu_place(1);
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		char *memory = mapping_new(2 * SIZE, kinds[i]);
		int mode;

		memset(memory, 1, SIZE);
		assert_ok(pinned_prefault(memory, 2 * SIZE, NULL));
		assert_cmp(memory_node(memory, SIZE), ==, 0);
		assert_cmp(memory_node(memory + SIZE + 2 * MIB, SIZE - 2 * MIB), ==, 1);
		assert_that(!get_mempolicy(&mode, NULL, 0, memory, MPOL_F_ADDR) && !mode);
		assert_that(!get_mempolicy(&mode, NULL, 0, NULL, 0) && !mode);
	}
}

static void a_policy_goes_before_the_gpus_node(void **state)
{
	const unsigned long first = 1;

	gpu_place(1);
	assert_ok(cpu_bind_to_node(0));
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		char *memory = mapping_new(SIZE, kinds[i]);

		assert_that(!mbind(memory, SIZE, MPOL_BIND, &first, NODE_BITS, 0));
		assert_cmp(prefaulted_node(memory), ==, 0);

		assert_that(!set_mempolicy(MPOL_PREFERRED, &first, NODE_BITS));
		assert_cmp(prefaulted_node(mapping_new(SIZE, kinds[i])), ==, 0);
		assert_that(!set_mempolicy(MPOL_LOCAL, NULL, 0));
		assert_cmp(prefaulted_node(mapping_new(SIZE, kinds[i])), ==, 0);
		assert_that(!set_mempolicy(MPOL_DEFAULT, NULL, 0));
	}
}

static void interleaved_pages_stay_interleaved(void **state)
{
	const unsigned long both = 3;

	gpu_place(1);
	assert_that(!set_mempolicy(MPOL_INTERLEAVE, &both, NODE_BITS));
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		char *memory = mapping_new(SIZE, kinds[i]);
		size_t second = 0;

		assert_ok(pinned_prefault(memory, SIZE, NULL));
		for (size_t at = 0; at < SIZE; at += SMALL_PAGE)
			second += memory_node(memory + at, 1) ? SMALL_PAGE : 0;
		assert_in_range(second, SIZE / 4, 3 * SIZE / 4);
	}
}

static void hugetlb_pages_are_not_held_against_the_memory_limit(void **state)
{
	backend_provide("hugetlb", 4 * SIZE, 4 * SIZE);
	memory_limit(2 * SIZE);
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		char *memory = mapping_new(4 * SIZE, kinds[i] | MAP_HUGETLB);

		assert_ok(pinned_prefault(memory, 4 * SIZE, NULL));
		assert_cmp(backend_free_bytes("hugetlb"), ==, 4 * SIZE);
		munmap(memory, 4 * SIZE);
	}
}

static void a_limit_or_a_full_file_system_is_an_error(void **state)
{
	int fd = open("/dev/shm", O_TMPFILE | O_RDWR, 0600);
	char *memory = mmap(NULL, 8 * SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	assert_that(memory != MAP_FAILED && !ftruncate(fd, 8 * SIZE));
	assert_error(pinned_prefault(memory, 8 * SIZE, NULL), ENOMEM, "full");

	memory_limit(4 * SIZE);
	memory = mapping_new(8 * SIZE, MAP_PRIVATE);
	assert_error(pinned_prefault(memory, 8 * SIZE, NULL), ENOMEM, "available");
}

/* With this setting, some kernels zero a huge page that is read before it is marked as filled. */
static void a_second_reader_sees_the_bytes_with_shared_huge_pages_always_on(void **state)
{
	static const char setting[] = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";
	int fd = open(setting, O_WRONLY);
	char *memory, *again;

	assert_cmp(pwrite(fd, "always", 6, 0), ==, 6);
	memory = mapping_new(SIZE, MAP_SHARED);
	assert_ok(pinned_prefault(memory, SIZE, NULL));
	assert_cmp(pwrite(fd, "never", 5, 0), ==, 5);
	pattern_fill(memory, SIZE, 1);
	again = mremap(memory, 0, SIZE, MREMAP_MAYMOVE);
	assert_that(again != MAP_FAILED && pattern_matches(again, SIZE, 1));
}

int main(void)
{
	static const struct CMUnitTest tests[] = {
		host_test(absent_pages_go_to_the_gpus_node_and_no_policy_is_left),
		host_test(a_policy_goes_before_the_gpus_node),
		host_test(interleaved_pages_stay_interleaved),
		host_test(hugetlb_pages_are_not_held_against_the_memory_limit),
		host_test(a_limit_or_a_full_file_system_is_an_error),
		host_test(a_second_reader_sees_the_bytes_with_shared_huge_pages_always_on),
	};

	GROUP_RUN("prefault", tests);
	return groups_finish();
}
