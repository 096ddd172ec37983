// SPDX-License-Identifier: MIT
/*
 * A pool's bounded set of staging buffers. Only a submitting thread allocates,
 * so workers never wait for the pool, and one buffer is enough to make progress.
 */
#include <errno.h>
#include <string.h>

#include "base/size.h"
#include "io/io.h"

#define MIN_BUFFER_SIZE (64 * KIB)
#define CAP_SHARE 4 /* staging takes at most a quarter of host_max */
#define FEW_BUFFERS 8U /* enough to keep the disk and the GPU both busy */

struct io_buffer *io_staging_take_locked(struct io_engine *engine)
{
	struct io_buffer *buffer = engine->staging.idle;

	if (buffer)
		engine->staging.idle = buffer->next;
	return buffer;
}

void io_staging_put_locked(struct io_engine *engine, struct io_buffer *buffer)
{
	buffer->next = engine->staging.idle;
	engine->staging.idle = buffer;
	pthread_cond_broadcast(&engine->staging.changed);
	if (!list_empty(&engine->plain.queue))
		pthread_cond_signal(&engine->plain.work);
}

/* Frees the idle buffers, except that running batches keep one to share. */
void io_staging_trim(struct io_engine *engine)
{
	struct io_staging *staging = &engine->staging;
	void *blocks[IO_MAX_BUFFERS];
	unsigned int count = 0;

	io_lock(engine);
	/* If our own growth ran the pool out of memory, undoing it would not help. */
	while (!staging->growing && staging->idle && (!staging->users || staging->idle->next)) {
		struct io_buffer *buffer = io_staging_take_locked(engine);

		blocks[count++] = buffer->block;
		buffer->serial = 0;
		staging->count--;
	}
	io_unlock(engine);
	while (count)
		pinned_free(engine->pool, blocks[--count]);
}

static size_t staging_budget(struct pinned_pool *pool)
{
	char text[64];
	size_t cap;

	if (pinned_pool_get(pool, "host_max", text, sizeof(text)) || !strcmp(text, "none") ||
	    size_parse(text, &cap))
		return SIZE_MAX;
	return cap / CAP_SHARE;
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
	pinned_free(pool, *block);
	return pinned_alloc(pool, size + IO_ALIGN, block);
}

/* Running into the cap would wait for streams and call the program's out-of-memory handler. */
static bool cap_has_room(struct pinned_pool *pool, size_t size, size_t budget)
{
	struct pinned_stats stats = { .size = sizeof(stats) };

	return budget == SIZE_MAX || pinned_pool_stats(pool, &stats) ||
	       (stats.allocated_bytes + stats.pending_bytes + size) / CAP_SHARE <= budget;
}

/* Drops the lock to allocate. Only the first buffer is worth a struggle. */
static int staging_add_locked(struct io_engine *engine, size_t budget)
{
	struct io_staging *staging = &engine->staging;
	struct io_buffer *buffer = staging->buffers;
	size_t size = staging->size;
	bool first = !staging->count;
	int err = -ENOMEM;
	void *block;

	io_unlock(engine);
	if (first || cap_has_room(engine->pool, size, budget))
		err = block_alloc(engine->pool, size, &block);
	io_lock(engine);
	if (err)
		return err;
	while (buffer->serial)
		buffer++;
	*buffer = (struct io_buffer){
		.block = block,
		.data = (char *)block + (-(uintptr_t)block % IO_ALIGN),
		.size = size,
		.serial = ++staging->serial,
		.index = buffer - staging->buffers,
	};
	staging->count++;
	io_staging_put_locked(engine, buffer);
	return 0;
}

/* Each worker fills one buffer while the GPU empties another. */
static unsigned int staging_goal(const struct io_engine *engine)
{
	const struct io_staging *staging = &engine->staging;

	return MIN(staging->ordered_demand + MIN(staging->shared_demand, 2 * engine->workers),
		   staging->limit);
}

/* Fails only if there is not one buffer, even of the smallest size. */
static int staging_grow_locked(struct io_engine *engine, size_t budget)
{
	struct io_staging *staging = &engine->staging;
	int err = 0;

	while (staging->growing && !staging->count)
		pthread_cond_wait(&staging->changed, &engine->lock);
	if (staging->growing)
		return 0;
	if (!staging->count)
		staging->size = buffer_size_for(budget);
	staging->limit = MIN(MAX(budget / staging->size, 1), IO_MAX_BUFFERS);
	staging->growing = true;
	while (!err && staging->count < staging_goal(engine)) {
		err = staging_add_locked(engine, budget);
		if (err == -ENOMEM && !staging->count && staging->size > MIN_BUFFER_SIZE) {
			staging->size /= 2;
			err = 0;
		}
	}
	staging->growing = false;
	pthread_cond_broadcast(&staging->changed);
	return staging->count ? 0 : err;
}

/* Starts afresh if the cap has changed, or the buffers were made small for lack of room. */
static void staging_refit(struct io_engine *engine, size_t budget)
{
	struct io_staging *staging = &engine->staging;
	bool stale;

	io_lock(engine);
	stale = staging->count && !staging->users &&
		(staging->size != buffer_size_for(budget) ||
		 staging->count > MAX(budget / staging->size, 1));
	io_unlock(engine);
	if (stale) {
		io_rings_trim(&engine->rings);
		io_staging_trim(engine);
	}
}

/* Batches that wait for a stream leave a quarter of the buffers to those that do not. */
static unsigned int ordered_share_locked(struct io_engine *engine, unsigned int wanted,
					 size_t budget)
{
	struct io_staging *staging = &engine->staging;
	size_t limit = MIN(budget / buffer_size_for(budget), IO_MAX_BUFFERS);
	unsigned int quota = MAX(limit * 3 / 4, 1);

	wanted = MIN(MIN(wanted, IO_MAX_SLOTS), quota);
	while (staging->ordered_demand + MIN(wanted, FEW_BUFFERS) > quota)
		pthread_cond_wait(&staging->changed, &engine->lock);
	return MIN(wanted, quota - staging->ordered_demand);
}

static void slots_take_locked(struct pinned_io *io)
{
	struct io_engine *engine = io->engine;
	struct io_order *order = &io->order;

	while (!engine->staging.idle)
		pthread_cond_wait(&engine->staging.changed, &engine->lock);
	while (engine->staging.idle && order->slot_count < io->staging_share)
		order->slots[order->slot_count++] = io_staging_take_locked(engine);
}

static int staging_enter(struct pinned_io *io, unsigned int wanted, bool ordered, size_t *size)
{
	struct io_engine *engine = io->engine;
	struct io_staging *staging = &engine->staging;
	size_t budget = staging_budget(io->pool);
	int err;

	staging_refit(engine, budget);
	io_lock(engine);
	if (ordered) {
		io->staging_share = ordered_share_locked(engine, wanted, budget);
		staging->ordered_demand += io->staging_share;
	} else {
		io->staging_share = MIN(wanted, IO_MAX_BUFFERS);
		staging->shared_demand += io->staging_share;
	}
	io->staging_kept = ordered;
	staging->users++;
	err = staging_grow_locked(engine, budget);
	if (err)
		io_staging_leave_locked(io);
	else if (ordered)
		slots_take_locked(io);
	*size = staging->size;
	io_unlock(engine);
	return err;
}

/* Plans the batch and gets the staging it needs. An @ordered one keeps its buffers as slots. */
int io_staging_join(struct pinned_io *io, bool ordered)
{
	unsigned int wanted = io_plan(io, IO_BUFFER_SIZE);
	size_t size;
	int err;

	if (!wanted)
		return 0;
	err = staging_enter(io, wanted, ordered, &size);
	if (!err) {
		if (size < io->job_size)
			io_plan(io, size);
		return 0;
	}
	if (io->targets || !io_files_avoid_direct(io))
		return error_set(-err, "no room for a staging buffer: %s", pinned_last_error());
	io_batch_note(io, IO_NOTE_NO_STAGING, "the pool has no room to stage O_DIRECT");
	io_plan(io, IO_BUFFER_SIZE);
	return 0;
}

void io_staging_leave_locked(struct pinned_io *io)
{
	struct io_staging *staging = &io->engine->staging;
	struct io_order *order = &io->order;

	if (!io->staging_share)
		return;
	while (order->slot_count)
		io_staging_put_locked(io->engine, order->slots[--order->slot_count]);
	if (io->staging_kept)
		staging->ordered_demand -= io->staging_share;
	else
		staging->shared_demand -= io->staging_share;
	io->staging_share = 0;
	staging->users--;
	pthread_cond_broadcast(&staging->changed);
}
