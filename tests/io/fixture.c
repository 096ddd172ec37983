// SPDX-License-Identifier: MIT
#include "fixture.h"

#include <limits.h>
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#define PAGE ((size_t)4096)

int file_new(size_t size, uint64_t seed)
{
	const char *folder = getenv("TEST_DIR") ?: getenv("BUILD") ?: "/tmp";
	char *bytes = malloc(size + 1);
	char path[PATH_MAX];
	int fd;

	snprintf(path, sizeof(path), "%s/io-XXXXXX", folder);
	fd = mkstemp(path);
	require(fd >= 0 && bytes, "%s: %s", path, strerror(errno));
	unlink(path);
	pattern_fill(bytes, size, seed);
	assert_cmp(write(fd, bytes, size), ==, size);
	assert_that(!fdatasync(fd));
	free(bytes);
	return fd;
}

int file_reopen(int fd, int flags)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	return open(path, flags);
}

void file_evict(int fd)
{
	assert_that(!fdatasync(fd) && !posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED));
}

/* By raw system call, so that injected faults leave it alone. */
void file_read(int fd, uint64_t offset, size_t size, void *dst)
{
	assert_cmp(syscall(SYS_pread64, fd, dst, size, offset), ==, size);
}

void need_direct(void)
{
	int fd = file_new(PAGE, 0), direct = file_reopen(fd, O_RDONLY | O_DIRECT);
	void *map = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0);

	file_evict(fd);
	if (direct < 0 || os_resident(map, PAGE))
		test_skip("TEST_DIR is not on a disk that takes O_DIRECT");
	munmap(map, PAGE);
	close(direct);
	close(fd);
}

void need_uring(void)
{
	struct io_uring_params params = { 0 };
	int ring = (int)syscall(SYS_io_uring_setup, 1, &params);

	if (ring < 0)
		test_skip("io_uring is refused here");
	close(ring);
}

static bool memory_is_device(const struct memory *memory)
{
	return memory->kind >= MEMORY_DEVICE;
}

struct memory memory_new(struct pinned_pool *host, enum memory_kind kind, size_t size)
{
	struct memory memory = { .kind = kind, .size = size };

	if (kind == MEMORY_PINNED)
		memory.pool = host;
	else if (kind == MEMORY_DEVICE_POOL)
		assert_ok(pinned_default_pool(0, &memory.pool));
	if (memory.pool)
		memory.block = block_new(memory.pool, size + PAGE);
	else
		memory.block = kind == MEMORY_HEAP ? malloc(size + PAGE) : gpu_buffer(size + PAGE);
	assert_that(memory.block);
	memory.data = (char *)memory.block + -(uintptr_t)memory.block % PAGE;
	if (memory_is_device(&memory)) {
		assert_cuda(cuMemsetD8((CUdeviceptr)memory.data, JUNK, size));
		assert_cuda(cuStreamSynchronize(NULL));
	} else {
		memset(memory.data, JUNK, size);
	}
	return memory;
}

void memory_set(struct memory *memory, const void *bytes)
{
	if (memory_is_device(memory)) {
		assert_cuda(cuMemcpyHtoD((CUdeviceptr)memory->data, bytes, memory->size));
		assert_cuda(cuStreamSynchronize(NULL));
	} else {
		memcpy(memory->data, bytes, memory->size);
	}
}

char *memory_get(const struct memory *memory)
{
	char *bytes = malloc(memory->size);

	assert_that(bytes);
	if (memory_is_device(memory))
		assert_cuda(cuMemcpyDtoH(bytes, (CUdeviceptr)memory->data, memory->size));
	else
		memcpy(bytes, memory->data, memory->size);
	return bytes;
}

void memory_free(struct memory *memory)
{
	if (memory->pool)
		assert_ok(pinned_free(memory->pool, memory->block));
	else if (memory->kind == MEMORY_HEAP)
		free(memory->block);
	else
		assert_cuda(cuMemFree((CUdeviceptr)memory->block));
}

void assert_loaded(const struct memory *memory, const struct pinned_io_range *ranges, size_t count)
{
	char *got = memory_get(memory), *wanted = malloc(memory->size);
	size_t at = 0;

	assert_that(wanted);
	memset(wanted, JUNK, memory->size);
	for (size_t i = 0; i < count; i++) {
		size_t place = (uintptr_t)ranges[i].data - (uintptr_t)memory->data;

		if (place < memory->size)
			file_read(ranges[i].fd, ranges[i].offset, ranges[i].size, wanted + place);
	}
	if (memcmp(got, wanted, memory->size) != 0) {
		while (got[at] == wanted[at])
			at++;
		test_fail(__FILE__, __LINE__, "byte %zu of memory of kind %d is %#x, not %#x", at,
			  memory->kind, got[at] & 0xff, wanted[at] & 0xff);
	}
	free(wanted);
	free(got);
}

struct pinned_io *batch_read(struct pinned_pool *host, const struct pinned_io_range *ranges,
			     size_t count, uint64_t flags, CUstream stream)
{
	struct pinned_io_opts opts = { .size = sizeof(opts), .stream = stream, .flags = flags };
	struct pinned_io *io;

	assert_ok(pinned_io_read(host, ranges, count, &opts, &io));
	return io;
}

struct pinned_io *batch_write(struct pinned_pool *host, const struct pinned_io_range *ranges,
			      size_t count, uint64_t flags, CUstream stream)
{
	struct pinned_io_opts opts = { .size = sizeof(opts), .stream = stream, .flags = flags };
	struct pinned_io *io;

	assert_ok(pinned_io_write(host, ranges, count, &opts, &io));
	return io;
}

struct pinned_io_status batch_status(struct pinned_io *io)
{
	struct pinned_io_status status = { .size = sizeof(status) };

	assert_ok(pinned_io_query(io, &status));
	return status;
}

struct outcome batch_end(struct pinned_io *io)
{
	struct outcome outcome = { .result = pinned_io_wait(io, -1) };

	outcome.status = batch_status(io);
	assert_that(outcome.status.finished);
	if (!outcome.result)
		assert_cmp(outcome.status.done_bytes, ==, outcome.status.total_bytes);
	snprintf(outcome.reason, sizeof(outcome.reason), "%s", outcome.status.reason);
	assert_ok(pinned_io_destroy(io));
	return outcome;
}

struct outcome load_checked(struct pinned_pool *host, int fd, struct memory *memory, uint64_t flags)
{
	struct pinned_io_range range = { fd, 0, memory->size, memory->data };
	struct outcome outcome = batch_end(batch_read(host, &range, 1, flags, NULL));

	assert_ok(outcome.result);
	assert_loaded(memory, &range, 1);
	return outcome;
}
