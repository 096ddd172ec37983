// SPDX-License-Identifier: MIT
/* A pool's life, and its settings. */
#include "pool/pool.h"

#include <stdlib.h>
#include <string.h>

#include "pool/arena.h"
#include "pool/cache.h"

#define HOST_ALIGNMENT 256
/* What cudaMalloc() gives, and what some CUDA libraries therefore count on. */
#define DEVICE_ALIGNMENT 512

int pool_check(const struct pinned_pool *pool)
{
	if (!pool)
		return error_null("the pool");
	if (pool->inherited)
		return error_set(
			EPERM, "the pool was inherited through fork(); create one in this process");
	return 0;
}

bool pool_is_inherited(const struct pinned_pool *pool)
{
	return pool->inherited;
}

int pool_source(struct pinned_pool *pool, struct source **source)
{
	int err = pool_check(pool);

	if (!err)
		*source = pool->source;
	return err;
}

static void pool_init(struct pinned_pool *pool, struct source *source,
		      const struct settings *settings)
{
	pthread_mutexattr_t attr;

	memset(pool, 0, sizeof(*pool));
	pool->source = source;
	pool->on_device = source->on_device;
	pool->alignment = source->on_device ? DEVICE_ALIGNMENT : HOST_ALIGNMENT;
	pool->settings = *settings;
	pool->obtained.node = -1;

	/* It is held for well under a microsecond, so spinning beats sleeping. */
	pthread_mutexattr_init(&attr);
	pthread_mutexattr_settype(&attr, PTHREAD_MUTEX_ADAPTIVE_NP);
	pthread_mutex_init(&pool->lock, &attr);
	pthread_mutexattr_destroy(&attr);
	pthread_cond_init(&pool->changed, NULL);

	heap_init(&pool->heap);
	heap_bin_init(&pool->retired);
	arena_init(pool, &pool->general);
	list_init(&pool->privates);
	list_init(&pool->routes);
	list_init(&pool->caches);
	list_init(&pool->lanes);
	list_init(&pool->spare_fences);
	list_init(&pool->idle_views);
	trace_init(&pool->trace);
	source->pool = pool;
}

static void pool_free(struct pinned_pool *pool)
{
	lanes_destroy(pool);
	arenas_destroy(pool);
	blocks_destroy(pool);
	heap_destroy(&pool->heap);
	pool->source->ops->destroy(pool->source);
	trace_destroy(&pool->trace);
	for (size_t i = 0; i < FALLBACKS; i++)
		free(pool->fallbacks[i]);
	pthread_cond_destroy(&pool->changed);
	pthread_mutex_destroy(&pool->lock);
	free(pool);
}

int pool_create(struct source *source, const struct settings *settings,
		struct pinned_pool **created)
{
	struct pinned_pool *pool = aligned_alloc(CACHE_LINE, sizeof(*pool));
	int err;

	if (!pool) {
		source->ops->destroy(source);
		return error_no_memory();
	}
	pool_init(pool, source, settings);
	err = blocks_init(pool);
	err = err ?: source->ops->configure(source, settings, &pool->appetite);
	err = err ?: registry_add(pool);
	if (err) {
		pool_free(pool);
		return err;
	}
	*created = pool;
	return 0;
}

int pinned_pool_destroy(struct pinned_pool *pool)
{
	int err = 0;

	if (!pool || pool->inherited)
		return 0;

	pool_lock(pool);
	if (pool->is_default)
		err = error_set(EINVAL, "a default pool cannot be destroyed; trim it instead");
	else if (pool->users)
		err = error_set(
			EBUSY,
			"the pool has %zu shared regions or transfers open; close them first",
			pool->users);
	if (!err) {
		reserve_stop(pool);
		err = ERROR_IF_FAILED(pool_finish(pool));
	}
	pool_unlock(pool);
	/* Memory that is still registered must stay mapped, and exit will free it anyway. */
	if (err || cuda_exiting())
		return err;

	if (pool->extension)
		pool->extension_ops->destroy(pool->extension);
	registry_remove(pool);

	pool_lock(pool);
	err = pool_release_all(pool);
	pool_unlock(pool);
	pool_free(pool);
	return err;
}

void pool_config(struct pinned_pool *pool, struct config *config)
{
	pool_lock(pool);
	*config = pool_snapshot(pool);
	pool_unlock(pool);
}

static bool settings_need_new_pages(const struct settings *old, const struct settings *new)
{
	return old->backend != new->backend || old->node != new->node || old->huge != new->huge ||
	       old->numa != new->numa;
}

static void settings_commit(struct pinned_pool *pool, const struct settings *settings)
{
	if (!pool->on_device && settings_need_new_pages(&pool->settings, settings)) {
		atomic_fetch_add(&pool->generation, 1);
		caches_drain(pool);
		arenas_retire(pool);
	}
	pool->settings = *settings;
}

int pinned_pool_set(struct pinned_pool *pool, const char *text)
{
	struct settings settings;
	struct appetite appetite;
	int err = pool_check(pool);
	bool over_cap;

	if (err)
		return err;
	pool_lock(pool);
	while (pool->configuring)
		pool_await(pool);
	pool->configuring = true;
	settings = pool->settings;
	pool_unlock(pool);

	err = settings_parse(&settings, text) ?:
		      pool->source->ops->configure(pool->source, &settings, &appetite);

	pool_lock(pool);
	if (!err) {
		settings_commit(pool, &settings);
		pool->appetite = appetite;
	}
	pool->configuring = false;
	pthread_cond_broadcast(&pool->changed);
	over_cap = !err && pool->reserved + reserve_remaining(pool) > pool_cap(pool);
	pool_unlock(pool);

	/* The setting stands even if live blocks keep the pool above it for now. */
	if (over_cap)
		pinned_trim(pool, pool->on_device ? settings.device_max : settings.host_max);
	return err;
}

int pinned_pool_get(struct pinned_pool *pool, const char *key, char *value, size_t size)
{
	int err = pool_check(pool);
	struct config config;

	if (err)
		return err;
	if (!key || !value)
		return error_null(key ? "the value buffer" : "the key");
	pool_config(pool, &config);
	return settings_format(&config.settings, key, value, size);
}

int pinned_pool_set_oom(struct pinned_pool *pool, pinned_oom_fn fn, void *arg)
{
	int err = pool_check(pool);

	if (err)
		return err;
	pool_lock(pool);
	pool->oom_fn = fn;
	pool->oom_arg = arg;
	pool_unlock(pool);
	return 0;
}
