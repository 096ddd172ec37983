// SPDX-License-Identifier: MIT
/* A few io_uring rings, each borrowed for one job and empty again when it is returned. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "io/io.h"

#if __has_include(<liburing.h>) && !defined(PINNED_NO_LIBURING)

#include <liburing.h>

#define POLL_NS (100 * NS_PER_US)

struct io_ring {
	struct io_ring *next;
	struct io_uring uring;
	uint64_t fixed[IO_MAX_BUFFERS]; /* the serial of the buffer registered at each index */
	bool has_table;
};

static void ring_unregister(struct io_ring *ring)
{
	if (ring->has_table)
		io_uring_unregister_buffers(&ring->uring);
	ring->has_table = false;
	memset(ring->fixed, 0, sizeof(ring->fixed));
}

static void ring_close(struct io_ring *ring)
{
	io_uring_queue_exit(&ring->uring);
	free(ring);
}

static int ring_open(struct io_ring **result)
{
	struct io_ring *ring = calloc(1, sizeof(*ring));
	int err = ring ? io_uring_queue_init(IO_MAX_PIECES, &ring->uring, 0) : -ENOMEM;

	if (err) {
		free(ring);
		return err;
	}
	if (!io_descriptor_is_spare(ring->uring.ring_fd)) {
		ring_close(ring);
		return -EMFILE;
	}
	*result = ring;
	return 0;
}

/*
 * Takes an idle ring, opens a new one, or waits for one. Waiting cannot deadlock, since a ring is
 * held only during I/O. This fails only if there are no rings and none can be opened.
 */
static int ring_borrow(struct io_rings *rings, struct io_ring **ring)
{
	int err = 0;

	*ring = NULL;
	pthread_mutex_lock(&rings->lock);
	while (!*ring && !err) {
		if (rings->idle) {
			*ring = rings->idle;
			rings->idle = (*ring)->next;
		} else if (rings->count >= rings->limit) {
			pthread_cond_wait(&rings->returned, &rings->lock);
		} else {
			err = ring_open(ring);
			rings->count += !err;
			if (err && rings->count) {
				rings->limit = rings->count;
				err = 0;
			}
		}
	}
	pthread_mutex_unlock(&rings->lock);
	return err;
}

static void ring_return(struct io_rings *rings, struct io_ring *ring, bool discard)
{
	/* Closing alone would leave the buffers pinned while a forked child has the ring. */
	if (discard)
		ring_unregister(ring);
	pthread_mutex_lock(&rings->lock);
	if (discard) {
		ring_close(ring);
		rings->count--;
		pthread_cond_broadcast(&rings->returned);
	} else {
		ring->next = rings->idle;
		rings->idle = ring;
		pthread_cond_signal(&rings->returned);
	}
	pthread_mutex_unlock(&rings->lock);
}

/* Closes the idle rings and forgets past refusals. */
void io_rings_trim(struct io_rings *rings)
{
	struct io_ring *ring, *next;

	pthread_mutex_lock(&rings->lock);
	ring = rings->idle;
	rings->idle = NULL;
	rings->limit = IO_MAX_RINGS;
	rings->fixed_error = 0;
	pthread_mutex_unlock(&rings->lock);
	for (; ring; ring = next) {
		next = ring->next;
		ring_return(rings, ring, true);
	}
}

static int ring_register(struct io_ring *ring, const struct io_buffer *buffer)
{
#ifdef IORING_RSRC_REGISTER_SPARSE
	struct iovec vector = { .iov_base = buffer->data, .iov_len = buffer->size };
	int err = 0;

	if (!ring->has_table)
		err = io_uring_register_buffers_sparse(&ring->uring, IO_MAX_BUFFERS);
	if (err)
		return err;
	ring->has_table = true;
	err = io_uring_register_buffers_update_tag(&ring->uring, buffer->index, &vector, NULL, 1);
	if (err < 0)
		return err;
	ring->fixed[buffer->index] = buffer->serial;
	return 0;
#else
	return -ENOSYS;
#endif
}

/* Registers the job's buffer at its first use with this ring. */
static bool ring_use_fixed(struct io_ring *ring, const struct io_job *job)
{
	struct io_rings *rings = &job->io->engine->rings;
	int err = rings->fixed_error;

	if (!err && ring->fixed[job->buffer->index] != job->buffer->serial)
		err = ring_register(ring, job->buffer);
	if (!err)
		return true;
	rings->fixed_error = err;
	/* The locked-memory limit is shared by all the user's processes, so give it back. */
	ring_unregister(ring);
	io_batch_note(job->io, IO_NOTE_NO_FIXED, "fixed buffers were refused (%s)%s",
		      strerror(-err), err == -ENOMEM ? ": raise ulimit -l" : "");
	return false;
}

static void ring_queue(struct io_ring *ring, const struct io_job *job, struct io_request *request,
		       bool fixed)
{
	struct io_uring_sqe *sqe = io_uring_get_sqe(&ring->uring);
	int opcode = job->io->write ? IORING_OP_WRITE : IORING_OP_READ;

	if (fixed)
		opcode = job->io->write ? IORING_OP_WRITE_FIXED : IORING_OP_READ_FIXED;
	io_uring_prep_rw(opcode, sqe, request->fd, request->memory, request->size, request->offset);
	if (fixed)
		sqe->buf_index = job->buffer->index;
	io_uring_sqe_set_data(sqe, request);
}

/* Never gives up, because the kernel may write to the memory until each request completes. */
static void ring_reap(struct io_ring *ring, struct io_job *job, unsigned int count, bool fixed)
{
	while (count) {
		struct io_request *request;
		struct io_uring_cqe *cqe;

		if (io_uring_peek_cqe(&ring->uring, &cqe)) {
			if (io_uring_wait_cqe_nr(&ring->uring, &cqe, count))
				sleep_ns(POLL_NS);
			continue;
		}
		request = io_uring_cqe_get_data(cqe);
		if (cqe->res > 0) {
			request->done = cqe->res;
			job->paths |= PINNED_IO_PATH_URING;
			if (fixed && request->staged)
				job->paths |= PINNED_IO_PATH_FIXED;
		}
		io_uring_cqe_seen(&ring->uring, cqe);
		count--;
	}
}

static int ring_run(struct io_ring *ring, struct io_job *job, struct io_request *requests)
{
	bool fixed = job->buffer && ring_use_fixed(ring, job);
	unsigned int queued = 0, submitted = 0;
	int ret = 0;

	for (unsigned int i = 0; i < job->count; i++) {
		if (requests[i].fd >= 0) {
			ring_queue(ring, job, &requests[i], fixed && requests[i].staged);
			queued++;
		}
	}
	while (submitted < queued) {
		ret = io_uring_submit(&ring->uring);
		if (ret > 0)
			submitted += ret;
		else if (ret != -EINTR)
			break;
	}
	ring_reap(ring, job, submitted, fixed);
	if (submitted == queued)
		return 0;
	return ret ? ret : -EAGAIN;
}

/* Tries the job's requests once, all at the same time, and sets how much of each was done. */
void io_rings_run(struct io_job *job, struct io_request *requests)
{
	struct io_rings *rings = &job->io->engine->rings;
	struct io_ring *ring;
	int err = ring_borrow(rings, &ring);

	if (!err) {
		err = ring_run(ring, job, requests);
		/* Requests left in its queue must never be submitted. */
		ring_return(rings, ring, err);
	}
	if (!err)
		return;
	job->io->no_uring = true;
	io_batch_note(job->io, IO_NOTE_NO_URING, "io_uring was refused (%s)%s", strerror(-err),
		      err == -EPERM ?
			      ": allow it in the seccomp profile and kernel.io_uring_disabled" :
			      "");
}

#else /* no liburing */

void io_rings_trim(struct io_rings *rings)
{
}

void io_rings_run(struct io_job *job, struct io_request *requests)
{
	job->io->no_uring = true;
	io_batch_note(job->io, IO_NOTE_NO_URING,
		      "io_uring is left out of this build: install liburing's headers and rebuild");
}

#endif
