// SPDX-License-Identifier: MIT
#include "copy/pipeline.h"

#include <errno.h>
#include <signal.h>

#include "copy/chain.h"

/* When the GPU has not moved for this long, we ask whether it has failed. */
#define FAILURE_CHECK_NS (20 * NS_PER_MS)
/* A stream is seen to be idle this soon after its last leg, unless it has been given more work. */
#define IDLE_WITHIN_NS (50 * NS_PER_US)
/* A driver that refuses one chain will probably refuse the next. */
#define RETRY_NS NS_PER_S
/* With many helpers, a chain pays for its graph from this size. */
#define CHAIN_FROM (6 * MIB)

static _Atomic uint64_t chains_retry_at;

/* ---- One leg, which is an ordinary pinned copy ---- */

static void cpu_finish(struct legs *legs)
{
	uint64_t since = 0;

	while (legs->copied < legs->count)
		crew_pause_unless(legs_work(legs), &since);
}

static int one_leg_run(struct legs *legs)
{
	const struct transfer *transfer = &legs->transfer;
	struct ring *ring = legs->ring;
	struct leg leg = leg_at(legs, 0);
	uint64_t since = 0;
	int err;

	if (!transfer->down)
		cpu_finish(legs);
	err = leg_send(&leg, transfer->stream);
	if (err)
		return err;
	err = event_record(&ring->arrival, transfer->stream);
	if (!transfer->wait) {
		ring->in_flight = true;
		ring->lost = err;
		return 0;
	}
	if (err)
		return err;
	while ((err = event_check(ring->arrival, false)) == -EAGAIN)
		crew_pause_unless(legs_work(legs), &since);
	if (err)
		return err;
	legs->arrived = 1;
	cpu_finish(legs);
	return 0;
}

/* ---- Several legs, in a chain ---- */

struct flow {
	struct legs *legs;
	struct chain chain;
	struct job stand_in;
	atomic_bool caller_is_away;
	uint64_t idle_since; /* for crew_pause_unless() */
};

static struct chain_counts *counts_of(const struct legs *legs)
{
	return (struct chain_counts *)(legs->ring->memory + RING_ROOM);
}

static void flow_step(struct flow *flow)
{
	struct legs *legs = flow->legs;
	struct chain_counts *counts = counts_of(legs);
	size_t copied = legs->copied;

	legs->arrived = counts->by_gpu;
	crew_pause_unless(legs_work(legs), &flow->idle_since);
	if (legs->copied > copied)
		counts->by_cpu = legs->copied;
}

static void stand_in_run(struct job *job, size_t step)
{
	struct flow *flow = container_of(job, struct flow, stand_in);

	while (flow->caller_is_away)
		flow_step(flow);
}

/*
 * Any call of the driver may wait for the chain, which waits for us. So another thread takes the
 * caller's place for as long as @call lasts. -EAGAIN if there can be none.
 */
static int with_stand_in(struct flow *flow, int (*call)(struct flow *flow))
{
	struct workers *worker = &flow->legs->ring->stand_in;
	int err;

	flow->caller_is_away = true;
	flow->stand_in = (struct job){ .run = stand_in_run, .steps = 1 };
	err = workers_submit(worker, &flow->stand_in) ? -EAGAIN : call(flow);
	flow->caller_is_away = false;
	/* Usually the thread has yet to wake, and need not be waited for. */
	flow->stand_in.caller_helps = true;
	workers_wait(worker, &flow->stand_in);
	return err;
}

/* An upload's leg waits until its slot is full, and a download's until it is empty. */
static int flow_launch(struct flow *flow)
{
	const struct legs *legs = flow->legs;
	size_t ahead = legs->transfer.down ? legs->slots : 0;
	int err = 0;

	for (size_t index = 0; index < legs->count && !err; index++) {
		struct leg leg = leg_at(legs, index);

		err = chain_add(&flow->chain, &leg, sub_or_zero(index + 1, ahead));
	}
	return err ?: chain_launch(&flow->chain, legs->transfer.stream);
}

/* -EAGAIN while the stream has work, or asking it would break a capture that has begun since. */
static int flow_check(struct flow *flow)
{
	const struct legs *legs = flow->legs;
	CUstreamCaptureStatus capture;
	CUresult result = cuda.stream_is_capturing(legs->transfer.stream, &capture);

	if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || (!result && capture))
		return -EAGAIN;
	result = result ?: cuda.stream_query(legs->transfer.stream);
	if (result)
		return result == CUDA_ERROR_NOT_READY ? -EAGAIN : cuda_check(result, "a copy");
	return counts_of(legs)->by_gpu == legs->count ? 0 : -EIO;
}

static int flow_finish(struct flow *flow)
{
	struct legs *legs = flow->legs;
	uint64_t checked_at = 0, deadline;

	while (MIN(legs->copied, legs->arrived) < legs->count) {
		int err;

		flow_step(flow);
		if (!flow->idle_since || legs_are_busy(legs) ||
		    clock_ns() < MAX(flow->idle_since, checked_at) + FAILURE_CHECK_NS)
			continue;
		err = with_stand_in(flow, flow_check);
		if (err && err != -EAGAIN)
			return err;
		checked_at = clock_ns();
	}
	deadline = clock_ns() + IDLE_WITHIN_NS;
	while (flow_check(flow) == -EAGAIN && clock_ns() < deadline)
		continue;
	return 0;
}

/* A handler that calls exit() would leave the stream waiting for good. */
static void signals_defer(sigset_t *before)
{
	sigset_t deferred;

	sigfillset(&deferred);
	sigdelset(&deferred, SIGSEGV);
	sigdelset(&deferred, SIGBUS);
	sigdelset(&deferred, SIGSYS);
	pthread_sigmask(SIG_BLOCK, &deferred, before);
}

static int chain_run(struct legs *legs)
{
	struct flow flow = { .legs = legs };
	int err = chain_create(&flow.chain, counts_of(legs));
	sigset_t signals;

	signals_defer(&signals);
	err = err ?: with_stand_in(&flow, flow_launch);
	err = err ?: flow_finish(&flow);
	/* Whatever was queued must be able to end. The driver's copy will overwrite what it wrote.
	 */
	if (err) {
		counts_of(legs)->by_cpu = legs->count;
		chains_retry_at = clock_ns() + RETRY_NS;
	}
	pthread_sigmask(SIG_SETMASK, &signals, NULL);
	chain_destroy(&flow.chain);
	return err;
}

/* ---- Either ---- */

/*
 * One thread is about as fast as the driver's, or faster where it has pages to fault or the source
 * is too large for a cache. With one leg, the threads must also make up for the GPU's turn.
 */
static unsigned int helpers_needed(const struct transfer *transfer)
{
	if (transfer->down)
		return transfer->fresh ? 0 : 1;
	return transfer_size(transfer) <= ONE_LEG_MAX ? 2 : 0;
}

bool pipeline_would_gain(const struct transfer *transfer)
{
	unsigned int needed = helpers_needed(transfer);

	if (crew_size() < needed)
		return false;
	if (transfer_size(transfer) > ONE_LEG_MAX)
		return clock_ns() >= chains_retry_at;
	return !needed || !crew_is_absent();
}

static bool transfer_should_chain(const struct transfer *transfer)
{
	size_t size = transfer_size(transfer);

	return size > ONE_LEG_MAX ||
	       (size >= CHAIN_FROM && crew_size() >= MANY_HELPERS && clock_ns() >= chains_retry_at);
}

int pipeline_run(struct transfer *transfer, struct ring *ring)
{
	unsigned int needed = helpers_needed(transfer);
	uint64_t began = clock_ns();
	struct legs legs;
	int err;

	transfer->chained = transfer_should_chain(transfer);
	err = legs_begin(&legs, transfer, ring);
	if (!err) {
		err = legs.count == 1 ? one_leg_run(&legs) : chain_run(&legs);
		/* The GPU may still be using the ring. */
		if (err && transfer->wait)
			ring->lost = cuda.stream_sync(transfer->stream);
	}
	legs_end(&legs);
	if (!err && needed)
		crew_rate((double)legs.own_tasks * (needed + 0.5) < (double)legs.chunks, began);
	return err;
}
