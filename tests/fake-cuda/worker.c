// SPDX-License-Identifier: MIT
/*
 * The driver's threads: one runs callbacks in turn, one watches the clock and
 * awaited values. Each ends when idle, so tests that count threads see none.
 */
#include <signal.h>

#include "internal.h"

#define POLL_NS 200000
#define SETTLE_NS 1000000000
#define START_TRIES 3

struct job {
	struct job *next;
	CUhostFn fn;
	void *arg;
	bool *done;
};

static struct job *jobs, **jobs_end = &jobs;
static bool calling, polling, poll_wanted;

static void thread_start(void *(*fn)(void *))
{
	sigset_t all, old;
	pthread_t thread;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	for (int tries = 1; pthread_create(&thread, NULL, fn, NULL); tries++)
		if (tries == START_TRIES)
			die("cannot start a thread");
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	pthread_detach(thread);
}

static void *caller_main(void *unused)
{
	LOCKED();

	while (jobs) {
		struct job *job = jobs;

		jobs = job->next;
		if (!jobs)
			jobs_end = &jobs;
		driver_call_out(job->fn, job->arg);
		if (job->done)
			*job->done = true;
		free(job);
		queue_run();
	}
	calling = false;
	driver_wake();
	return NULL;
}

void worker_call(CUhostFn fn, void *arg, bool *done)
{
	struct job *job = zalloc(sizeof(*job));

	*job = (struct job){ .fn = fn, .arg = arg, .done = done };
	*jobs_end = job;
	jobs_end = &job->next;
	if (!calling)
		thread_start(caller_main);
	calling = true;
}

void worker_settle(void)
{
	uint64_t end = clock_ns() + SETTLE_NS;

	while (calling && clock_ns() < end)
		driver_sleep(SETTLE_NS / 10);
}

static void *poller_main(void *unused)
{
	LOCKED();

	while (poll_wanted) {
		driver_sleep(POLL_NS);
		poll_wanted = false;
		queue_run();
	}
	polling = false;
	return NULL;
}

void worker_poll(void)
{
	poll_wanted = true;
	if (!polling)
		thread_start(poller_main);
	polling = true;
}
