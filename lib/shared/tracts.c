// SPDX-License-Identifier: MIT
/*
 * A few threads each take a tract, have the pool's workers fault it, and register
 * it. So one tract is being registered while the next ones are being faulted.
 * The program, and other processes, may be using the memory all along.
 */
#include "shared/tracts.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/size.h"
#include "pool/policy/outside.h"
#include "shared/lock.h"
#include "sys/maps.h"

/* Registering this much stalls other threads for about 2 ms. */
#define TRACT_SIZE (64 * MIB)
/* How far a tract may grow so that it ends where both a record and a page do. */
#define ODD_TRACT_MAX GIB
#define TRACT_THREADS 4
#define FAULT_PATIENCE_MS 250

enum tract_state {
	TRACT_QUEUED,
	TRACT_WANTED, /* queued, and someone has waited for it */
	TRACT_TAKEN,
	TRACT_PINNED,
};

struct entry {
	struct tract tract;
	enum tract_state state;
};

struct tracts {
	struct tracts_plan plan;
	struct host *host;
	size_t tract_size, count;
	atomic_bool stop;
	_Atomic size_t ready;

	struct monitor monitor; /* for what follows, and each tract's state */
	unsigned int running; /* threads, which are detached */
	size_t queued, wanted; /* the first includes the second */
	size_t next; /* where the search for a tract starts */
	int err; /* the first failure, which ends the work */
	struct error_saved message;
	struct entry at[];
};

/* The least multiple of @record that is also one of @page, a power of two. */
static size_t common_multiple(size_t record, size_t page)
{
	while (record % page)
		record *= 2;
	return record;
}

int record_check(size_t record, size_t size)
{
	size_t page = (size_t)getpagesize();

	if (record > size)
		return error_set(EINVAL, "a record of %zu bytes does not fit in a region of %zu",
				 record, size);
	if (record % page && common_multiple(record, page) > ODD_TRACT_MAX)
		return error_set(
			EINVAL,
			"records of %zu bytes end at a page's edge less than once in %s; pad them to a multiple of %zu",
			record, SIZE_TEXT(ODD_TRACT_MAX), page);
	return 0;
}

static size_t tract_size_choose(size_t record)
{
	size_t unit = common_multiple(record, HUGE_PAGE);

	if (unit > TRACT_SIZE)
		unit = common_multiple(record, (size_t)getpagesize());
	return MAX(TRACT_SIZE / unit, 1) * unit;
}

/* Only tmpfs can lack pages: a lease has them all, and hugetlbfs has reserved them. */
size_t bytes_absent(const struct store *store, size_t size)
{
	struct stat st;

	if (store->kind != STORE_SHMEM)
		return 0;
	return fstat(store->fd, &st) ? size : sub_or_zero(size, (uint64_t)st.st_blocks * 512);
}

/*
 * Whether the range's pages all exist. Such pages need no more memory, and another process may have
 * pinned them, so they are left as they are.
 */
static bool range_exists(const struct tracts_plan *plan, uintptr_t start, size_t size)
{
	size_t absent;

	return plan->store->kind == STORE_SHMEM &&
	       (!bytes_absent(plan->store, plan->whole->span.size) ||
		(mappings_absent(start, start + size, 1, &absent) && !absent));
}

/*
 * Two processes that make the same huge page at once can both fail to. Small pages are only
 * slower, so the work goes on if the lock cannot be had. Its holder gets FAULT_PATIENCE_MS for
 * each TRACT_SIZE of the range, but only while the file gains a huge page's worth in each
 * such period. We cannot tell who made those pages, so the program's own writes count too.
 */
static bool fault_lock(const struct tracts *tracts, uint64_t offset, size_t size)
{
	const struct tracts_plan *plan = &tracts->plan;
	size_t before = SIZE_MAX;

	for (size_t waited = 0; waited < size && !tracts->stop; waited += TRACT_SIZE) {
		size_t absent = bytes_absent(plan->store, plan->whole->span.size);

		if (!absent || absent + HUGE_PAGE > before)
			break;
		if (range_lock(plan->store->fd, offset, size, FAULT_PATIENCE_MS))
			return true;
		before = absent;
	}
	return false;
}

/* Faults every huge page that the tract touches. @obtained is left alone if they all existed. */
static int tract_fault(struct tracts *tracts, struct tract *tract, bool urgent,
		       struct obtained *obtained)
{
	const struct tracts_plan *plan = &tracts->plan;
	uintptr_t start = round_down(tract->span.addr, tract->span.grain);
	size_t size = round_up(tract->span.addr + tract->span.size, tract->span.grain) - start;
	uint64_t offset = plan->offset + (start - plan->whole->span.addr);
	struct backing backing = backing_in(plan->store, offset, size);
	struct fault fault = {
		.addr = (char *)start,
		.size = size,
		.placement = &plan->placement,
		.urgent = urgent,
		.cancel = &tracts->stop,
	};
	struct pages pages;
	bool locked;
	int err;

	locked = fault_lock(tracts, offset, size);
	fault.backing = range_exists(plan, start, size) ? NULL : &backing;
	err = fault_within_limits(tracts->host->pager, &plan->settings, &fault);
	if (locked)
		range_unlock(plan->store->fd, offset, size);
	if (err || !fault.backing)
		return err;

	err = backend_judge(tracts->host->pager, &plan->settings, &fault, &pages);
	tract->huge_bytes = MIN(pages.huge_bytes, tract->span.size);
	*obtained = obtained_from(&pages);
	return err;
}

static int tract_complete(struct tracts *tracts, struct tract *tract, bool urgent)
{
	struct obtained obtained = { 0 };
	int err = tract_fault(tracts, tract, urgent, &obtained);

	if (!err && (tracts->stop || cuda_exiting()))
		err = error_set(ECANCELED, "pinning was stopped");
	err = err ?: tract_pin(tracts->host, tract, urgent, &obtained);
	if (!err && obtained.backend)
		outside_note(tracts->plan.pool, &obtained);
	return err;
}

/* Takes a tract that someone is waiting for, or else the next in line. */
static size_t tract_take(struct tracts *tracts, bool *urgent)
{
	enum tract_state sought = tracts->wanted ? TRACT_WANTED : TRACT_QUEUED;
	size_t index = tracts->next;

	while (tracts->at[index].state != sought)
		index = (index + 1) % tracts->count;
	*urgent = tracts->wanted;
	tracts->wanted -= *urgent;
	tracts->queued--;
	tracts->next = index;
	tracts->at[index].state = TRACT_TAKEN;
	return index;
}

static void *tracts_work(void *arg)
{
	struct tracts *tracts = arg;

	monitor_lock(&tracts->monitor);
	while (tracts->queued && !tracts->stop && !tracts->err) {
		bool urgent;
		size_t index = tract_take(tracts, &urgent), offset = index * tracts->tract_size;
		struct entry *entry = &tracts->at[index];
		int err = UNLOCKED(&tracts->monitor, tract_complete(tracts, &entry->tract, urgent));

		if (!err) {
			entry->state = TRACT_PINNED;
			tracts->ready += MIN(tracts->tract_size, tracts->plan.size - offset);
		} else if (!tracts->err) {
			tracts->err = err;
			error_save(&tracts->message);
		}
		monitor_wake(&tracts->monitor);
	}
	tracts->running--;
	monitor_wake(&tracts->monitor);
	monitor_unlock(&tracts->monitor);
	return NULL;
}

static void threads_start(struct tracts *tracts)
{
	unsigned int started = 0;
	pthread_t thread;

	monitor_lock(&tracts->monitor);
	while (started < MIN(TRACT_THREADS, tracts->count) &&
	       !thread_start(&thread, "pinned-region", tracts_work, tracts)) {
		pthread_detach(thread);
		started++;
	}
	tracts->running = MAX(started, 1);
	monitor_unlock(&tracts->monitor);
	if (started)
		return;
	fallback_take(&tracts->host->source.fallbacks, PINNED_FALLBACK_THREADS, PINNED_LOG_WARNING,
		      "pinning the region before it is handed out; raise `ulimit -u` or pids.max");
	tracts_work(tracts);
}

int tracts_start(const struct tracts_plan *plan, struct tracts **result)
{
	const struct span *whole = &plan->whole->span;
	struct host *host = host_of(plan->pool->source);
	size_t tract_size, count;
	struct tracts *tracts;
	CUcontext ctx;
	int err = host_context(host, &ctx);

	if (err)
		return err;
	/* Without CUDA no copy can fail at a tract's edge, so tracts need no record size. */
	tract_size = plan->record || !ctx ? tract_size_choose(plan->record ?: 1) : whole->size;
	count = howmany(plan->size, tract_size);
	tracts = calloc(1, sizeof(*tracts) + count * sizeof(tracts->at[0]));
	if (!tracts)
		return error_no_memory();
	tracts->plan = *plan;
	tracts->host = host;
	tracts->tract_size = tract_size;
	tracts->count = count;
	tracts->queued = count;
	monitor_init(&tracts->monitor);
	for (size_t i = 0, offset = 0; i < count; i++, offset += tract_size)
		tracts->at[i].tract = (struct tract){
			.span = { .addr = whole->addr + offset,
				  .size = i + 1 < count ? tract_size : whole->size - offset,
				  .grain = whole->grain },
			.backing.kind = plan->store->kind,
		};
	if (plan->store->kind == STORE_SHMEM ? bytes_absent(plan->store, whole->size) :
					       plan->store->kind != STORE_KMOD)
		placement_apply(&plan->placement, (void *)whole->addr, whole->size,
				&host->source.fallbacks);
	threads_start(tracts);
	*result = tracts;
	return 0;
}

int tracts_end(struct tracts *tracts)
{
	int err = 0;

	tracts->stop = true;
	monitor_lock(&tracts->monitor);
	while (tracts->running)
		monitor_wait(&tracts->monitor);
	monitor_unlock(&tracts->monitor);
	for (size_t i = 0; i < tracts->count; i++) {
		if (tracts->at[i].state == TRACT_PINNED)
			err = tract_unpin(tracts->host, &tracts->at[i].tract) ?: err;
	}
	return err;
}

/* Puts a range first in line. A wait for the whole region leaves the order as it is. */
static void tracts_want(struct tracts *tracts, size_t first, size_t end)
{
	if (end - first == tracts->count)
		return;
	for (size_t i = end; i-- > first;) {
		struct entry *entry = &tracts->at[i];

		if (entry->state == TRACT_QUEUED) {
			entry->state = TRACT_WANTED;
			tracts->wanted++;
		}
		if (entry->state == TRACT_WANTED)
			tracts->next = i;
	}
}

int tracts_wait(struct tracts *tracts, size_t offset, size_t size, int timeout_ms)
{
	size_t index = offset / tracts->tract_size,
	       end = howmany(offset + size, tracts->tract_size);
	uint64_t deadline = clock_ns() + (uint64_t)MAX(timeout_ms, 0) * NS_PER_MS;
	int err = 0;

	monitor_lock(&tracts->monitor);
	tracts_want(tracts, index, end);
	while (index < end && !err) {
		if (tracts->at[index].state == TRACT_PINNED)
			index++;
		else if (tracts->err)
			err = error_set(-tracts->err, "the region could not be pinned: %s",
					tracts->message.text);
		else if (timeout_ms < 0)
			monitor_wait(&tracts->monitor);
		else if (clock_ns() < deadline)
			monitor_wait_until(&tracts->monitor, deadline);
		else
			err = error_set(ETIMEDOUT, "the range is not pinned yet");
	}
	monitor_unlock(&tracts->monitor);
	return err;
}

size_t tracts_ready(const struct tracts *tracts)
{
	return tracts->ready;
}

size_t tracts_size(const struct tracts *tracts)
{
	return MIN(tracts->tract_size, tracts->plan.size);
}
