// SPDX-License-Identifier: MIT
/* Regions with a file of their own, which other processes can map. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/size.h"
#include "host/host.h"
#include "host/mapping.h"
#include "pinned_uapi.h"
#include "pool/outside.h"

struct pinned_shared {
	struct pinned_pool *pool; /* NULL if it is only mapped */
	struct host *host; /* its source */
	struct store store;
	struct region region;
};

static int shared_begin(struct pinned_pool *pool, struct pinned_shared **result,
			struct pinned_shared **shared)
{
	int err;

	if (!result)
		return error_null("the result pointer");
	*result = NULL;
	err = pool ? pool_check(pool) : 0;
	if (err)
		return err;
	if (pool && pool->on_device)
		return error_set(EINVAL, "a shared region needs a host pool, not a device pool");

	*shared = calloc(1, sizeof(**shared));
	if (!*shared)
		return error_no_memory();
	(*shared)->pool = pool;
	(*shared)->host = pool ? host_of(pool->source) : NULL;
	store_init(&(*shared)->store, STORE_SHMEM);
	return 0;
}

static void shared_free(struct pinned_shared *shared)
{
	store_destroy(&shared->store);
	free(shared);
}

/* The pages are left in the file, for whoever else holds it. */
static void shared_unmap(const struct pinned_shared *shared)
{
	munmap(pinned_shared_data(shared), pinned_shared_size(shared));
}

/* Memory that is still registered must stay mapped. */
static int shared_unpin(struct pinned_shared *shared)
{
	int err = region_unpin(shared->host, &shared->region);

	if (!err)
		shared_unmap(shared);
	return err;
}

static int shared_attach(struct pinned_shared *shared, const struct obtained *obtained)
{
	const struct span *span = &shared->region.span;
	int err = outside_attach(shared->pool, span->addr, span->size, obtained);

	if (err)
		shared_unpin(shared);
	return err;
}

static int shared_make(struct pinned_shared *shared, struct growth *growth)
{
	bool refused;
	int err;

	err = backend_grow(shared->host, growth, &shared->store, &shared->region, &refused);
	if (err)
		return err;
	err = store_seal(&shared->store);
	if (err)
		shared_unpin(shared);
	return err ?: shared_attach(shared, &growth->obtained);
}

static int shared_size(struct host *host, const struct settings *settings, size_t *size)
{
	struct increments increments;

	if (!*size)
		return error_set(EINVAL, "a shared region cannot be empty");
	if (*size >= PINNED_LEASE_MAX)
		return error_set(ENOMEM, "a shared region must be smaller than %s",
				 SIZE_TEXT(PINNED_LEASE_MAX));
	if (settings->backend == PINNED_BACKEND_DRIVER)
		return error_set(EOPNOTSUPP,
				 "memory of backend:driver cannot be shared; use another backend");
	backend_increments(host, settings, &increments);
	*size = round_up(*size, increments.unit);
	return 0;
}

int pinned_shared_create(struct pinned_pool *pool, size_t size, struct pinned_shared **result)
{
	struct growth growth = { .size = size };
	struct pinned_shared *shared = NULL;
	int err = shared_begin(pool, result, &shared);

	if (err)
		return err;
	if (pool) {
		growth.config = LOCKED(&pool->monitor, pool->supply.config);
		err = shared_size(shared->host, &growth.config.settings, &growth.size) ?:
			      outside_count(pool, growth.size);
	} else {
		err = error_null("the pool");
	}
	if (!err) {
		err = ERROR_IF_FAILED(shared_make(shared, &growth));
		if (err)
			outside_uncount(pool, growth.size);
	}
	if (err)
		shared_free(shared);
	else
		*result = shared;
	return err;
}

int pinned_shared_export(struct pinned_shared *shared, int *fd)
{
	if (!shared || !fd)
		return error_null(shared ? "the result pointer" : "the region");
	*fd = fcntl(shared->store.fd, F_DUPFD_CLOEXEC, 0);
	return *fd < 0 ? error_errno("duplicating the region's descriptor") : 0;
}

/* Faulting now keeps that cost out of the first write. */
static int shared_map(struct pinned_shared *shared)
{
	struct fault fault = { .size = shared->store.size };
	size_t grain = store_grain(shared->store.kind);
	int err = mapping_reserve(fault.size, grain, &fault.addr);

	if (err)
		return err;
	shared->region = (struct region){
		.span = { .addr = (uintptr_t)fault.addr, .size = fault.size, .grain = grain },
		.store = &shared->store,
		.huge_bytes = shared->store.kind == STORE_SHMEM ? 0 : fault.size,
	};
	err = mapping_place(fault.addr, fault.size, &shared->store, 0) ?: fault_begin(&fault);
	if (!err) {
		for (size_t step = 0; step < fault.job.steps; step++)
			fault.job.run(&fault.job, step);
		err = fault_end(&fault);
	}
	if (err)
		shared_unmap(shared);
	return err;
}

static int shared_join(struct pinned_pool *pool, struct pinned_shared *shared)
{
	int err = outside_count(pool, shared->store.size);
	struct obtained obtained;

	if (err)
		return err;
	err = shared_map(shared);
	if (!err) {
		err = region_pin(shared->host, &shared->region, true, &obtained);
		if (err)
			shared_unmap(shared);
	}
	err = err ?: shared_attach(shared, NULL);
	if (err)
		outside_uncount(pool, shared->store.size);
	return err;
}

int pinned_shared_import(struct pinned_pool *pool, int fd, struct pinned_shared **result)
{
	struct pinned_shared *shared = NULL;
	int err = shared_begin(pool, result, &shared);

	if (err)
		return err;
	err = store_import(&shared->store, fd);
	if (!err)
		err = pool ? ERROR_IF_FAILED(shared_join(pool, shared)) : shared_map(shared);
	if (err)
		shared_free(shared);
	else
		*result = shared;
	return err;
}

void *pinned_shared_data(const struct pinned_shared *shared)
{
	return shared ? (void *)shared->region.span.addr : NULL;
}

size_t pinned_shared_size(const struct pinned_shared *shared)
{
	return shared ? shared->region.span.size : 0;
}

int pinned_shared_close(struct pinned_shared *shared)
{
	struct pinned_pool *pool;
	int err = 0;

	if (!shared)
		return 0;
	pool = shared->pool;
	if (!pool || pool->caches.inherited) {
		shared_unmap(shared);
	} else {
		err = outside_detach(pool, shared->region.span.addr);
		if (err)
			return err;
		err = shared_unpin(shared);
		outside_uncount(pool, pinned_shared_size(shared));
	}
	shared_free(shared);
	return cuda_exiting() ? 0 : err;
}
