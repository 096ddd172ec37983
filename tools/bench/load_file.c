// SPDX-License-Identifier: MIT
/* The file that the section "load" reads, and the check of what reaches the GPU. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "cli/allocator.h"
#include "load.h"

static uint64_t word_at(uint64_t offset)
{
	return (offset + 1) * 0x9e3779b97f4a7c15ULL;
}

static int file_fill(const struct load *load)
{
	uint64_t *words = (uint64_t *)load->scratch;
	int fd = load->cached.fd;

	for (size_t offset = 0; offset < load->size; offset += CHUNK_SIZE) {
		for (size_t i = 0; i < CHUNK_SIZE / sizeof(*words); i++)
			words[i] = word_at(offset + i * sizeof(*words));
		errno = ENOSPC; /* if the write is short */
		if (write(fd, words, CHUNK_SIZE) != (ssize_t)CHUNK_SIZE)
			return error_errno("writing the file");
		sync_file_range(fd, (off_t)offset, CHUNK_SIZE, SYNC_FILE_RANGE_WRITE);
	}
	return fsync(fd) ? error_errno("writing the file") : 0;
}

static int file_create(struct load *load, const char *folder)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/pinned-bench-XXXXXX", folder);
	load->cached.fd = mkstemp(path);
	if (load->cached.fd < 0)
		return error_errno("creating the file");
	load->direct.fd = open(path, O_RDONLY | O_DIRECT);
	cufile_open(&load->cached);
	if (load->direct.fd >= 0)
		cufile_open(&load->direct);
	unlink(path);
	return file_fill(load);
}

int load_open(struct load *load, const struct gpu *gpu, const char *folder, size_t size)
{
	*load = (struct load){ .gpu = gpu, .size = size, .cached.fd = -1, .direct.fd = -1 };
	return gpu_streams_create(gpu, &load->stream, 1)				       ?:
		       allocator_host.open(gpu->device, &load->staging_pool)		       ?:
		       allocator_host.open(gpu->device, &load->scratch_pool)		       ?:
		       allocator_device.open(gpu->device, &load->device_pool)		       ?:
		       pinned_alloc(load->scratch_pool, SCRATCH_SIZE, (void **)&load->scratch) ?:
		       pinned_alloc(load->device_pool, size, (void **)&load->device)	       ?:
		       file_create(load, folder);
}

static void source_close(struct source *source)
{
	cufile_close(source);
	if (source->fd >= 0)
		close(source->fd);
}

void load_close(struct load *load)
{
	void *pools[] = { load->staging_pool, load->scratch_pool, load->device_pool };

	source_close(&load->cached);
	source_close(&load->direct);
	for (size_t i = 0; i < ARRAY_SIZE(pools); i++) {
		if (pools[i])
			pinned_pool_destroy(pools[i]);
	}
	gpu_streams_destroy(&load->stream, 1);
}

static int chunk_copy(const struct load *load, size_t offset, bool back)
{
	CUdeviceptr device = (uintptr_t)load->device + offset;
	CUresult result =
		back ? cuda.copy_to_host(load->scratch, device, CHUNK_SIZE, load->stream) :
		       cuda.copy_to_device(device, load->scratch, CHUNK_SIZE, load->stream);

	return cuda_check(result ?: cuda.stream_sync(load->stream), "copying");
}

int work_wipe(const struct work *work)
{
	int err = 0;

	memset(work->load->scratch, 0, CHUNK_SIZE);
	for (size_t at = 0; !err && at < work->ranges[0].size * work->count; at += CHUNK_SIZE)
		err = chunk_copy(work->load, at, false);
	return err;
}

int work_verify(const struct work *work)
{
	size_t each = work->ranges[0].size;

	for (size_t at = 0; at < each * work->count; at += RECORD_SIZE) {
		uint64_t offset = work->ranges[at / each].offset + at % each;
		const uint64_t *record = (uint64_t *)(work->load->scratch + at % CHUNK_SIZE);
		int err = at % CHUNK_SIZE ? 0 : chunk_copy(work->load, at, true);

		if (err)
			return err;
		for (size_t i = 0; i < RECORD_SIZE / sizeof(*record); i++) {
			if (record[i] != word_at(offset + i * sizeof(*record)))
				return error_set(EIO, "wrong bytes near offset %zu",
						 (size_t)offset);
		}
	}
	return 0;
}
