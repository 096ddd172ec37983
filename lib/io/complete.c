// SPDX-License-Identifier: MIT
/*
 * Records what has completed, and ends batches. A batch is closed when its I/O is
 * over, and finished when it is closed and its stream, if any, has passed it.
 */
#include <stdio.h>

#include "io/io.h"

/* The first failure is the batch's result, and no job starts after it. */
static void fail_locked(struct pinned_io *io, int error, const char *message)
{
	if (io->error || io->finished)
		return;
	snprintf(io->message, sizeof(io->message), "%s", message);
	io->error = error;
	list_del(&io->link);
	pthread_cond_broadcast(&io->changed);
}

/* Once the lock is dropped after this, the batch may be gone. */
static void finish_locked(struct pinned_io *io)
{
	if (!io->closed || io->finished || (io->order.active && !io->order.passed))
		return;
	io_staging_release_locked(io);
	io->finished = true;
	pthread_cond_broadcast(&io->changed);
}

/* Ends the batch's I/O if none is running or left to run. Drops the lock to do so. */
void io_batch_try_close_locked(struct pinned_io *io)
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
		fail_locked(io, err, pinned_last_error());
	io->closed = true;
	if (io->order.active)
		io->order.counts->gate = IO_GATE_OPEN;
	finish_locked(io);
}

void io_batch_abort_locked(struct pinned_io *io, int error, const char *message)
{
	fail_locked(io, error, message);
	io_batch_try_close_locked(io);
}

void io_batch_passed_locked(struct pinned_io *io)
{
	io->order.passed = true;
	finish_locked(io);
}

/* Jobs complete in any order, but the stream may go only as far as the first that has not. */
static void gate_advance_locked(struct io_order *order, unsigned int job_number)
{
	order->slot_done[job_number % order->slot_count] = true;
	while (order->slot_done[order->done % order->slot_count])
		order->slot_done[order->done++ % order->slot_count] = false;
	order->counts->gate = order->done;
}

/* Called once nothing touches the job's memory any more. */
void io_job_complete(struct io_job *job, int err)
{
	struct pinned_io *io = job->io;
	struct io_engine *engine = io->engine;

	io_lock(engine);
	io->paths |= job->paths;
	if (err)
		fail_locked(io, err, pinned_last_error());
	else
		io->done_bytes += job->bytes;
	if (io->order.slot_count && !io->error)
		gate_advance_locked(&io->order, job->number);
	if (!io->order.active && job->buffer)
		io_staging_put_locked(engine, job->buffer);
	io->running--;
	io_batch_try_close_locked(io);
	io_unlock(engine);
}
