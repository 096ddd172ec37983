// SPDX-License-Identifier: MIT
/*
 * Runs a batch in a stream's order.
 *
 * While a stream is held, any CUDA call may end up waiting for it: other streams
 * share its hardware queue, and cudaFree() or a kernel's first launch waits for
 * it under the driver's lock. So what releases the stream must need no CUDA
 * call. The submitting call queues all the GPU's part on the stream itself:
 *
 *	report "reached"
 *	per group of jobs:  wait for the gate, copy, count the copies
 *	wait for the gate to open fully, report "passed"
 *
 * Reports are host functions that never block. The gate is a pinned word that
 * counts the jobs whose I/O is done. The copies are counted in another, which a
 * worker polls, because the stream stands still during a host function.
 * Job n uses slot n of the batch's own staging buffers, modulo their number.
 * Success, failure and cancellation all end by opening the gate fully.
 */
#include <errno.h>
#include <string.h>

#include "io/io.h"
#include "gpu/stream.h"

#define GROUPS 8
/* A failed context runs no more host functions. One failed query does not prove that. */
#define DEAD_AFTER_POLLS 3

/* Called in the stream's context. */
static int stream_check_capture(CUstream stream)
{
	CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
	CUresult result = cuda.stream_is_capturing(stream, &status);

	if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE)
		return error_set(
			EOPNOTSUPP,
			"a file transfer cannot be captured; submit it outside the capture");
	return cuda_check(result, "cuStreamIsCapturing");
}

/* Without CUDA the stream is not @wanted. @ctx is NULL for a default stream with no context. */
int io_order_check(struct pinned_pool *pool, CUstream stream, bool *wanted, CUcontext *ctx)
{
	struct cuda_scope scope;
	int err;

	*ctx = NULL;
	*wanted = cuda_attach() || (pool_settings(pool).cuda != SETTING_CUDA_OFF && !cuda_load());
	if (!*wanted)
		return 0;
	err = cuda_enter(&scope, NULL);
	if (err)
		return err;
	if (stream_is_default(stream))
		err = cuda_check(cuda.ctx_current(ctx), "cuCtxGetCurrent");
	else
		err = cuda_check(cuda.stream_ctx(stream, ctx), "cuStreamGetCtx");
	if (!err && *ctx)
		err = stream_check_capture(stream);
	cuda_leave(&scope);
	return err;
}

static void report_reached(void *arg)
{
	struct pinned_io *io = arg;

	io_lock(io->engine);
	io_queue_add_locked(&io->engine->ordered, io);
	io_unlock(io->engine);
}

static void report_passed(void *arg)
{
	struct pinned_io *io = arg;
	struct io_engine *engine = io->engine;

	io_lock(engine);
	io_batch_passed_locked(io);
	io_unlock(engine);
}

static int enqueue_report(struct pinned_io *io, CUstream stream, CUhostFn report)
{
	return cuda_check(cuda.launch_host_func(stream, report, io), "cuLaunchHostFunc");
}

static int enqueue_wait(struct pinned_io *io, CUstream stream, uint32_t value)
{
	CUdeviceptr gate = io->order.counts_address + offsetof(struct io_counts, gate);

	return cuda_check(cuda.stream_wait_value(stream, gate, value, CU_STREAM_WAIT_VALUE_GEQ),
			  "cuStreamWaitValue32");
}

static int enqueue_count(struct pinned_io *io, CUstream stream, uint32_t value)
{
	CUdeviceptr copied = io->order.counts_address + offsetof(struct io_counts, copied);

	return cuda_check(cuda.stream_write_value(stream, copied, value, 0),
			  "cuStreamWriteValue32");
}

/* A read's copies wait for their own jobs; a write's, for their slots' previous ones. */
static int enqueue_group(struct pinned_io *io, CUstream stream, struct io_cursor *cursor,
			 unsigned int first)
{
	unsigned int slot_count = io->order.slot_count;
	unsigned int end = MIN(first + io->order.group, io->job_count);
	unsigned int needed = io->write ? sub_or_zero(end, slot_count) : end;
	int err = needed ? enqueue_wait(io, stream, needed) : 0;
	struct io_job job;

	for (unsigned int number = first; number < end && !err; number++) {
		io_job_plan(io, cursor, &job);
		job.buffer = io->order.slots[number % slot_count];
		err = io_copy_enqueue(&job, stream);
	}
	return err ? err : enqueue_count(io, stream, end);
}

static int enqueue_all(struct pinned_io *io, CUstream stream)
{
	struct io_order *order = &io->order;
	unsigned int copies = io->targets ? io->job_count : 0;
	int err = enqueue_report(io, stream, report_reached);
	struct io_cursor cursor = { 0 };

	for (unsigned int first = 0; first < copies && !err && !io->error; first += order->group)
		err = enqueue_group(io, stream, &cursor, first);
	if (!err)
		err = enqueue_wait(io, stream, IO_GATE_OPEN);
	if (!err)
		err = cuda_check(cuda.event_record(order->end, stream), "cuEventRecord");
	return err ? err : enqueue_report(io, stream, report_passed);
}

/* Part of the batch is on the stream with no report to follow: let it through and wait. */
static void order_abort(struct pinned_io *io, CUstream stream, int err)
{
	io_lock(io->engine);
	io_batch_abort_locked(io, err, pinned_last_error());
	io_unlock(io->engine);
	cuda.stream_sync(stream);
	io_lock(io->engine);
	io_batch_passed_locked(io);
	while (!io->finished)
		pthread_cond_wait(&io->changed, &io->engine->lock);
	io_unlock(io->engine);
}

static int order_start(struct pinned_io *io, CUstream stream)
{
	struct io_order *order = &io->order;
	int err = event_create(&order->end);

	if (err)
		return err;
	order->group = MAX(order->slot_count / GROUPS, 1);
	order->active = true;
	err = enqueue_all(io, stream);
	if (err)
		order_abort(io, stream, err);
	return err;
}

/* Returns why the stream cannot be left to run the batch by itself, or NULL. */
static const char *order_obstacle(struct pinned_io *io, bool staged)
{
	struct io_order *order = &io->order;

	for (struct io_target *target = io->targets; target; target = target->next) {
		if (target->context.ctx != order->ctx)
			return "some memory belongs to another context than the stream";
	}
	if (!order->counts || !staged)
		return "the pool has no staging to spare";
	if (cuda.host_device_pointer(&order->counts_address, order->counts, 0))
		return "the pool's memory is not registered with CUDA";
	/* A copy from pageable memory reads it at once, before the file has filled it. */
	for (unsigned int slot = 0; io->targets && slot < order->slot_count; slot++) {
		if (!address_is_pinned(order->slots[slot]->data))
			return "the pool's memory is not registered with CUDA";
	}
	return io_queue_start(&io->engine->ordered, io) ? NULL : "there are no threads";
}

static int order_drain(const struct pinned_io *io, CUstream stream)
{
	struct cuda_scope scope;
	int err = cuda_enter(&scope, io->order.ctx);

	if (err)
		return err;
	err = stream_drain(stream);
	cuda_leave(&scope);
	return err;
}

/* Earlier batches may hold the staging. Only those on this stream are ours to wait for. */
static int order_prepare(struct pinned_io *io, CUstream stream, bool *staged)
{
	size_t size = sizeof(*io->order.counts);
	void *counts;
	int err;

	*staged = false;
	if (!io_pool_has_room(io->pool, size) || pinned_alloc(io->pool, size, &counts))
		return 0;
	io->order.counts = memset(counts, 0, size);
	*staged = io_staging_reserve(io);
	if (*staged)
		return 0;
	err = order_drain(io, stream);
	*staged = !err && io_staging_reserve(io);
	return err;
}

/* Without a context of its own, a default stream is the one of the memory's device. */
static int order_find_context(struct pinned_io *io, CUstream stream, CUcontext ctx)
{
	struct io_order *order = &io->order;
	struct cuda_scope scope;
	int err = 0;

	order->ctx = ctx;
	if (ctx)
		return 0;
	if (io->targets) {
		order->ctx = io->targets->context.ctx;
	} else {
		order->device = cuda_likely_device();
		err = cuda_context_get(order->device, &order->ctx);
		order->retained = !err;
	}
	if (!err)
		err = cuda_enter(&scope, order->ctx);
	if (err)
		return err;
	err = stream_check_capture(stream);
	cuda_leave(&scope);
	return err;
}

/*
 * On success either order.active is set and the batch is under way, or the
 * stream is idle and the caller must run the batch to its end before returning.
 */
int io_order_submit(struct pinned_io *io, CUstream stream, CUcontext ctx)
{
	struct cuda_scope scope;
	const char *obstacle;
	bool staged = false;
	int err = order_find_context(io, stream, ctx);

	if (!err)
		err = order_prepare(io, stream, &staged);
	if (!err)
		err = cuda_enter(&scope, io->order.ctx);
	if (err)
		return err;
	obstacle = order_obstacle(io, staged);
	if (obstacle) {
		io_batch_note(io, IO_NOTE_NO_ORDER,
			      "the submitting call waited for the stream, because %s", obstacle);
		io_staging_release(io);
		err = order_drain(io, stream);
	} else {
		err = order_start(io, stream);
	}
	cuda_leave(&scope);
	return err;
}

/* Called by whoever waits for the batch, to notice a stream that will never report. */
void io_order_poll(struct pinned_io *io)
{
	struct io_order *order = &io->order;
	struct cuda_scope scope;
	int err = cuda_enter(&scope, order->ctx);

	if (!err) {
		CUresult result = cuda.event_query(order->end);

		if (result != CUDA_ERROR_NOT_READY)
			err = cuda_check(result, "the batch's stream");
		cuda_leave(&scope);
	}
	io_lock(io->engine);
	order->failed_polls = err ? order->failed_polls + 1 : 0;
	if (err)
		io_batch_abort_locked(io, err, pinned_last_error());
	if (order->failed_polls >= DEAD_AFTER_POLLS && !order->passed) {
		order->abandoned = !cuda_usable();
		io_batch_passed_locked(io);
	}
	io_unlock(io->engine);
}

void io_order_free(struct pinned_io *io)
{
	struct io_order *order = &io->order;
	struct cuda_scope scope;

	if (order->end && !cuda_enter(&scope, order->ctx)) {
		cuda.event_destroy(order->end);
		cuda_leave(&scope);
	}
	if (order->retained)
		cuda_context_put(order->device);
	pinned_free_idle(io->pool, order->counts);
}
