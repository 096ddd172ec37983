// SPDX-License-Identifier: MIT
#include "pools.h"

#include "pool/policy/verify.h"

static struct {
	pthread_mutex_t lock;
	unsigned int count;
	enum pinned_log_level levels[64];
	char messages[64][512];
} collected = { .lock = PTHREAD_MUTEX_INITIALIZER };

int host_pool_try(const char *settings, struct pinned_pool **pool)
{
	struct pinned_host_opts opts = { .size = sizeof(opts), .settings = settings };

	return pinned_host_pool_create(&opts, pool);
}

struct pinned_pool *host_pool(const char *settings)
{
	struct pinned_pool *pool;

	assert_ok(host_pool_try(settings, &pool));
	return pool;
}

struct pinned_pool *device_pool(int device, const char *settings)
{
	struct pinned_device_opts opts = { .size = sizeof(opts), .settings = settings };
	struct pinned_pool *pool;

	assert_ok(pinned_device_pool_create(device, &opts, &pool));
	return pool;
}

#pragma weak pool_verify

void assert_invariants(struct pinned_pool *pool, bool alone)
{
	if (pool_verify)
		assert_ok(pool_verify(pool, alone));
}

struct pinned_stats stats_of(struct pinned_pool *pool)
{
	struct pinned_stats stats = { .size = sizeof(stats) };

	assert_ok(pinned_pool_stats(pool, &stats));
	return stats;
}

const char *setting_of(struct pinned_pool *pool, const char *key)
{
	static THREAD_LOCAL char value[64];

	assert_ok(pinned_pool_get(pool, key, value, sizeof(value)));
	return value;
}

void pool_cap(struct pinned_pool *pool, size_t bytes)
{
	char settings[80];

	snprintf(settings, sizeof(settings), "host_max:%zu,device_max:%zu", bytes, bytes);
	assert_ok(pinned_pool_set(pool, settings));
}

/*
 * With max_wait_ms:0, a pool gives its waiter thread 20 ms to find the GPU idle, and a busy machine
 * may not run it in time. A refusal that came sooner, or with any other setting, stands.
 */
static bool waiter_was_late(struct pinned_pool *pool, int err, uint64_t began)
{
	return err == -ENOMEM && now_ms() - began >= 20 &&
	       !strcmp(setting_of(pool, "max_wait_ms"), "0");
}

static void *block_get(struct pinned_pool *pool, size_t size, struct CUstream_st **stream)
{
	unsigned int tries = 0;
	void *block = NULL;
	uint64_t began;
	int err;

	do {
		began = now_ms();
		err = stream ? pinned_alloc_async(pool, size, *stream, &block) :
			       pinned_alloc(pool, size, &block);
	} while (waiter_was_late(pool, err, began) && ++tries < 10);
	assert_ok(err);
	assert_that(block);
	return block;
}

void *block_new(struct pinned_pool *pool, size_t size)
{
	return block_get(pool, size, NULL);
}

void *block_new_on(struct pinned_pool *pool, size_t size, struct CUstream_st *stream)
{
	return block_get(pool, size, &stream);
}

static void log_store(enum pinned_log_level level, const char *message, void *arg)
{
	assert_ptr_equal(arg, &collected);
	pthread_mutex_lock(&collected.lock);
	if (collected.count < ARRAY_SIZE(collected.messages)) {
		collected.levels[collected.count] = level;
		snprintf(collected.messages[collected.count++], sizeof(collected.messages[0]), "%s",
			 message);
	}
	pthread_mutex_unlock(&collected.lock);
}

void log_collect(void)
{
	pthread_mutex_lock(&collected.lock);
	collected.count = 0;
	pthread_mutex_unlock(&collected.lock);
	pinned_set_log(log_store, &collected);
}

unsigned int log_count(enum pinned_log_level level, const char *text)
{
	unsigned int count = 0;

	pthread_mutex_lock(&collected.lock);
	for (unsigned int i = 0; i < collected.count; i++)
		count += collected.levels[i] == level && strcasestr(collected.messages[i], text);
	pthread_mutex_unlock(&collected.lock);
	return count;
}
