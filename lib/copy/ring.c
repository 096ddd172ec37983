// SPDX-License-Identifier: MIT
#include "copy/ring.h"

#include <sys/mman.h>

#include "base/error.h"
#include "copy/address.h"
#include "pages/pages.h"

/* A failed attempt costs as much as a large copy. */
#define RETRY_NS (10 * NS_PER_S)
/* The driver, too, makes threads take turns to copy, and is far slower when the turn has come. */
#define TURN_WAIT_NS (250 * NS_PER_MS)
#define TURN_POLL_NS (50 * NS_PER_US)
/* Starting a thread takes as long as copying several MiB. */
#define STAND_IN_LINGER_NS (250 * NS_PER_MS)

static struct ring rings[CUDA_MAX_DEVICES][RINGS_PER_GPU];

static int ring_map(struct ring *ring, int device, const struct settings *settings)
{
	struct pages pages;
	int err = pages_map(RING_SIZE, settings, cuda_device_node(device), &pages);

	if (err)
		return err;
	/* A child cannot use CUDA, and should not keep these pages alive. */
	madvise(pages.addr, pages.size, MADV_DONTFORK);
	ring->memory = pages.addr;
	workers_init(&ring->stand_in, "pinned-copy");
	ring->stand_in.linger_ns = STAND_IN_LINGER_NS;
	crew_add(&ring->board);
	return 0;
}

/* Gives the ring to the caller's context. A context takes its events and registrations with it. */
static int ring_bind(struct ring *ring, unsigned long long ctx_id)
{
	CUresult result = cuda.host_register(ring->memory, RING_SIZE, CU_MEMHOSTREGISTER_DEVICEMAP);
	int err = cuda_check(result, "cuMemHostRegister");

	ring->bound = !err;
	ring->ctx_id = ctx_id;
	ring->arrival = NULL;
	ring->in_flight = ring->lost = false;
	return err;
}

static int ring_prepare(struct ring *ring, int device, unsigned long long ctx_id,
			const struct settings *settings)
{
	int err;

	if (ring->bound && ring->ctx_id == ctx_id) {
		ring->in_flight =
			ring->lost || (ring->in_flight && event_check(ring->arrival, false));
		return ring->in_flight ? -EBUSY : 0;
	}
	/* While it is registered, its context is alive and may be using it. */
	if (ring->bound && address_is_pinned(ring->memory))
		return -EBUSY;
	if (clock_ns() < ring->retry_at)
		return -ENOMEM;
	err = (ring->memory ? 0 : ring_map(ring, device, settings)) ?: ring_bind(ring, ctx_id);
	if (err)
		ring->retry_at = clock_ns() + RETRY_NS;
	return err;
}

/* -EAGAIN if there is none, but a thread is using one. */
static int ring_try(int device, unsigned long long ctx_id, const struct settings *settings,
		    struct ring **result)
{
	int err = -EBUSY, none = -EBUSY;

	for (unsigned int i = 0; err == -EBUSY && i < RINGS_PER_GPU; i++) {
		*result = &rings[device][i];
		if (atomic_exchange(&(*result)->taken, true)) {
			none = -EAGAIN;
			continue;
		}
		err = ring_prepare(*result, device, ctx_id, settings);
		if (err)
			ring_put(*result);
	}
	return err == -EBUSY ? none : err;
}

int ring_take(int device, const struct settings *settings, bool wait, struct ring **result)
{
	uint64_t deadline = clock_ns() + TURN_WAIT_NS;
	unsigned long long ctx_id;
	int err = cuda_check(cuda.ctx_id(NULL, &ctx_id), "cuCtxGetId");

	if (err)
		return err;
	while ((err = ring_try(device, ctx_id, settings, result)) == -EAGAIN) {
		if (!wait || clock_ns() > deadline)
			return -EBUSY;
		sleep_ns(TURN_POLL_NS);
	}
	return err;
}

void ring_put(struct ring *ring)
{
	atomic_store(&ring->taken, false);
}
