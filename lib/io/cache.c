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

/*
 * Returns how many of the samples are cached, or -1 if it cannot tell. It uses mincore(), which
 * unlike cachestat() works through overlayfs.
 */
static int probe_mapping(const struct io_file *file)
{
	size_t size = MAX(file->size, file->end) + PAST_END;
	char *map = mmap(NULL, size, PROT_NONE, MAP_SHARED, file->fd, 0);
	int hits = -1;

	if (map == MAP_FAILED)
		return -1;
	/*
	 * If we may not write to the file, the kernel reports every page as resident. A page past
	 * the end of the file shows whether it is doing that.
	 */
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

/*
 * The fallback, which tries non-blocking reads. A miss starts a read from the disk, and a fast disk
 * may finish that in time to look like a hit. So it also checks that no block was read.
 */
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

/*
 * Whether at least half of the samples are cached. If we cannot tell, it returns true, since the
 * page cache is the safer path.
 */
bool io_cache_holds(const struct io_file *file)
{
	int hits = probe_mapping(file);

	if (hits < 0)
		hits = probe_reads(file);
	return 2 * (unsigned int)hits >= file->sample_count;
}
