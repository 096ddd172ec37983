// SPDX-License-Identifier: MIT
#include "base/workers.h"

void workers_init(struct workers *workers, const char *name)
{
	*workers = (struct workers){ .name = name, .limit = 1 };
	pthread_mutex_init(&workers->lock, NULL);
	cond_init_monotonic(&workers->work);
	pthread_cond_init(&workers->done, NULL);
	list_init(&workers->jobs);
}

void workers_destroy(struct workers *workers)
{
	pthread_mutex_lock(&workers->lock);
	workers->stopping = true;
	pthread_cond_broadcast(&workers->work);
	pthread_mutex_unlock(&workers->lock);

	for (unsigned int i = 0; i < workers->count; i++)
		pthread_join(workers->threads[i], NULL);
	pthread_cond_destroy(&workers->done);
	pthread_cond_destroy(&workers->work);
	pthread_mutex_destroy(&workers->lock);
}

/* Runs the job's next step. The lock is dropped meanwhile. */
static void job_step(struct workers *workers, struct job *job)
{
	size_t step = job->started++;

	if (job->started == job->steps)
		list_del(&job->link);
	workers->busy++;
	pthread_mutex_unlock(&workers->lock);
	job->run(job, step);
	pthread_mutex_lock(&workers->lock);
	workers->busy--;
	if (++job->finished == job->steps)
		pthread_cond_broadcast(&workers->done);
}

/* Waits for work. Returns false if this thread has been idle for too long, and has to end. */
static bool worker_idle(struct workers *workers)
{
	uint64_t until = clock_ns() + workers->linger_ns;
	struct timespec deadline = { (time_t)(until / NS_PER_S), (long)(until % NS_PER_S) };
	unsigned int index = 0;

	if (!workers->linger_ns)
		return !pthread_cond_wait(&workers->work, &workers->lock);
	if (!pthread_cond_timedwait(&workers->work, &workers->lock, &deadline) ||
	    workers->stopping || !list_empty(&workers->jobs))
		return true;
	while (!pthread_equal(workers->threads[index], pthread_self()))
		index++;
	workers->threads[index] = workers->threads[--workers->count];
	pthread_detach(pthread_self());
	return false;
}

static void *worker_main(void *arg)
{
	struct workers *workers = arg;

	pthread_mutex_lock(&workers->lock);
	while (!workers->stopping) {
		struct job *job = list_first(&workers->jobs, struct job, link);

		if (job && workers->busy < workers->limit)
			job_step(workers, job);
		else if (!worker_idle(workers))
			break;
	}
	pthread_mutex_unlock(&workers->lock);
	return NULL;
}

/* Failure is ignored: it costs only locality, and the caller checks where the pages went. */
static void worker_place(struct workers *workers, unsigned int index)
{
	if (CPU_COUNT(&workers->cpus))
		pthread_setaffinity_np(workers->threads[index], sizeof(cpu_set_t), &workers->cpus);
}

void workers_configure(struct workers *workers, unsigned int limit, const cpu_set_t *cpus)
{
	pthread_mutex_lock(&workers->lock);
	workers->limit = limit;
	if (!CPU_EQUAL(cpus, &workers->cpus)) {
		workers->cpus = *cpus;
		for (unsigned int i = 0; i < workers->count; i++)
			worker_place(workers, i);
	}
	pthread_mutex_unlock(&workers->lock);
}

int workers_submit(struct workers *workers, struct job *job)
{
	size_t wanted = job->steps - job->caller_helps;
	struct list *after = &workers->jobs;
	struct job *queued;
	int err = 0;

	job->started = 0;
	job->finished = 0;

	pthread_mutex_lock(&workers->lock);
	while (!err && workers->count < MIN(workers->limit, workers->busy + wanted)) {
		err = thread_start(&workers->threads[workers->count], workers->name, worker_main,
				   workers);
		if (!err)
			worker_place(workers, workers->count++);
	}
	list_for_each(queued, &workers->jobs, link) {
		if (queued->urgent || !job->urgent)
			after = &queued->link;
	}
	list_add_after(after, &job->link);
	if (wanted >= workers->count)
		pthread_cond_broadcast(&workers->work);
	for (size_t i = 0; i < wanted && wanted < workers->count; i++)
		pthread_cond_signal(&workers->work);
	pthread_mutex_unlock(&workers->lock);
	return err;
}

void workers_wait(struct workers *workers, struct job *job)
{
	pthread_mutex_lock(&workers->lock);
	while (job->finished < job->steps) {
		bool helps = job->caller_helps && workers->busy < workers->limit;

		if (job->started < job->steps && (helps || !workers->count)) {
			job_step(workers, job);
			/* A worker may have found the limit reached meanwhile. */
			if (!list_empty(&workers->jobs))
				pthread_cond_signal(&workers->work);
		} else {
			pthread_cond_wait(&workers->done, &workers->lock);
		}
	}
	pthread_mutex_unlock(&workers->lock);
}

unsigned int workers_count(struct workers *workers)
{
	unsigned int count;

	pthread_mutex_lock(&workers->lock);
	count = workers->count;
	pthread_mutex_unlock(&workers->lock);
	return count;
}
