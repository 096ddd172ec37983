// SPDX-License-Identifier: MIT
/* The loader's state in a pool, which is made at the first transfer and ends with the pool. */
#include <errno.h>
#include <sched.h>
#include <stdlib.h>

#include "io/io.h"

/* Workers sleep on the disk, so a few help even on one CPU. */
#define MIN_WORKERS 4

static unsigned int workers_wanted(struct pinned_pool *pool)
{
	int count = pool_settings(pool).threads;
	cpu_set_t cpus;

	if (count > 0)
		return MIN(count, IO_MAX_WORKERS);
	if (sched_getaffinity(0, sizeof(cpus), &cpus))
		return IO_MAX_WORKERS;
	count = CPU_COUNT(&cpus);
	return MIN(MAX(count, MIN_WORKERS), IO_MAX_WORKERS);
}

static int engine_create(struct pinned_pool *pool, struct pool_client **client)
{
	struct io_engine *engine = calloc(1, sizeof(*engine));

	if (!engine)
		return error_set(ENOMEM, "out of memory for the file loader");
	engine->pool = pool;
	engine->workers = workers_wanted(pool);
	pthread_mutex_init(&engine->lock, NULL);
	io_staging_init(engine);
	list_init(&engine->flushes.files);
	pthread_cond_init(&engine->flushes.ended, NULL);
	io_queue_init(&engine->plain, engine);
	io_queue_init(&engine->ordered, engine);
	pthread_mutex_init(&engine->rings.lock, NULL);
	pthread_cond_init(&engine->rings.returned, NULL);
	engine->rings.limit = IO_MAX_RINGS;
	*client = &engine->client;
	return 0;
}

static struct io_engine *engine_of(struct pool_client *client)
{
	return container_of(client, struct io_engine, client);
}

static void engine_trim(struct pool_client *client)
{
	io_staging_trim(engine_of(client));
}

static void engine_destroy(struct pool_client *client)
{
	struct io_engine *engine = engine_of(client);

	io_queue_stop(&engine->plain);
	io_queue_stop(&engine->ordered);
	io_staging_trim(engine);
	pthread_cond_destroy(&engine->rings.returned);
	pthread_mutex_destroy(&engine->rings.lock);
	pthread_cond_destroy(&engine->staging.returned);
	pthread_cond_destroy(&engine->flushes.ended);
	pthread_mutex_destroy(&engine->lock);
	free(engine);
}

int io_engine_get(struct pinned_pool *pool, struct io_engine **engine)
{
	static const struct pool_client_ops ops = {
		.create = engine_create,
		.trim = engine_trim,
		.destroy = engine_destroy,
	};
	struct pool_client *client;
	int err;

	if (!pool)
		return error_set(EINVAL, "the pool is NULL; file transfers need a host pool");
	err = pool_client_get(pool, &ops, &client);
	*engine = err ? NULL : engine_of(client);
	return err;
}
