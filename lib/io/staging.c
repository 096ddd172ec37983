// SPDX-License-Identifier: MIT
/*
 * A pool's bounded set of staging buffers. Only a submitting thread allocates,
 * so workers never wait for the pool. One buffer is enough to make progress, and
 * batches in stream order never take the last, so nothing here waits for a stream.
 */
#include <errno.h>
#include <unistd.h>

#include "io/io.h"

#define MIN_BUFFER_SIZE (64 * KIB)
#define STREAM_QUEUE_JOBS 640 /* about as many as a stream's queue holds */
#define GROWTH_UNIT (2 * MIB)
#define CAP_SHARE 4 /* staging takes at most a quarter of host_max */
#define FEW_BUFFERS 8U /* enough to keep the disk and the GPU both busy */

/* The caller has seen that there is an idle one. */
struct io_buffer *io_staging_take_locked(struct io_engine *engine)
{
	struct io_buffer *buffer = engine->staging.idle;

	engine->staging.idle = buffer->next;
	return buffer;
}

void io_staging_put_locked(struct io_engine *engine, struct io_buffer *buffer)
{
	buffer->next = engine->staging.idle;
	engine->staging.idle = buffer;
	pthread_cond_broadcast(&engine->staging.returned);
	if (!list_empty(&engine->plain.starved))
		pthread_cond_signal(&engine->plain.work);
}

static bool staging_is_used(const struct io_staging *staging)
{
	return staging->shared_demand || staging->ordered_demand;
}

/* Frees the idle buffers, except that running batches keep one to share. */
void io_staging_trim(struct io_engine *engine)
{
	struct io_staging *staging = &engine->staging;
	void *blocks[IO_MAX_BUFFERS];
	unsigned int count = 0;

	io_rings_trim(&engine->rings); /* first, since they pin the buffers */
	io_lock(engine);
	while (staging->idle && (!staging_is_used(staging) || staging->idle->next)) {
		struct io_buffer *buffer = io_staging_take_locked(engine);

		blocks[count++] = buffer->block;
		buffer->serial = 0;
		staging->count--;
	}
	io_unlock(engine);
	while (count)
		pinned_free_idle(engine->pool, blocks[--count]);
}

static size_t staging_budget(struct pinned_pool *pool)
{
	return pool_settings(pool).host_max / CAP_SHARE;
}

static size_t buffer_size_for(size_t budget)
{
	size_t size = IO_BUFFER_SIZE;

	while (size > MIN_BUFFER_SIZE && size > budget / FEW_BUFFERS)
		size /= 2;
	return size;
}

/* Blocks are usually aligned well enough, and padding a huge page would take two. */
static int block_alloc(struct pinned_pool *pool, size_t size, void **block)
{
	int err = pinned_alloc(pool, size, block);

	if (err || (uintptr_t)*block % IO_ALIGN == 0)
		return err;
	pinned_free_idle(pool, *block);
	return pinned_alloc(pool, size + IO_ALIGN, block);
}

static size_t pool_idle(struct pinned_pool *pool)
{
	struct pinned_stats stats = { .size = sizeof(stats) };

	if (pinned_pool_stats(pool, &stats))
		return 0;
	return sub_or_zero(stats.reserved_bytes, stats.allocated_bytes + stats.pending_bytes);
}

/* Running out would wait for streams and call the program's out-of-memory handler. */
bool io_pool_has_room(struct pinned_pool *pool, size_t size)
{
	size_t free_bytes;

	if (size <= pool_idle(pool))
		return true;
	return !pinned_pool_memory(pool, &free_bytes, NULL) &&
	       free_bytes >= round_up(size, GROWTH_UNIT);
}

/*
 * One growth for all the buffers takes a fraction of the time of one for each. Idle memory is used
 * up first, or the pool would map and register this block a second time to include it.
 */
static void pool_grow_once(struct pinned_pool *pool, size_t size, unsigned int count)
{
	void *block;

	if (count > 1 && pool_idle(pool) < GROWTH_UNIT && io_pool_has_room(pool, count * size) &&
	    !pinned_alloc(pool, count * size, &block))
		pinned_free_idle(pool, block);
}

static void buffer_insert_locked(struct io_engine *engine, void *block, size_t size)
{
	struct io_staging *staging = &engine->staging;
	struct io_buffer *buffer = staging->buffers;

	while (buffer->serial)
		buffer++;
	*buffer = (struct io_buffer){
		.block = block,
		.data = (char *)block + (-(uintptr_t)block % IO_ALIGN),
		.size = size,
		.serial = ++staging->serial,
		.index = buffer - staging->buffers,
	};
	staging->size = size;
	staging->count++;
	io_staging_put_locked(engine, buffer);
}

static unsigned int buffer_limit(size_t budget, size_t size)
{
	return MIN(MAX(budget / size, 1), IO_MAX_BUFFERS);
}

/* Nothing is claimed meanwhile, since the pool may call the program, and the program us. */
static int staging_add(struct io_engine *engine, size_t size, size_t budget)
{
	struct io_staging *staging = &engine->staging;
	void *block;
	bool fits;
	int err = block_alloc(engine->pool, size, &block);

	if (err)
		return err;
	io_lock(engine);
	fits = !staging->count ||
	       (size == staging->size && staging->count < buffer_limit(budget, size));
	if (fits)
		buffer_insert_locked(engine, block, size);
	io_unlock(engine);
	if (!fits)
		pinned_free_idle(engine->pool, block);
	return 0;
}

/* How many more buffers of *@size are wanted. A worker fills one while the GPU empties another. */
static unsigned int staging_missing(struct io_engine *engine, size_t budget, size_t *size,
				    bool *first)
{
	struct io_staging *staging = &engine->staging;
	unsigned int shared, missing;

	io_lock(engine);
	*first = !staging->count;
	if (!*first)
		*size = staging->size;
	shared = MIN(MAX(staging->shared_demand, 1), 2 * engine->workers);
	missing = sub_or_zero(MIN(staging->ordered_demand + shared, buffer_limit(budget, *size)),
			      staging->count);
	io_unlock(engine);
	return missing;
}

/* Adds the buffers that the pool can spare. False if there is not even one. */
static bool staging_grow(struct io_engine *engine, size_t budget)
{
	size_t first_size = buffer_size_for(budget);
	bool first = true;

	/* Bounded, because another thread may trim as fast as this one adds. */
	for (unsigned int tries = 0; tries < IO_MAX_BUFFERS; tries++) {
		size_t size = first_size;
		unsigned int missing = staging_missing(engine, budget, &size, &first);

		pool_grow_once(engine->pool, size, missing);
		if (missing && io_pool_has_room(engine->pool, size) &&
		    !staging_add(engine, size, budget))
			continue;
		if (!first || first_size == MIN_BUFFER_SIZE)
			break;
		first_size /= 2;
	}
	return !first;
}

/* Starts afresh if the cap has changed, or the buffers were made small for lack of room. */
static void staging_drop_stale(struct io_engine *engine, size_t budget)
{
	struct io_staging *staging = &engine->staging;
	bool stale;

	io_lock(engine);
	stale = staging->count && !staging_is_used(staging) &&
		(staging->size != buffer_size_for(budget) ||
		 staging->count > buffer_limit(budget, staging->size));
	io_unlock(engine);
	if (stale)
		io_staging_trim(engine);
}

/* While the staging has users, its buffers' size does not change. */
static void batch_fit(struct pinned_io *io)
{
	size_t size;

	io_lock(io->engine);
	size = io->engine->staging.size;
	io_unlock(io->engine);
	if (size < io->job_size)
		io_plan(io, size);
}

/*
 * Copies out of the page cache are much faster while the staging that they use stays in the CPU's
 * cache, of which a quarter is taken to be ours. Beyond that, the GPU prefers larger copies.
 */
void io_staging_init(struct io_engine *engine)
{
	long cache = sysconf(_SC_LEVEL3_CACHE_SIZE);
	size_t per_buffer = MAX(cache, 0) / 4 / (2 * engine->workers);

	pthread_cond_init(&engine->staging.returned, NULL);
	engine->staging.cached_job_size = per_buffer >= 2 * MIB ? 2 * MIB : MIB;
}

/* The disk is fastest with the largest jobs. */
static size_t fastest_job_size(const struct pinned_io *io)
{
	for (const struct io_file *file = io->files; file; file = file->next) {
		if (!file->cached && file->bytes >= IO_SMALL)
			return IO_BUFFER_SIZE;
	}
	return io->engine->staging.cached_job_size;
}

/* Submitting blocks while the stream's queue is full. Larger jobs are used if they avoid that. */
static size_t ordered_job_size(const struct pinned_io *io)
{
	size_t fastest = fastest_job_size(io);

	for (size_t size = fastest; size <= IO_BUFFER_SIZE; size *= 2) {
		if (io->total_bytes / size <= STREAM_QUEUE_JOBS)
			return size;
	}
	return fastest;
}

static void demand_add_locked(struct pinned_io *io, unsigned int *demand, unsigned int buffers)
{
	io->staging_share = buffers;
	io->staging_demand = demand;
	*demand += buffers;
}

/* Plans a batch that takes its buffers job by job, and sees that there are some. */
int io_staging_share(struct pinned_io *io)
{
	unsigned int wanted = io_plan(io, fastest_job_size(io));
	struct io_engine *engine = io->engine;
	size_t budget;

	if (!wanted)
		return 0;
	budget = staging_budget(io->pool);
	staging_drop_stale(engine, budget);
	io_lock(engine);
	demand_add_locked(io, &engine->staging.shared_demand, MIN(wanted, IO_MAX_BUFFERS));
	io_unlock(engine);

	if (!staging_grow(engine, budget)) {
		int err;

		if (!io->targets && io_files_avoid_direct(io)) {
			io_staging_release(io);
			io_batch_note(io, IO_NOTE_NO_STAGING,
				      "the pool has no room to stage O_DIRECT");
			io_plan(io, IO_BUFFER_SIZE);
			return 0;
		}
		/* Only now is it worth all that the pool can do about a shortage. */
		err = staging_add(engine, MIN_BUFFER_SIZE, budget);
		if (err)
			return error_set(-err, "no room for a staging buffer: %s",
					 pinned_last_error());
		staging_grow(engine, budget);
	}
	batch_fit(io);
	return 0;
}

/* Batches that wait for a stream leave a quarter of the buffers to those that do not. */
static bool slots_claim(struct pinned_io *io, unsigned int wanted, size_t budget)
{
	struct io_staging *staging = &io->engine->staging;
	unsigned int left = buffer_limit(budget, buffer_size_for(budget)) * 3 / 4;
	unsigned int share = MIN(MIN(wanted, IO_MAX_SLOTS), left);
	bool claimed;

	io_lock(io->engine);
	left = sub_or_zero(left, staging->ordered_demand);
	claimed = left && left >= MIN(share, FEW_BUFFERS);
	if (claimed)
		demand_add_locked(io, &staging->ordered_demand, MIN(share, left));
	io_unlock(io->engine);
	return claimed;
}

/* Plans a batch that keeps its buffers as slots. False if it needs some and none can be had. */
bool io_staging_reserve(struct pinned_io *io)
{
	unsigned int wanted = io_plan(io, ordered_job_size(io));
	struct io_engine *engine = io->engine;
	struct io_staging *staging = &engine->staging;
	struct io_order *order = &io->order;
	size_t budget;

	if (!wanted)
		return true;
	budget = staging_budget(io->pool);
	staging_drop_stale(engine, budget);
	if (!slots_claim(io, wanted, budget))
		return false;
	staging_grow(engine, budget);
	io_lock(engine);
	while (staging->idle && order->slot_count < io->staging_share &&
	       staging->reserved + 1 < staging->count) {
		order->slots[order->slot_count++] = io_staging_take_locked(engine);
		staging->reserved++;
	}
	io_unlock(engine);
	if (order->slot_count)
		batch_fit(io);
	else
		io_staging_release(io);
	return order->slot_count;
}

void io_staging_release_locked(struct pinned_io *io)
{
	struct io_staging *staging = &io->engine->staging;
	struct io_order *order = &io->order;

	if (!io->staging_share)
		return;
	staging->reserved -= order->slot_count;
	while (order->slot_count)
		io_staging_put_locked(io->engine, order->slots[--order->slot_count]);
	*io->staging_demand -= io->staging_share;
	io->staging_share = 0;
}

void io_staging_release(struct pinned_io *io)
{
	io_lock(io->engine);
	io_staging_release_locked(io);
	io_unlock(io->engine);
}
