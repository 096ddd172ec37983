// SPDX-License-Identifier: MIT
/* pinned_prefault(). Placement, limits and hugetlb are tested in the guests. */
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include "support/harness.h"
#include "support/os.h"
#include "support/pattern.h"
#include "support/syscalls.h"

#define SIZE (32 * MIB)
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define POPULATE_READ 22

/* Maps @size bytes at @skew bytes above a multiple of 2 MiB, between inaccessible pages. */
static char *mapping_sized(size_t size, size_t skew, int flags, int fd, off_t offset)
{
	char *room = mmap(NULL, size + 6 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char *memory = (char *)round_up((uintptr_t)room + 1, HUGE_PAGE) + skew;

	assert_that(room != MAP_FAILED);
	flags |= MAP_FIXED | (fd < 0 ? MAP_ANONYMOUS : 0);
	assert_that(mmap(memory, size, READ_WRITE, flags, fd, offset) == memory);
	return memory;
}

static char *mapping_at(size_t skew, int flags, int fd, off_t offset)
{
	return mapping_sized(SIZE, skew, flags, fd, offset);
}

static int file_in(const char *folder, size_t size)
{
	int fd = open(folder, O_TMPFILE | O_RDWR, 0600);

	if (fd < 0)
		test_skip("no file can be made in the folder");
	assert_that(!ftruncate(fd, (off_t)size));
	return fd;
}

static size_t resident_bytes(const char *memory, size_t size)
{
	size_t bytes = 0;

	for (size_t at = 0; at < size; at += SMALL_PAGE)
		bytes += os_resident(memory + at, SMALL_PAGE) ? SMALL_PAGE : 0;
	return bytes;
}

static size_t huge_bytes(void)
{
	return os_mapped("AnonHugePages:") + os_mapped("ShmemPmdMapped:");
}

static void huge_pages_need(void)
{
	if (!os_has_shared_thp() || madvise(NULL, 0, MADV_COLLAPSE) || SANITIZED)
		test_skip("huge pages cannot be made, or told from a sanitizer's");
}

static void every_kind_of_memory_keeps_its_bytes(void **state)
{
	for (int kind = 0; kind < 8; kind++) {
		int fd = kind & 4 ? file_in("/dev/shm", SIZE) : -1;
		char *memory = mapping_at(kind & 1 ? 12 * KIB : 0,
					  kind & 2 ? MAP_SHARED : MAP_PRIVATE, fd, 0);

		pattern_fill(memory + 5 * MIB, 3 * MIB, kind);
		assert_ok(pinned_prefault(memory + 1, SIZE - 2, NULL));
		assert_cmp(resident_bytes(memory, SIZE), ==, SIZE);
		assert_that(pattern_matches(memory + 5 * MIB, 3 * MIB, kind));
		memset(memory + 5 * MIB, 0, 3 * MIB);
		assert_that(!memory[0] && !memcmp(memory, memory + 1, SIZE - 1));
		munmap(memory, SIZE);
		close(fd);
	}
}

static void only_the_range_is_faulted_and_no_thread_stays(void **state)
{
	char *memory = mapping_at(0, MAP_SHARED, -1, 0);
	struct os_usage before;

	/* A sanitizer starts a thread of its own with the first of ours. */
	assert_ok(pinned_prefault(memory + 24 * MIB, 8 * MIB, NULL));
	sleep_ms(10);
	before = os_usage();
	assert_ok(pinned_prefault(memory + 2 * MIB, 16 * MIB, NULL));
	assert_cmp(resident_bytes(memory, 24 * MIB), ==, 16 * MIB);
	assert_cmp(os_usage().descriptors, ==, before.descriptors);
	assert_eventually(os_usage().threads <= before.threads);
}

static void absent_pages_come_huge(void **state)
{
	huge_pages_need();
	for (int shared = 0; shared < 2; shared++) {
		char *memory = mapping_at(0, shared ? MAP_SHARED : MAP_PRIVATE, -1, 0);
		size_t before = huge_bytes();
		char setting[64] = "";
		FILE *file = fopen("/sys/kernel/mm/transparent_hugepage/enabled", "r");

		assert_that(file && fgets(setting, sizeof(setting), file) && !fclose(file));
		assert_ok(pinned_prefault(memory, SIZE, NULL));
		if (shared || !strstr(setting, "[never]"))
			assert_cmp(huge_bytes() - before, >=, SIZE);
	}
}

static void a_mapping_that_is_faulted_in_part_stays_in_one_piece(void **state)
{
	for (size_t from = 0; from <= SIZE / 2; from += SIZE / 4) {
		char *memory = mapping_at(0, MAP_PRIVATE, -1, 0);
		size_t before = huge_bytes();

		assert_ok(pinned_prefault(memory + from, SIZE / 2, NULL));
		if (!madvise(NULL, 0, MADV_COLLAPSE) && os_has_shared_thp() && !SANITIZED)
			assert_cmp(huge_bytes() - before, >=, SIZE / 2);
		assert_that(mremap(memory, SIZE, 2 * SIZE, MREMAP_MAYMOVE) != MAP_FAILED);
	}
}

static void a_mincore_that_always_says_yes_is_not_believed(void **state)
{
	char *memory = mapping_at(0, MAP_SHARED, -1, 0);

	syscalls_reset();
	syscall_fake_residence();
	assert_ok(pinned_prefault(memory, SIZE, NULL));
	assert_cmp(resident_bytes(memory, SIZE), ==, SIZE);
}

static void a_file_that_is_mapped_askew_gets_huge_pages_too(void **state)
{
	const size_t size = 96 * MIB; /* so that one call collapses several huge pages */
	int fd = memfd_create("askew", 0);
	size_t before = huge_bytes();
	char *memory;

	huge_pages_need();
	assert_that(!ftruncate(fd, (off_t)(size + MIB)));
	memory = mapping_sized(size, 20 * KIB, MAP_SHARED, fd, MIB);
	assert_ok(pinned_prefault(memory, size, NULL));
	assert_cmp(huge_bytes(), ==, before);

	memory = mapping_sized(size, 0, MAP_SHARED, fd, 0);
	assert_that(!madvise(memory, size, POPULATE_READ));
	assert_cmp(huge_bytes() - before, ==, size - HUGE_PAGE);
}

static void a_wish_for_small_pages_stands(void **state)
{
	struct pinned_host_opts opts = { sizeof(opts), "huge:off" };
	size_t before = huge_bytes();
	char *memory;

	huge_pages_need();
	for (int shared = 0; shared < 2; shared++) {
		memory = mapping_at(0, shared ? MAP_SHARED : MAP_PRIVATE, -1, 0);
		assert_that(!madvise(memory, SIZE, MADV_NOHUGEPAGE));
		assert_ok(pinned_prefault(memory, SIZE, NULL));
		assert_cmp(resident_bytes(memory, SIZE), ==, SIZE);
	}
	assert_cmp(huge_bytes(), ==, before);

	syscalls_reset();
	memory = mapping_at(0, MAP_SHARED, -1, 0);
	assert_ok(pinned_prefault(memory, HUGE_PAGE, &opts));
	/* One asks whether the kernel can populate, and one does so. */
	assert_cmp(syscall_count("madvise"), ==, 2);
}

static void a_memory_files_times_stay(void **state)
{
	int fd = file_in("/dev/shm", SIZE);
	struct stat status;

	assert_that(!futimens(fd, (const struct timespec[]){ { 1, 0 }, { 1, 0 } }));
	assert_ok(pinned_prefault(mapping_at(0, MAP_SHARED, fd, 0), SIZE, NULL));
	assert_that(!fstat(fd, &status));
	assert_cmp(status.st_blocks * 512, ==, SIZE);
	assert_cmp(status.st_mtime, ==, 1);
}

static void disk_files_and_read_only_memory_are_left_alone(void **state)
{
	char *memory = mapping_at(0, MAP_PRIVATE, -1, 0);
	int fd = file_in(".", SIZE);
	struct statfs fs;

	assert_that(!mprotect(memory, SIZE / 2, PROT_READ));
	assert_ok(pinned_prefault(memory, SIZE, NULL));
	assert_cmp(resident_bytes(memory, SIZE / 2), ==, 0);
	assert_cmp(resident_bytes(memory, SIZE), ==, SIZE / 2);

	if (fstatfs(fd, &fs) || fs.f_type == TMPFS_MAGIC)
		test_skip("the checkout is not on a disk");
	memory = mapping_at(0, MAP_SHARED, fd, 0);
	assert_ok(pinned_prefault(memory, SIZE, NULL));
	assert_cmp(resident_bytes(memory, SIZE), ==, 0);
}

static void write_or_prefault(unsigned int index, void *memory)
{
	if (index)
		assert_ok(pinned_prefault(memory, SIZE, NULL));
	for (size_t at = SIZE; !index && at; at -= 64 * KIB)
		((char *)memory)[at - 1] = 1;
}

static void no_write_is_lost_meanwhile(void **state)
{
	for (int round = 0; round < 12; round++) {
		char *memory = mapping_at(round % 3 * SMALL_PAGE,
					  round % 2 ? MAP_SHARED : MAP_PRIVATE, -1, 0);

		threads_run(3, write_or_prefault, memory);
		for (size_t at = SIZE; at; at -= 64 * KIB)
			assert_cmp(memory[at - 1], ==, 1);
		munmap(memory, SIZE);
	}
}

struct supplied {
	char *memory;
	int fd;
};

/* The range is one step of the call, so its pages are asked for by one thread, once each. */
static void supply_or_prefault(unsigned int index, void *arg)
{
	const struct supplied *supplied = arg;
	static char page[SMALL_PAGE] = { 1 };
	struct uffd_msg message;

	if (index) {
		assert_ok(pinned_prefault(supplied->memory, HUGE_PAGE, NULL));
		for (size_t at = 0; at < HUGE_PAGE; at += SMALL_PAGE)
			assert_cmp(supplied->memory[at], ==, 1);
	}
	for (size_t at = 0; !index && at < HUGE_PAGE; at += SMALL_PAGE) {
		struct uffdio_copy copy = { .src = (uintptr_t)page, .len = SMALL_PAGE };

		assert_cmp(read(supplied->fd, &message, sizeof(message)), ==, sizeof(message));
		copy.dst = message.arg.pagefault.address;
		assert_that(!ioctl(supplied->fd, UFFDIO_COPY, &copy));
	}
}

static void pages_that_the_program_supplies_itself_are_asked_of_it(void **state)
{
	struct supplied supplied = { mapping_at(SMALL_PAGE, MAP_SHARED, -1, 0),
				     (int)syscall(SYS_userfaultfd, 0) };
	struct uffdio_register range = { .range = { (uintptr_t)supplied.memory, SIZE },
					 .mode = UFFDIO_REGISTER_MODE_MISSING };
	struct uffdio_api api = { .api = UFFD_API };

	if (supplied.fd < 0)
		test_skip("userfaultfd is not allowed");
	assert_that(!ioctl(supplied.fd, UFFDIO_API, &api));
	assert_that(!ioctl(supplied.fd, UFFDIO_REGISTER, &range));
	threads_run(2, supply_or_prefault, &supplied);
}

static void bad_ranges_are_refused(void **state)
{
	struct pinned_host_opts opts = { sizeof(opts), "thraeds:2" };
	char *memory = mapping_at(0, MAP_SHARED, file_in("/dev/shm", SIZE / 2), 0);

	assert_ok(pinned_prefault(NULL, 0, NULL));
	assert_error(pinned_prefault(NULL, 1, NULL), EINVAL, "NULL");
	assert_error(pinned_prefault(memory, SIZE_MAX, NULL), EINVAL, "end of all addresses");
	assert_error(pinned_prefault(memory, SIZE, &opts), EINVAL, "thraeds");
	assert_error(pinned_prefault(memory, SIZE, NULL), ENOMEM, "shorter");

	memory = mapping_at(0, MAP_PRIVATE, -1, 0);
	munmap(memory + SIZE - MIB, SMALL_PAGE);
	assert_error(pinned_prefault(memory, SIZE, NULL), EINVAL, "not all mapped");
	assert_cmp(resident_bytes(memory, SIZE - MIB), ==, 0);
}

static void more_than_there_is_is_refused_untouched(void **state)
{
	size_t size = 2 * os_field("/proc/meminfo", "MemTotal:");
	char *memory = mmap(NULL, size, READ_WRITE, MAP_SHARED, file_in("/dev/shm", size), 0);

	if (memory == MAP_FAILED || SANITIZED)
		test_skip("so large a mapping cannot be had");
	assert_error(pinned_prefault(memory, size, NULL), ENOMEM, "available");
	assert_cmp(resident_bytes(memory, SIZE), ==, 0);
}

static void older_kernels_and_no_threads(void **state)
{
	char *memory = mapping_at(0, MAP_SHARED, -1, 0);

	syscalls_reset();
	syscall_forget_advice(MADV_COLLAPSE);
	syscall_fail_from("pthread_create", 1, EAGAIN);
	assert_ok(pinned_prefault(memory, SIZE / 2, NULL));
	assert_cmp(resident_bytes(memory, SIZE / 2), ==, SIZE / 2);

	syscall_forget_advice(POPULATE_READ);
	assert_error(pinned_prefault(memory, SIZE, NULL), EOPNOTSUPP, "5.14");
}

int main(void)
{
	static const struct CMUnitTest tests[] = {
		cmocka_unit_test(every_kind_of_memory_keeps_its_bytes),
		cmocka_unit_test(only_the_range_is_faulted_and_no_thread_stays),
		cmocka_unit_test(absent_pages_come_huge),
		cmocka_unit_test(a_mapping_that_is_faulted_in_part_stays_in_one_piece),
		cmocka_unit_test(a_mincore_that_always_says_yes_is_not_believed),
		cmocka_unit_test(a_file_that_is_mapped_askew_gets_huge_pages_too),
		cmocka_unit_test(a_wish_for_small_pages_stands),
		cmocka_unit_test(a_memory_files_times_stay),
		cmocka_unit_test(disk_files_and_read_only_memory_are_left_alone),
		cmocka_unit_test(no_write_is_lost_meanwhile),
		cmocka_unit_test(pages_that_the_program_supplies_itself_are_asked_of_it),
		cmocka_unit_test(bad_ranges_are_refused),
		cmocka_unit_test(more_than_there_is_is_refused_untouched),
		cmocka_unit_test(older_kernels_and_no_threads),
	};

	GROUP_RUN("prefault", tests);
	return groups_finish();
}
