// SPDX-License-Identifier: MIT
/* Many threads write one file through a mapping, where it has a size but no data. */
#include <sys/mount.h> /* before linux/fs.h, whose macros clash with it in glibc 2.28 */
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sched.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include "faults.h"
#include "fixture.h"
#include "support/syscalls.h"

#define SIZE (24 * MIB)
#define START (5 * MIB + 4099)

static struct pinned_pool *host;
static struct memory memory;
static struct pinned_io_range range;

/* The file has data up to the range, and a hole from there on. */
static void scene_make(enum memory_kind kind)
{
	struct statfs fs;

	gpu_use(0);
	host = host_pool(NULL);
	memory = memory_new(host, kind, SIZE);
	range = (struct pinned_io_range){ file_new(START, 1), START, SIZE, memory.data };
	if (fstatfs(range.fd, &fs) || fs.f_type != EXT4_SUPER_MAGIC)
		test_skip("the test folder is not on ext4");
	load_checked(host, file_new(SIZE, 2), &memory, 0);
	assert_that(!ftruncate(range.fd, START + SIZE));
}

static void scene_open(enum memory_kind kind)
{
	struct pinned_io_range trial;

	scene_make(kind);
	trial = (struct pinned_io_range){ file_new(0, 0), 0, SIZE, memory.data };
	assert_that(!ftruncate(trial.fd, SIZE));
	if (strstr(batch_end(batch_write(host, &trial, 1, 0, NULL)).reason, "small pages"))
		test_skip("the page cache has no huge pages");
	close(trial.fd);
}

static bool written_by_mapping(const struct pinned_io_range *ranges, size_t count)
{
	struct outcome outcome = batch_end(batch_write(host, ranges, count, 0, NULL));

	assert_ok(outcome.result);
	assert_loaded(&memory, ranges, count);
	return outcome.status.paths & PINNED_IO_PATH_MAPPED;
}

static void a_hole_is_mapped_and_old_data_is_not(void **state)
{
	char *before = malloc(START);

	for (enum memory_kind kind = 0; kind < MEMORY_KINDS; kind++) {
		scene_open(kind);
		assert_true(written_by_mapping(&range, 1));
		assert_false(written_by_mapping(&range, 1));
		file_evict(range.fd);
		assert_loaded(&memory, &range, 1);
		file_read(range.fd, 0, START, before);
		assert_true(pattern_matches(before, START, 1));
		assert_cmp(lseek(range.fd, 0, SEEK_CUR), ==, START);
		memory_free(&memory);
	}
	free(before);
}

static void a_descriptor_that_asks_for_synchronous_writes_gets_them(void **state)
{
	scene_open(MEMORY_HEAP);
	range.fd = file_reopen(range.fd, O_RDWR | O_DSYNC);
	assert_false(written_by_mapping(&range, 1));
}

static void small_pages_are_left_to_pwrite(void **state)
{
	struct outcome outcome;

	syscalls_reset();
	syscall_forget_advice(MADV_HUGEPAGE);
	scene_make(MEMORY_DEVICE);
	outcome = batch_end(batch_write(host, &range, 1, 0, NULL));
	assert_reason(outcome, "small pages");
	assert_false(outcome.result || (outcome.status.paths & PINNED_IO_PATH_MAPPED));
	assert_loaded(&memory, &range, 1);
}

static void a_full_tmpfs_is_an_error_and_no_signal(void **state)
{
	/* The mount is private to this process and ends with it. */
	if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
	    mount("test", "/mnt", "tmpfs", 0, "size=40m"))
		test_skip("mounting a small file system needs root");
	scene_make(MEMORY_DEVICE);
	setenv("TEST_DIR", "/mnt", 1);
	range.fd = file_new(0, 0);
	assert_that(!ftruncate(range.fd, START + 2 * SIZE));
	assert_true(written_by_mapping(&range, 1));
	assert_error(pinned_write(host, range.fd, START + SIZE, SIZE, range.data, 0), ENOSPC,
		     "free some space");
}

static void a_sparse_file_stays_sparse(void **state)
{
	struct pinned_io_range halves[2];
	struct stat st;

	scene_open(MEMORY_HEAP);
	halves[0] = (struct pinned_io_range){ range.fd, START, SIZE / 2, memory.data };
	halves[1] =
		(struct pinned_io_range){ range.fd, 9 * SIZE, SIZE / 2, memory.data + SIZE / 2 };
	assert_that(!ftruncate(range.fd, 10 * SIZE));
	assert_false(written_by_mapping(halves, 2));
	assert_that(!fstat(range.fd, &st));
	assert_cmp(st.st_blocks * S_BLKSIZE, <, 2 * SIZE);
}

static bool a_new_files_last_page_waits(void)
{
	struct fiemap *map = calloc(1, sizeof(*map) + sizeof(struct fiemap_extent));
	bool waits;

	close(range.fd);
	range.fd = file_new(START, 1);
	assert_that(!ftruncate(range.fd, START + SIZE));
	assert_true(written_by_mapping(&range, 1));
	*map = (struct fiemap){ .fm_start = START + SIZE - 1,
				.fm_length = 1,
				.fm_extent_count = 1 };
	assert_that(!ioctl(range.fd, FS_IOC_FIEMAP, map) && map->fm_mapped_extents);
	waits = map->fm_extents[0].fe_flags & FIEMAP_EXTENT_DELALLOC;
	free(map);
	return waits;
}

/* That is what makes ext4 write the file out when it is renamed over another. */
static void the_last_page_still_waits_for_its_block(void **state)
{
	scene_open(MEMORY_HEAP);
	/* On a busy machine, writeback may give the page its block before we look. */
	assert_eventually(a_new_files_last_page_waits());
}

static void a_refused_allocation_leaves_the_error_to_pwrite(void **state)
{
	scene_open(MEMORY_DEVICE);
	syscall_deny(SYS_fallocate, ENOSPC);
	faults.bad_offset = START + SIZE / 2;
	faults.bad_error = ENOSPC;
	assert_error(pinned_write(host, range.fd, START, SIZE, range.data, 0), ENOSPC, "free some");
}

static void a_refused_copy_is_left_to_pwrite(void **state)
{
	syscall_deny(SYS_process_vm_readv, EPERM);
	scene_open(MEMORY_DEVICE);
	assert_false(written_by_mapping(&range, 1));
}

/* A store to the mapping would raise SIGBUS, as it does when the disk is full. */
static void a_page_that_cannot_be_had_raises_no_signal(void **state)
{
	struct gate *gate;
	struct pinned_io *io;
	CUstream stream;

	scene_open(MEMORY_HEAP);
	stream = stream_new();
	gate = gate_close(stream);
	io = batch_write(host, &range, 1, PINNED_IO_STREAM, stream);
	assert_that(strstr(batch_status(io).reason, "in parallel"));
	assert_that(!ftruncate(range.fd, 0));
	gate_open(gate);
	assert_ok(batch_end(io).result);
	assert_loaded(&memory, &range, 1);
}

static void unmapped_memory_is_an_error(void **state)
{
	char *gone = mmap(NULL, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	scene_open(MEMORY_HEAP);
	assert_error(pinned_write(host, range.fd, START, SIZE, gone, 0), EFAULT, "neither mapped");
}

int main(void)
{
	static const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_hole_is_mapped_and_old_data_is_not),
		cmocka_unit_test(a_descriptor_that_asks_for_synchronous_writes_gets_them),
		cmocka_unit_test(small_pages_are_left_to_pwrite),
		cmocka_unit_test(a_full_tmpfs_is_an_error_and_no_signal),
		cmocka_unit_test(a_sparse_file_stays_sparse),
		cmocka_unit_test(the_last_page_still_waits_for_its_block),
		cmocka_unit_test(a_refused_allocation_leaves_the_error_to_pwrite),
		cmocka_unit_test(a_refused_copy_is_left_to_pwrite),
		cmocka_unit_test(a_page_that_cannot_be_had_raises_no_signal),
		cmocka_unit_test(unmapped_memory_is_an_error),
	};

	GROUP_RUN("holes", tests);
	return groups_finish();
}
