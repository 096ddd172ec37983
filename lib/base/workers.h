/* SPDX-License-Identifier: MIT */
/* Persistent threads that share out the steps of jobs. They start when first needed. */
#ifndef PINNED_BASE_WORKERS_H
#define PINNED_BASE_WORKERS_H

#include <sched.h>

#include "base/list.h"
#include "base/settings.h"

/* The most that threads:auto gives. Memory bandwidth limits zeroing well before this many. */
#define AUTO_THREADS_MAX 32

struct job {
	void (*run)(struct job *job, size_t step);
	size_t steps;
	bool urgent; /* goes ahead of jobs that are not */
	bool caller_helps; /* workers_wait() runs steps too, which saves waking a thread */

	size_t started, finished;
	struct list link;
};

struct workers {
	pthread_mutex_t lock;
	pthread_cond_t work, done;
	struct list jobs;
	const char *name;
	cpu_set_t cpus;
	unsigned int limit, count, busy;
	uint64_t linger_ns; /* if set, threads end once they have been idle for this long */
	bool stopping;
	pthread_t threads[SETTINGS_THREADS_MAX];
};

/* @name is for the threads. */
void workers_init(struct workers *workers, const char *name);
void workers_destroy(struct workers *workers);

/* At most @limit threads work at once, on @cpus. */
void workers_configure(struct workers *workers, unsigned int limit, const cpu_set_t *cpus);

/*
 * Queues the job. An error means only that threads could not be started: the job is still queued,
 * and workers_wait() will complete it.
 */
int workers_submit(struct workers *workers, struct job *job);
void workers_wait(struct workers *workers, struct job *job);

unsigned int workers_count(struct workers *workers);

#endif
