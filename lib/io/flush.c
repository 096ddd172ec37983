// SPDX-License-Identifier: MIT
/*
 * Flushes the files of durable batches. The kernel reports failed writeback once for
 * each open file, to whoever asks first, and batches may share a descriptor. So the
 * batch that is told passes it on to every other one that is writing that file.
 */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "io/io.h"

static bool same_file(const struct io_file *a, const struct io_file *b)
{
	return a->device == b->device && a->inode == b->inode;
}

/* Called before the batch's first write. */
void io_flush_join(struct io_engine *engine, struct io_file *file)
{
	io_lock(engine);
	list_add_tail(&engine->flushes.files, &file->flush_link);
	io_unlock(engine);
}

void io_flush_leave(struct io_engine *engine, struct io_file *file)
{
	io_lock(engine);
	list_del(&file->flush_link);
	io_unlock(engine);
}

/* Whether a flush of this file, among the first @begun, has yet to say how it went. */
static bool flush_is_pending_locked(struct io_flushes *flushes, const struct io_file *file,
				    uint64_t begun)
{
	struct io_file *other;

	list_for_each(other, &flushes->files, flush_link) {
		if (other->flush_number && other->flush_number <= begun && same_file(other, file))
			return true;
	}
	return false;
}

int io_flush(struct io_engine *engine, struct io_file *file)
{
	struct io_flushes *flushes = &engine->flushes;
	struct io_file *other;
	uint64_t begun;
	int code;

	io_lock(engine);
	file->flush_number = ++flushes->begun;
	io_unlock(engine);
	code = TEMP_FAILURE_RETRY(fdatasync(file->fd)) ? errno : 0;

	io_lock(engine);
	file->flush_number = 0;
	list_for_each(other, &flushes->files, flush_link) {
		if (code && same_file(other, file))
			other->flush_error = code;
	}
	pthread_cond_broadcast(&flushes->ended);
	begun = flushes->begun;
	while (flush_is_pending_locked(flushes, file, begun))
		pthread_cond_wait(&flushes->ended, &engine->lock);
	code = file->flush_error;
	io_unlock(engine);
	if (!code)
		return 0;
	return error_set(code, "flushing descriptor %d to storage failed: %s", file->fd,
			 strerror(code));
}
