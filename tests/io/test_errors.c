// SPDX-License-Identifier: MIT
/* Bad input, failing disks and drivers, cancellation, and fork. */
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>

#include "fake-cuda/fake_cuda.h"
#include "faults.h"
#include "fixture.h"
#include "support/syscalls.h"

#define SIZE (8 * MIB)

static struct pinned_pool *host;
static struct memory memory;
static struct pinned_io_range whole;

static void scene_open(enum memory_kind kind)
{
	gpu_use(0);
	host = host_pool(NULL);
	memory = memory_new(host, kind, SIZE);
	whole = (struct pinned_io_range){ file_new(SIZE, 1), 0, SIZE, memory.data };
}

static int submit(const struct pinned_io_range *ranges, size_t count, uint64_t flags)
{
	struct pinned_io_opts opts = { .size = sizeof(opts), .flags = flags };
	struct pinned_io *io;
	int err = pinned_io_read(host, ranges, count, &opts, &io);

	return err ?: batch_end(io).result;
}

static void bad_descriptors_are_named(void **state)
{
	int closed, pipes[2];

	scene_open(MEMORY_HEAP);
	assert_that(!pipe(pipes));
	for (size_t size = 1; size <= SIZE; size *= SIZE) {
		char *data = memory.data;

		assert_error(pinned_read(host, -1, 0, size, data), EBADF, "not open");
		assert_error(pinned_read(host, open(".", O_RDONLY), 0, size, data), EISDIR,
			     "directory");
		assert_error(pinned_read(host, pipes[0], 0, size, data), ESPIPE, "pipe");
		assert_error(pinned_read(host, file_reopen(whole.fd, O_WRONLY), 0, size, data),
			     EBADF, "reading");
		assert_error(pinned_read(host, file_reopen(whole.fd, O_PATH), 0, size, data), EBADF,
			     "reading");
		assert_error(pinned_write(host, file_reopen(whole.fd, O_RDONLY), 0, size, data,
					  PINNED_IO_DIRECT),
			     EBADF, "writing");
		assert_error(pinned_write(host, file_reopen(whole.fd, O_WRONLY | O_APPEND), 0, size,
					  data, 0),
			     EINVAL, "O_APPEND");
		closed = dup(whole.fd);
		close(closed);
		assert_error(pinned_read(host, closed, 0, size, data), EBADF, "not open");
	}
	assert_loaded(&memory, NULL, 0);
}

static void bad_ranges_change_nothing(void **state)
{
	struct pinned_io_range ranges[2];

	scene_open(MEMORY_HEAP);
	assert_error(pinned_read(host, whole.fd, 1, SIZE, whole.data), ENODATA, "offset 8388608");
	assert_error(pinned_read(host, whole.fd, SIZE - 1, 2, whole.data), ENODATA, "ends at");
	assert_error(pinned_read(host, whole.fd, UINT64_MAX, 2, whole.data), EINVAL, "overflow");
	assert_error(pinned_read(host, whole.fd, 0, SIZE_MAX, whole.data), EINVAL, "overflow");
	assert_error(pinned_read(host, whole.fd, 0, 1, NULL), EINVAL, "NULL");
	ranges[0] = ranges[1] = whole;
	ranges[1].offset = 1;
	assert_error(submit(ranges, 2, 0), ENODATA, "range 1:");
	assert_loaded(&memory, NULL, 0);
	assert_error(pinned_read(host, whole.fd, 0, SIZE,
				 mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
		     EFAULT, "memory");
}

static void bad_arguments_are_refused(void **state)
{
	struct pinned_io_opts opts = { .size = sizeof(opts) };
	struct pinned_io *io;

	scene_open(MEMORY_HEAP);
	opts.stream = stream_new();
	assert_error(pinned_read(NULL, whole.fd, 0, 1, whole.data), EINVAL, "pool");
	assert_error(pinned_read(device_pool(0, NULL), whole.fd, 0, 1, whole.data), EINVAL, "host");
	assert_error(submit(&whole, 1, 1U << 20), EINVAL, "unknown");
	assert_error(submit(&whole, 1, PINNED_IO_DIRECT | PINNED_IO_BUFFERED), EINVAL, "not both");
	assert_error(submit(&whole, 1, PINNED_IO_DURABLE), EINVAL, "writes");
	assert_error(submit(NULL, 1, 0), EINVAL, "NULL");
	assert_error(submit(&whole, (1 << 24) + 1, 0), E2BIG, "16777216");
	assert_error(pinned_write(host, whole.fd, 0, (size_t)1 << 47, whole.data, 0), E2BIG, "TiB");
	assert_error(pinned_write(host, whole.fd, 0, 1, whole.data, PINNED_IO_STREAM), EINVAL,
		     "pinned_io_write");
	assert_error(pinned_io_read(host, &whole, 1, &opts, &io), EINVAL, "PINNED_IO_STREAM");
	assert_error(pinned_io_read(host, &whole, 1, NULL, NULL), EINVAL, "NULL");
	assert_error(pinned_io_wait(NULL, 0), EINVAL, "NULL");
	assert_ok(pinned_io_destroy(NULL));
	assert_ok(pinned_pool_destroy(host));
}

static void empty_transfers_succeed(void **state)
{
	scene_open(MEMORY_HEAP);
	assert_ok(pinned_read(host, whole.fd, SIZE, 0, NULL));
	assert_ok(pinned_write(host, whole.fd, 2 * SIZE, 0, NULL, PINNED_IO_DURABLE));
	assert_ok(submit(NULL, 0, 0));
	assert_ok(submit(NULL, 0, PINNED_IO_STREAM));
	assert_cmp(lseek(whole.fd, 0, SEEK_END), ==, SIZE);
}

static void special_files_can_be_read(void **state)
{
	scene_open(MEMORY_HEAP);
	whole.fd = open("/dev/zero", O_RDONLY);
	load_checked(host, whole.fd, &memory, PINNED_IO_DIRECT);
	assert_ok(pinned_read(host, open("/proc/version", O_RDONLY), 0, 5, whole.data));
	assert_memory_equal(whole.data, "Linux", 5);
}

/* The file is sparse, with each stamp holding its own offset. */
static void five_gib_from_an_odd_offset(void **state)
{
	size_t size = scaled(5 * GIB) + 7, stride = MIB + 4099, start = 12345, guard = 4096;
	static char wanted[MIB + 4099];
	char *area;

	if (os_field("/proc/meminfo", "MemAvailable:") < size + GIB)
		test_skip("it needs 6 GiB of memory");
	scene_open(MEMORY_HEAP);
	for (uint64_t at = start; at < start + size + stride; at += stride)
		assert_cmp(pwrite(whole.fd, &at, sizeof(at), (off_t)at), ==, sizeof(at));
	file_evict(whole.fd);
	area = mmap(NULL, size + 2 * guard, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
		    0);
	assert_that(area != MAP_FAILED);
	madvise(area, size + 2 * guard, MADV_HUGEPAGE);
	memset(area, JUNK, size + 2 * guard);

	faults.jitter = true;
	assert_ok(pinned_read(host, whole.fd, start, size, area + guard));
	assert_cmp(faults.injected, >, 100);
	for (size_t at = 0; at < size; at += stride) {
		size_t part = MIN(stride, size - at);

		file_read(whole.fd, start + at, part, wanted);
		require(!memcmp(area + guard + at, wanted, part), "wrong bytes after %zu", at);
		posix_fadvise(whole.fd, 0, (off_t)(start + at), POSIX_FADV_DONTNEED);
	}
	memset(wanted, JUNK, guard);
	assert_memory_equal(area, wanted, guard);
	assert_memory_equal(area + guard + size, wanted, guard);
}

static void assert_nothing_in_flight(bool ordered)
{
	char *junk = malloc(SIZE);

	assert_that(junk);
	/* The host function that ends a batch in stream order may still be returning. */
	assert_cmp(fake_cuda_state().queued, <=, ordered);
	memset(junk, JUNK, SIZE);
	memory_set(&memory, junk);
	sleep_ms(20);
	assert_loaded(&memory, NULL, 0);
	free(junk);
}

static void truncation_in_mid_load_is_an_error(void **state)
{
	static const uint64_t paths[] = { PINNED_IO_BUFFERED,
					  PINNED_IO_DIRECT | PINNED_IO_NO_URING };

	for (size_t i = 0; i < 2 * ARRAY_SIZE(paths); i++) {
		struct pinned_io *io;

		scene_open(i % 2 ? MEMORY_DEVICE : MEMORY_PINNED);
		faults.hold_offset = SIZE / 2;
		io = batch_read(host, &whole, 1, paths[i / 2], NULL);
		assert_eventually(faults.held);
		assert_that(!ftruncate(whole.fd, 5000001));
		faults.hold_offset = 0;
		assert_error(batch_end(io).result, ENODATA, "ends at offset 5000001");
		assert_nothing_in_flight(false);
	}
}

static void truncation_under_a_ring_is_an_error(void **state)
{
	struct pinned_io *io;
	CUstream stream;

	scene_open(MEMORY_DEVICE);
	stream = stream_new();
	fake_cuda_hold(stream);
	io = batch_read(host, &whole, 1, PINNED_IO_DIRECT | PINNED_IO_STREAM, stream);
	assert_that(!ftruncate(whole.fd, SIZE - 1));
	fake_cuda_release(stream);
	assert_error(batch_end(io).result, ENODATA, "offset 8388607");
	assert_nothing_in_flight(true);
}

/* Such a read succeeds, and may have copied the zeroed end of the last page. */
static void a_read_overtaken_by_truncation_is_an_error(void **state)
{
	for (size_t size = 4000; size <= 400000; size *= 100) {
		scene_open(MEMORY_PINNED);
		faults.truncate_after_read = true;
		assert_error(pinned_read(host, whole.fd, 0, size, whole.data), ENODATA,
			     "offset 100");
	}
}

static void a_bad_sector_is_reported_with_its_offset(void **state)
{
	scene_open(MEMORY_DEVICE);
	faults.bad_offset = SIZE - 1000;
	faults.bad_error = EIO;
	assert_error(submit(&whole, 1, PINNED_IO_BUFFERED), EIO, "offset 8387608");
	assert_nothing_in_flight(false);
}

static void a_full_device_is_an_error(void **state)
{
	struct rlimit limit = { SIZE / 2, SIZE / 2 };
	int empty;

	scene_open(MEMORY_DEVICE);
	assert_error(pinned_write(host, open("/dev/full", O_WRONLY), 0, SIZE, whole.data, 0),
		     ENOSPC, "free some space");
	empty = file_new(0, 0);
	signal(SIGXFSZ, SIG_IGN);
	assert_that(!setrlimit(RLIMIT_FSIZE, &limit));
	assert_error(pinned_write(host, empty, 0, SIZE, whole.data, PINNED_IO_DIRECT), EFBIG,
		     "offset");
	/* The test's own log may be a file too. */
	_exit(0);
}

static void a_full_file_system_is_an_error(void **state)
{
	/* The mount is private to this process and ends with it. */
	if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
	    mount("test", "/mnt", "tmpfs", 0, "size=3m"))
		test_skip("mounting a small file system needs root");
	scene_open(MEMORY_DEVICE);
	setenv("TEST_DIR", "/mnt", 1);
	for (unsigned int flags = 0; flags <= PINNED_IO_DURABLE; flags += PINNED_IO_DURABLE) {
		int fd = file_new(0, 0);

		assert_error(pinned_write(host, fd, 0, SIZE, whole.data, flags), ENOSPC, "offset");
		assert_that(!ftruncate(fd, 0));
		assert_ok(pinned_write(host, fd, 0, MIB, whole.data, flags));
		close(fd);
	}
}

static void only_a_durable_write_is_flushed(void **state)
{
	scene_open(MEMORY_DEVICE);
	faults.syncs = 0;
	assert_ok(pinned_write(host, whole.fd, 0, SIZE, whole.data, 0));
	assert_cmp(faults.syncs, ==, 0);
	assert_ok(pinned_write(host, whole.fd, 0, SIZE, whole.data, PINNED_IO_DURABLE));
	assert_cmp(faults.syncs, ==, 1);
	faults.sync_error = ENOSPC;
	assert_error(pinned_write(host, whole.fd, 0, 1, whole.data, PINNED_IO_DURABLE), ENOSPC,
		     "flushing");
}

static void every_durable_write_to_a_file_hears_of_failed_writeback(void **state)
{
	uint64_t flags = PINNED_IO_DURABLE | PINNED_IO_BUFFERED;
	struct pinned_io_range elsewhere;
	struct pinned_io *same, *other;

	scene_open(MEMORY_PINNED);
	elsewhere = whole;
	elsewhere.fd = file_new(0, 0);
	faults.hold_offset = SIZE / 2;
	same = batch_write(host, &whole, 1, flags, NULL);
	other = batch_write(host, &elsewhere, 1, flags, NULL);
	assert_eventually(faults.held);
	faults.sync_error = EIO;
	assert_error(pinned_write(host, whole.fd, 0, 1, whole.data, flags), EIO, "flushing");
	faults.hold_offset = 0;
	assert_error(batch_end(same).result, EIO, "flushing");
	assert_ok(batch_end(other).result);
	assert_ok(pinned_write(host, whole.fd, 0, SIZE, whole.data, flags));
}

static void progress_and_cancellation(void **state)
{
	struct pinned_io *io;

	scene_open(MEMORY_PINNED);
	faults.hold_offset = SIZE / 2;
	io = batch_read(host, &whole, 1, PINNED_IO_BUFFERED, NULL);
	assert_eventually(batch_status(io).done_bytes == SIZE / 2 && faults.held);
	assert_cmp(batch_status(io).total_bytes, ==, SIZE);
	assert_error(pinned_pool_destroy(host), EBUSY, NULL);
	assert_ok(pinned_io_cancel(io));
	assert_error(pinned_io_wait(io, 20), ETIMEDOUT, "running");
	assert_false(batch_status(io).finished);
	faults.hold_offset = 0;
	assert_error(batch_end(io).result, ECANCELED, "cancelled");
	assert_nothing_in_flight(false);

	io = batch_read(host, &whole, 1, 0, NULL);
	assert_ok(pinned_io_wait(io, -1));
	assert_ok(pinned_io_cancel(io));
	assert_ok(batch_end(io).result);
	for (uint64_t i = 0; i < 50; i++)
		assert_ok(pinned_io_destroy(batch_read(
			host, &whole, 1, i % 2 * PINNED_IO_STREAM | PINNED_IO_DIRECT, NULL)));
	assert_nothing_in_flight(true);
	assert_ok(pinned_pool_destroy(host));
}

/* Whichever call fails, the load either fails or is right, and the stream is not left held. */
static void failure_sweep(void (*arm)(unsigned int nth), uint64_t (*failures)(void))
{
	scene_open(MEMORY_DEVICE_POOL);
	memory.size = whole.size = MIB + 1;
	for (uint64_t flags = 0; flags <= PINNED_IO_STREAM; flags += PINNED_IO_STREAM) {
		bool injected = true;

		assert_ok(submit(&whole, 1, flags | PINNED_IO_DIRECT));
		for (unsigned int nth = 1; injected; nth++) {
			uint64_t before = failures();
			int err;

			gpu_use(0);
			assert_cuda(cuMemsetD8((CUdeviceptr)memory.data, JUNK, memory.size));
			arm(nth);
			err = submit(&whole, 1, flags | PINNED_IO_DIRECT);
			arm(0);
			injected = failures() != before;
			assert_that(injected || !err);
			assert_cuda(cuStreamSynchronize(NULL));
			if (!err)
				assert_loaded(&memory, &whole, 1);
		}
	}
	assert_ok(pinned_pool_destroy(host));
}

static void driver_arm(unsigned int nth)
{
	fake_cuda_fail(NULL, nth, CUDA_ERROR_OUT_OF_MEMORY);
}

static uint64_t driver_failures(void)
{
	return fake_cuda_state().failures_injected;
}

static void each_driver_call_may_fail(void **state)
{
	failure_sweep(driver_arm, driver_failures);
}

static void system_arm(unsigned int nth)
{
	syscall_fail(NULL, nth, ENOMEM);
}

static void each_system_call_may_fail(void **state)
{
	syscalls_reset();
	failure_sweep(system_arm, syscalls_failed);
}

static void a_dead_context_does_not_hang_the_wait(void **state)
{
	struct pinned_io *io;
	CUstream stream;

	scene_open(MEMORY_DEVICE);
	stream = stream_new();
	fake_cuda_hold(stream);
	io = batch_read(host, &whole, 1, PINNED_IO_STREAM, stream);
	fake_cuda_fail_from("cuEventQuery", 1, CUDA_ERROR_ILLEGAL_ADDRESS);
	assert_eventually(batch_status(io).finished);
	assert_error(batch_end(io).result, EIO, "700");
	/* The stream is never to run again, which the driver's exit handler would undo. */
	_exit(0);
}

static void child_of_a_loader(void *arg)
{
	struct pinned_io *io = arg;

	faults.hold_offset = 0;
	assert_error(pinned_io_wait(io, -1), EPERM, "parent");
	assert_ok(pinned_io_destroy(io));
	assert_error(pinned_read(host, whole.fd, 0, SIZE, whole.data), EPERM, NULL);
	assert_ok(pinned_pool_destroy(host));
	/* Sanitizers cannot start threads in the child of a threaded process. */
	if (!SANITIZED)
		load_checked(host_pool(NULL), whole.fd, &memory, PINNED_IO_DIRECT);
}

static void a_fork_in_mid_load(void **state)
{
	struct pinned_io *io;

	scene_open(MEMORY_HEAP);
	faults.hold_offset = SIZE / 2;
	io = batch_read(host, &whole, 1, PINNED_IO_BUFFERED, NULL);
	assert_eventually(faults.held);
	child_join(child_start(child_of_a_loader, io));
	faults.hold_offset = 0;
	assert_ok(batch_end(io).result);
	assert_loaded(&memory, &whole, 1);
}

static void destroying_the_pool_leaves_nothing(void **state)
{
	struct os_usage before;

	scene_open(MEMORY_DEVICE);
	assert_ok(submit(&whole, 1, PINNED_IO_STREAM));
	assert_ok(pinned_pool_destroy(host));
	before = os_usage();
	host = host_pool(NULL);
	assert_ok(submit(&whole, 1, PINNED_IO_DIRECT));
	assert_ok(submit(&whole, 1, PINNED_IO_DIRECT | PINNED_IO_STREAM));
	assert_ok(pinned_pool_destroy(host));
	assert_cmp(os_usage().descriptors, ==, before.descriptors);
	assert_eventually(os_usage().threads <= before.threads);
	assert_cmp(fake_cuda_state().streams + fake_cuda_state().events, ==, 0);
	assert_cmp(fake_cuda_state().registrations, ==, 0);
}

int main(void)
{
	static const struct CMUnitTest tests[] = {
		cmocka_unit_test(bad_descriptors_are_named),
		cmocka_unit_test(bad_ranges_change_nothing),
		cmocka_unit_test(bad_arguments_are_refused),
		cmocka_unit_test(empty_transfers_succeed),
		cmocka_unit_test(special_files_can_be_read),
		cmocka_unit_test(five_gib_from_an_odd_offset),
		cmocka_unit_test(truncation_in_mid_load_is_an_error),
		cmocka_unit_test(truncation_under_a_ring_is_an_error),
		cmocka_unit_test(a_read_overtaken_by_truncation_is_an_error),
		cmocka_unit_test(a_bad_sector_is_reported_with_its_offset),
		cmocka_unit_test(a_full_device_is_an_error),
		cmocka_unit_test(a_full_file_system_is_an_error),
		cmocka_unit_test(only_a_durable_write_is_flushed),
		cmocka_unit_test(every_durable_write_to_a_file_hears_of_failed_writeback),
		cmocka_unit_test(progress_and_cancellation),
		cmocka_unit_test(each_driver_call_may_fail),
		cmocka_unit_test(each_system_call_may_fail),
		cmocka_unit_test(a_dead_context_does_not_hang_the_wait),
		cmocka_unit_test(a_fork_in_mid_load),
		cmocka_unit_test(destroying_the_pool_leaves_nothing),
	};

	GROUP_RUN("errors", tests);
	return groups_finish();
}
