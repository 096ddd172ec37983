// SPDX-License-Identifier: MIT
/*
 * Cuts ranges into pieces, and groups those into jobs. The pieces are never stored. They depend
 * only on what is fixed at submission, so each walk over a job computes the same ones again.
 */
#include "io/io.h"

#define MIN_JOB_PIECES 8

static bool is_aligned(uint64_t value)
{
	return value % IO_ALIGN == 0;
}

/* An aligned stretch of the file, which O_DIRECT moves with no padding. */
static void piece_cut_body(struct io_piece *piece, size_t left, size_t room)
{
	piece->size = MIN(round_down(left, IO_ALIGN), room);
	piece->span = piece->size;
	piece->staged = piece->range->target || !is_aligned((uintptr_t)piece->data);
	piece->direct = true;
}

/* Reads the whole blocks around the wanted bytes into staging. */
static void piece_cut_padded(struct io_piece *piece, size_t left, size_t room)
{
	piece->lead = piece->offset % IO_ALIGN;
	piece->size = MIN(left, room - piece->lead);
	piece->span = round_up(piece->lead + piece->size, IO_ALIGN);
	piece->staged = true;
	piece->direct = true;
}

static void piece_cut_buffered(struct io_piece *piece, size_t left, size_t room)
{
	piece->size = MIN(left, room);
	piece->span = piece->size;
	piece->staged = piece->range->target;
}

/*
 * Whether to cut the range into an aligned body, which uses O_DIRECT, and unaligned ends, which use
 * the page cache. Writes need that, because they cannot be padded to whole blocks. Reads into host
 * memory gain from it if the body's address is aligned too, since they then need no staging.
 */
static bool range_has_body(const struct io_range *range, bool write)
{
	if (!write && (range->target || !is_aligned((uintptr_t)range->data - range->offset)))
		return false;
	if (is_aligned(range->offset) && is_aligned(range->size))
		return true;
	return range->size >= IO_SMALL && range->file->buffered_fd >= 0;
}

/* Cuts the piece at the cursor, without moving on. False if the job has no room for it. */
static bool walk_peek(const struct io_walk *walk, struct io_piece *piece)
{
	const struct pinned_io *io = walk->io;
	const struct io_range *range = &io->ranges[walk->cursor.range];
	size_t left = range->size - walk->cursor.position;
	size_t room = io->job_size - round_up(walk->used, IO_ALIGN);

	if (!room)
		return false;
	*piece = (struct io_piece){
		.range = range,
		.data = range->data + walk->cursor.position,
		.offset = range->offset + walk->cursor.position,
	};
	if (range->file->direct && range_has_body(range, io->write)) {
		if (is_aligned(piece->offset) && left >= IO_ALIGN)
			piece_cut_body(piece, left, room);
		else
			piece_cut_buffered(piece, left, IO_ALIGN - piece->offset % IO_ALIGN);
	} else if (range->file->direct && !io->write) {
		piece_cut_padded(piece, left, room);
	} else {
		piece_cut_buffered(piece, left, room);
	}
	piece->place = piece->direct ? round_up(walk->used, IO_ALIGN) : walk->used;
	return true;
}

static void walk_pass(struct io_walk *walk, const struct io_piece *piece)
{
	walk->used = piece->place + piece->span;
	walk->left--;
	walk->cursor.position += piece->size;
	if (walk->cursor.position == piece->range->size)
		walk->cursor = (struct io_cursor){ .range = walk->cursor.range + 1 };
}

struct io_walk io_walk_start(const struct io_job *job)
{
	return (struct io_walk){ .io = job->io, .cursor = job->start, .left = job->count };
}

bool io_walk_next(struct io_walk *walk, struct io_piece *piece)
{
	if (!walk->left || !walk_peek(walk, piece))
		return false;
	walk_pass(walk, piece);
	return true;
}

/* Describes the job at @cursor and moves past it. A job copies within one context only. */
void io_job_plan(struct pinned_io *io, struct io_cursor *cursor, struct io_job *job)
{
	struct io_walk walk = { .io = io, .cursor = *cursor, .left = io->job_pieces };
	struct io_piece piece;

	*job = (struct io_job){ .io = io, .start = *cursor };
	while (walk.left && walk.cursor.range < io->count && walk_peek(&walk, &piece)) {
		struct io_target *target = piece.range->target;

		if (target && job->target && target != job->target)
			break;
		if (target)
			job->target = target;
		job->staged |= piece.staged;
		job->bytes += piece.size;
		job->count++;
		walk_pass(&walk, &piece);
	}
	*cursor = walk.cursor;
}

/* Sizes the jobs so that every worker gets some. Returns how many of them need staging. */
unsigned int io_plan(struct pinned_io *io, size_t buffer_size)
{
	unsigned int workers = io->engine->workers;
	uint64_t share = round_up(io->total_bytes / workers, IO_SMALL);
	struct io_cursor cursor = { 0 };
	unsigned int staged = 0;
	struct io_job job;

	io->job_size = MIN(MAX(share, 2 * IO_SMALL), buffer_size);
	io->job_pieces = MIN(MAX(io->count / workers, MIN_JOB_PIECES), IO_MAX_PIECES);
	for (io->job_count = 0; cursor.range < io->count; io->job_count++) {
		io_job_plan(io, &cursor, &job);
		staged += job.staged;
	}
	return staged;
}
