// SPDX-License-Identifier: MIT
/* Guesses from a few samples whether the bytes that a batch reads are in the page cache. */
#include <errno.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

#include "io/io.h"

#define BYTES_PER_SAMPLE (64 * KIB)
/* No folio reaches this far past the end of a file. */
#define PAST_END (4 * MIB)

/* Called for each range in turn, once the file's byte count is complete. */
void io_cache_sample(const struct io_range *range)
{
	struct io_file *file = range->file;
	uint64_t wanted = MIN(file->bytes / BYTES_PER_SAMPLE + 1, IO_MAX_SAMPLES);
	uint64_t stride = file->bytes / wanted;

	while (file->sample_count < wanted) {
		uint64_t next = file->sample_count * stride + stride / 2 - file->sampled_bytes;

		if (next >= range->size)
			break;
		file->samples[file->sample_count++] = range->offset + next;
	}
	file->sampled_bytes += range->size;
}

static bool page_is_resident(char *map, uint64_t offset)
{
	unsigned char state = 1;

	mincore(map + round_down(offset, getpagesize()), 1, &state);
	return state & 1;
}

/* Unlike cachestat(), this sees through overlayfs. Returns the hits, or -1 if it cannot tell. */
static int probe_mapping(const struct io_file *file)
{
	size_t size = MAX(file->size, file->end) + PAST_END;
	char *map = mmap(NULL, size, PROT_NONE, MAP_SHARED, file->fd, 0);
	int hits = -1;

	if (map == MAP_FAILED)
		return -1;
	/* Of a file that we could not write, the kernel calls every page resident. */
	if (!page_is_resident(map, size - 1)) {
		hits = 0;
		for (unsigned int i = 0; i < file->sample_count; i++)
			hits += page_is_resident(map, file->samples[i]);
	}
	munmap(map, size);
	return hits;
}

static long thread_blocks_read(void)
{
	struct rusage usage = { 0 };

	getrusage(RUSAGE_THREAD, &usage);
	return usage.ru_inblock;
}

/* Second choice: a miss starts a read, which a fast disk may even finish in time to succeed. */
static int probe_reads(const struct io_file *file)
{
	char byte;
	struct iovec vector = { .iov_base = &byte, .iov_len = 1 };
	int hits = 0;

	for (unsigned int i = 0; i < file->sample_count; i++) {
		long before = thread_blocks_read();
		ssize_t got = preadv2(file->fd, &vector, 1, (off_t)file->samples[i], RWF_NOWAIT);

		hits += (got >= 0 || errno != EAGAIN) && thread_blocks_read() == before;
	}
	return hits;
}

/* True also when there is no telling, since the page cache is the safer path. */
bool io_cache_holds(const struct io_file *file)
{
	int hits = probe_mapping(file);

	if (hits < 0)
		hits = probe_reads(file);
	return 2 * (unsigned int)hits >= file->sample_count;
}
