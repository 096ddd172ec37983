// SPDX-License-Identifier: MIT
/* The life of a batch: checking its ranges, noting why it took its paths, and ending it. */
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "io/io.h"
#include "pool/extension.h"

#define MAX_BUCKETS ((size_t)1 << 16)

struct file_table {
	struct io_file **buckets;
	size_t size;
};

static int file_find(struct pinned_io *io, struct file_table *table, int fd, struct io_file **file)
{
	struct io_file **bucket = &table->buckets[(unsigned int)fd % table->size];
	int err;

	for (*file = *bucket; *file; *file = (*file)->next_in_bucket) {
		if ((*file)->fd == fd)
			return 0;
	}
	err = io_file_open(fd, io->write, file);
	if (err)
		return err;
	(*file)->next_in_bucket = *bucket;
	*bucket = *file;
	(*file)->next = io->files;
	io->files = *file;
	return 0;
}

static int range_check(const struct pinned_io *io, const struct io_file *file,
		       const struct pinned_io_range *range)
{
	int err;

	if (!range->data)
		return error_set(EINVAL, "the memory for %zu bytes is NULL", range->size);
	if (range->offset > INT64_MAX || range->size > INT64_MAX - range->offset ||
	    range->size > UINTPTR_MAX - (uintptr_t)range->data)
		return error_set(EINVAL, "%zu bytes at offset %" PRIu64 " overflow", range->size,
				 range->offset);
	/* The stream's earlier work may be what writes the file. */
	if (!io->write && !(io->flags & PINNED_IO_STREAM)) {
		err = io_file_check_end(file, range->offset, range->size);
		if (err)
			return err;
	}
	if (range->size > IO_MAX_BYTES - io->total_bytes)
		return error_set(E2BIG, "a batch moves at most 64 TiB; split it");
	return 0;
}

static int range_add(struct pinned_io *io, struct file_table *table,
		     const struct pinned_io_range *range)
{
	struct io_file *file;
	int err = file_find(io, table, range->fd, &file);

	if (err || !range->size)
		return err;
	err = range_check(io, file, range);
	if (err)
		return err;
	io->ranges[io->count++] = (struct io_range){
		.file = file,
		.data = range->data,
		.offset = range->offset,
		.size = range->size,
	};
	file->end = MAX(file->end, range->offset + range->size);
	file->bytes += range->size;
	io->total_bytes += range->size;
	return 0;
}

static int ranges_add(struct pinned_io *io, const struct pinned_io_range *ranges, size_t count)
{
	struct file_table table = { .size = MIN(count, MAX_BUCKETS) };
	int err = 0;

	if (!count)
		return 0;
	io->ranges = calloc(count, sizeof(*io->ranges));
	table.buckets = calloc(table.size, sizeof(struct io_file *));
	if (!io->ranges || !table.buckets)
		err = error_set(ENOMEM, "out of memory for a batch of %zu ranges", count);
	for (size_t i = 0; i < count && !err; i++) {
		err = range_add(io, &table, &ranges[i]);
		if (err && count > 1)
			error_format("range %zu: %s", i, pinned_last_error());
	}
	free(table.buckets);
	return err;
}

int io_batch_create(struct io_engine *engine, const struct pinned_io_range *ranges, size_t count,
		    unsigned int flags, bool write, struct pinned_io **result)
{
	struct pinned_io *io = calloc(1, sizeof(*io));
	pthread_condattr_t attr;
	int err;

	if (!io)
		return error_set(ENOMEM, "out of memory for a batch");
	io->engine = engine;
	io->pool = engine->pool;
	io->flags = flags;
	io->write = write;
	io->reason = "";
	list_init(&io->link);
	pthread_rwlock_init(&io->write_lock, NULL);
	pthread_condattr_init(&attr);
	pthread_condattr_setclock(&attr, CLOCK_MONOTONIC);
	pthread_cond_init(&io->changed, &attr);
	pthread_condattr_destroy(&attr);
	pool_user_add(io->pool);
	io_lock(engine);
	engine->batches++;
	io_unlock(engine);

	err = ranges_add(io, ranges, count);
	if (err) {
		io_batch_free(io);
		return err;
	}
	if (flags & PINNED_IO_NO_URING) {
		io->no_uring = true;
		io_batch_note(io, IO_NOTE_TOLD_NO_URING, "io_uring was declined");
	}
	*result = io;
	return 0;
}

/* The batch has finished, or never started. */
void io_batch_free(struct pinned_io *io)
{
	io_lock(io->engine);
	io_staging_leave_locked(io);
	io->engine->batches--;
	io_unlock(io->engine);

	if (!io->closed)
		io_files_close(io);
	while (io->files) {
		struct io_file *file = io->files;

		io->files = file->next;
		free(file);
	}
	io_order_free(io);
	io_targets_free(io);
	for (int note = 0; note < IO_NOTES; note++)
		free(io->reasons[note]);
	pthread_cond_destroy(&io->changed);
	pthread_rwlock_destroy(&io->write_lock);
	pool_user_remove(io->pool);
	free(io->ranges);
	free(io);
}

/* Each note makes a new string, because a caller may still be reading the old one. */
void io_batch_note(struct pinned_io *io, enum io_note note, const char *format, ...)
{
	char text[ERROR_MAX];
	char *reason;
	va_list args;

	va_start(args, format);
	/* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it misses va_start() */
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	io_lock(io->engine);
	if (!io->reasons[note] &&
	    asprintf(&reason, "%s%s%s", io->reason, *io->reason ? "; " : "", text) >= 0) {
		io->reasons[note] = reason;
		io->reason = reason;
	}
	io_unlock(io->engine);
}

/* Logs fallbacks that are new to the pool. Not for workers: the callback could block them. */
void io_batch_log(struct pinned_io *io)
{
	struct io_engine *engine = io->engine;
	char text[2 * ERROR_MAX] = "";
	unsigned int before;

	io_lock(engine);
	before = engine->logged;
	for (int note = IO_NOTE_NO_DIRECT; note < IO_NOTES; note++) {
		if (io->reasons[note])
			engine->logged |= 1U << note;
	}
	if (engine->logged != before)
		snprintf(text, sizeof(text), "file transfer: %s", io->reason);
	io_unlock(engine);
	if (*text)
		log_message(PINNED_LOG_INFO, text);
}

/* The first failure is the batch's result, and no job starts after it. */
void io_batch_fail_locked(struct pinned_io *io, int error, const char *message)
{
	if (io->error || io->finished)
		return;
	snprintf(io->message, sizeof(io->message), "%s", message);
	io->error = error;
	list_del(&io->link);
	pthread_cond_broadcast(&io->changed);
}

/* Once the lock is dropped after this, the batch may be gone. */
void io_batch_finish_locked(struct pinned_io *io)
{
	if (!io->closed || io->finished || (io->order.active && !io->order.passed))
		return;
	io_staging_leave_locked(io);
	io->finished = true;
	pthread_cond_broadcast(&io->changed);
}

/* Ends the batch's I/O if none is running or left to run. Drops the lock to do so. */
void io_batch_settle_locked(struct pinned_io *io)
{
	int err;

	if (io->closing || io->running || (!io->error && io->cursor.range < io->count))
		return;
	io->closing = true;
	io_unlock(io->engine);
	err = io->error ? 0 : io_files_commit(io);
	io_files_close(io);
	io_lock(io->engine);
	if (err)
		io_batch_fail_locked(io, err, pinned_last_error());
	io->closed = true;
	if (io->order.active)
		io_order_release_locked(io);
	io_batch_finish_locked(io);
}
