// SPDX-License-Identifier: MIT
/* The loader's state in a pool, and the workers that take jobs from its batches. */
#include <errno.h>
#include <sched.h>
#include <stdlib.h>

#include "io/io.h"
#include "pool/extension.h"

/* Workers sleep on the disk, so a few help even on one CPU. */
#define MIN_WORKERS 4

/* A worker's next job is read while the GPU copies its previous one. */
struct worker {
	struct io_engine *engine;
	struct io_job copying;
};

void io_crew_add_locked(struct io_crew *crew, struct pinned_io *io)
{
	if (io->error || io->cursor.range == io->count)
		return;
	if (list_empty(&io->link))
		list_add_tail(&crew->queue, &io->link);
	if (io->job_count - io->taken > 1)
		pthread_cond_broadcast(&crew->work);
	else
		pthread_cond_signal(&crew->work);
}

static bool job_take_locked(struct pinned_io *io, struct io_job *job)
{
	struct io_order *order = &io->order;

	if (io->error || io->cursor.range == io->count)
		return false;
	if (order->active ? !io_order_ready_locked(io) :
			    io->staging_share && !io->engine->staging.idle)
		return false;
	io_job_plan(io, &io->cursor, job);
	job->number = io->taken++;
	if (job->staged && order->active)
		job->buffer = order->slots[job->number % order->slot_count];
	else if (job->staged)
		job->buffer = io_staging_take_locked(io->engine);
	io->running++;
	return true;
}

/* Batches take turns, so that a small one does not wait behind a checkpoint. */
static bool crew_take_locked(struct io_crew *crew, struct io_job *job)
{
	struct pinned_io *io = list_first(&crew->starved, struct pinned_io, link), *next;

	if (io && crew->engine->staging.idle) {
		list_del(&io->link);
		list_add_after(&crew->queue, &io->link);
	}
	list_for_each_safe(io, next, &crew->queue, link) {
		if (job_take_locked(io, job))
			break;
		if (!io->order.active) {
			list_del(&io->link);
			list_add_tail(&crew->starved, &io->link);
		}
	}
	if (!io)
		return false;
	list_del(&io->link);
	if (io->cursor.range < io->count)
		list_add_tail(&crew->queue, &io->link);
	if (!list_empty(&crew->queue) || !list_empty(&crew->starved))
		pthread_cond_signal(&crew->work);
	return true;
}

/* Nothing touches the job's memory any more. */
static void job_retire(struct io_job *job, int err)
{
	struct pinned_io *io = job->io;
	struct io_engine *engine = io->engine;

	io_lock(engine);
	io->paths |= job->paths;
	if (err)
		io_batch_fail_locked(io, err, pinned_last_error());
	else
		io->done_bytes += job->bytes;
	if (io->order.active)
		io_order_job_done_locked(job);
	else if (job->buffer)
		io_staging_put_locked(engine, job->buffer);
	io->running--;
	io_batch_settle_locked(io);
	io_unlock(engine);
}

static void worker_drain(struct worker *worker)
{
	if (worker->copying.copied)
		job_retire(&worker->copying, io_copy_finish(&worker->copying));
}

static void worker_run(struct worker *worker, struct io_job *job)
{
	bool copies = job->target && !job->io->order.active;
	bool write = job->io->write;
	int err = 0;

	/* Another batch should not have to wait for this one's disk. */
	if (worker->copying.io != job->io)
		worker_drain(worker);
	if (copies && write) {
		err = io_copy_start(job);
		if (!err)
			err = io_copy_finish(job);
	}
	if (!err)
		err = io_job_transfer(job);
	if (!err && copies && !write)
		err = io_copy_start(job);
	if (!job->copied) {
		job_retire(job, err);
		return;
	}
	worker_drain(worker);
	worker->copying = *job;
}

/* Runs @job, or without one finishes the copy in flight. False if there was nothing to do. */
static bool worker_step_locked(struct worker *worker, struct io_job *job)
{
	if (!job && !worker->copying.copied)
		return false;
	io_unlock(worker->engine);
	if (job)
		worker_run(worker, job);
	else
		worker_drain(worker);
	io_lock(worker->engine);
	return true;
}

static void *worker_main(void *arg)
{
	struct io_crew *crew = arg;
	struct worker worker = { .engine = crew->engine };
	struct io_job job;

	io_lock(crew->engine);
	while (!crew->engine->stopping) {
		if (!worker_step_locked(&worker, crew_take_locked(crew, &job) ? &job : NULL))
			pthread_cond_wait(&crew->work, &crew->engine->lock);
	}
	io_unlock(crew->engine);
	return NULL;
}

/* Runs a whole batch, which nobody else knows of yet, on the calling thread. */
void io_run_here(struct pinned_io *io)
{
	struct io_engine *engine = io->engine;
	struct worker worker = { .engine = engine };
	struct io_job job;

	io_lock(engine);
	io_batch_settle_locked(io);
	while (!io->finished) {
		if (!worker_step_locked(&worker, job_take_locked(io, &job) ? &job : NULL))
			pthread_cond_wait(&engine->staging.returned, &engine->lock);
	}
	io_unlock(engine);
}

/* Starts as many workers as the open batches can use. False if the crew has none. */
bool io_crew_hire(struct io_crew *crew, struct pinned_io *io)
{
	struct io_engine *engine = crew->engine;
	unsigned int wanted;
	bool staffed;

	io_lock(engine);
	wanted = MIN(io->job_count + engine->batches - 1, engine->workers);
	while (crew->count < MAX(wanted, 1) &&
	       !thread_start(&crew->threads[crew->count], "pinned-io", worker_main, crew))
		crew->count++;
	staffed = crew->count;
	io_unlock(engine);
	if (!staffed)
		io_batch_note(io, IO_NOTE_NO_THREADS,
			      "no thread could be started, so the submitting call did the work");
	return staffed;
}

static void crew_init(struct io_crew *crew, struct io_engine *engine)
{
	crew->engine = engine;
	list_init(&crew->queue);
	list_init(&crew->starved);
	pthread_cond_init(&crew->work, NULL);
}

static void crew_dismiss(struct io_crew *crew)
{
	pthread_cond_broadcast(&crew->work);
	while (crew->count)
		pthread_join(crew->threads[--crew->count], NULL);
	pthread_cond_destroy(&crew->work);
}

static unsigned int workers_wanted(struct pinned_pool *pool)
{
	unsigned long count = 0;
	cpu_set_t cpus;
	char text[32];

	if (!pinned_pool_get(pool, "threads", text, sizeof(text)))
		count = strtoul(text, NULL, 10);
	if (count)
		return MIN(count, IO_MAX_WORKERS);
	if (sched_getaffinity(0, sizeof(cpus), &cpus))
		return IO_MAX_WORKERS;
	count = CPU_COUNT(&cpus);
	return MIN(MAX(count, MIN_WORKERS), IO_MAX_WORKERS);
}

static int engine_create(struct pinned_pool *pool, void **state)
{
	struct io_engine *engine = calloc(1, sizeof(*engine));

	if (!engine)
		return error_set(ENOMEM, "out of memory for the file loader");
	engine->pool = pool;
	engine->workers = workers_wanted(pool);
	pthread_mutex_init(&engine->lock, NULL);
	pthread_cond_init(&engine->staging.returned, NULL);
	crew_init(&engine->plain, engine);
	crew_init(&engine->ordered, engine);
	io_rings_init(&engine->rings);
	*state = engine;
	return 0;
}

/* Rings go first, since they pin the buffers. */
static void engine_trim(void *state)
{
	struct io_engine *engine = state;

	io_rings_trim(&engine->rings);
	io_staging_trim(engine);
}

static void engine_destroy(void *state)
{
	struct io_engine *engine = state;

	io_lock(engine);
	engine->stopping = true;
	io_unlock(engine);
	crew_dismiss(&engine->plain);
	crew_dismiss(&engine->ordered);
	engine_trim(engine);
	pthread_cond_destroy(&engine->rings.returned);
	pthread_mutex_destroy(&engine->rings.lock);
	pthread_cond_destroy(&engine->staging.returned);
	pthread_mutex_destroy(&engine->lock);
	free(engine);
}

int io_engine_get(struct pinned_pool *pool, struct io_engine **engine)
{
	static const struct pool_extension_ops ops = {
		.create = engine_create,
		.trim = engine_trim,
		.destroy = engine_destroy,
	};
	void *state = NULL;
	int err;

	if (!pool)
		return error_set(EINVAL, "the pool is NULL; file transfers need a host pool");
	err = pool_extension_get(pool, &ops, &state);
	*engine = state;
	return err;
}
