// SPDX-License-Identifier: MIT
/*
 * Speeds up buffered writes into a file that has a size but no data yet. Writers to
 * one file queue on its lock, and spend most of their turn getting new pages. Reading
 * a hole gets those pages too, and needs no lock, so each worker does that first.
 * It is only a hint: pwrite() still moves every byte and meets every error.
 */
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "io/io.h"
#include "sys/advice.h"

/* With fewer jobs than this there is no queue to shorten. */
#define MIN_BYTES (4 * IO_BUFFER_SIZE)

/* A network file system would fetch the zeros from its server. */
static bool holes_are_local(int fd)
{
	struct statfs fs;

	return !fstatfs(fd, &fs) &&
	       (fs.f_type == EXT4_SUPER_MAGIC || fs.f_type == XFS_SUPER_MAGIC ||
		fs.f_type == OVERLAYFS_SUPER_MAGIC);
}

/* One mapping serves the batch, since making one waits for every fault in the process. */
void io_holes_open(struct pinned_io *io, struct io_file *file)
{
	char *map;

	if (!io->write || file->direct || !file->empty || file->bytes < MIN_BYTES ||
	    file->end > file->size || (file->flags & O_ACCMODE) != O_RDWR ||
	    !holes_are_local(file->fd))
		return;
	map = mmap(NULL, file->end, PROT_READ, MAP_SHARED, file->fd, 0);
	if (map == MAP_FAILED)
		return;
	madvise(map, file->end, MADV_DONTFORK);
	madvise(map, file->end, MADV_HUGEPAGE);
	madvise(map, file->end, MADV_RANDOM); /* or one worker would read ahead for the others */
	file->holes = map;
	io_batch_note(io, IO_NOTE_HOLES, "the file is empty, so its pages are made in parallel");
}

void io_holes_fault(const struct io_piece *piece)
{
	char *map = piece->range->file->holes;
	uint64_t start = round_down(piece->offset, getpagesize());
	size_t size = piece->offset + piece->size - start;

	if (!map || piece->size < IO_SMALL)
		return;
	madvise(map + start, size, MADV_POPULATE_READ);
	madvise(map + start, size, MADV_DONTNEED); /* the pages stay cached, outside our RSS */
}

void io_holes_close(struct io_file *file)
{
	if (file->holes)
		munmap(file->holes, file->end);
}
