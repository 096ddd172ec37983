/* SPDX-License-Identifier: MIT */
/*
 * The pinned memory that copies pass through. A GPU has up to two rings, each made when it is first
 * needed. A copy has one to itself, and takes it only once its stream has caught up.
 */
#ifndef PINNED_COPY_RING_H
#define PINNED_COPY_RING_H

#include "base/workers.h"
#include "copy/crew.h"
#include "copy/staging.h"

#define RINGS_PER_GPU 2U
#define RING_SIZE (32 * MIB)
#define RING_ROOM (RING_SIZE - SMALL_PAGE) /* for slots. The rest has a chain's counts. */

struct ring {
	struct board board;
	void *user; /* whatever the board's tasks need */
	struct workers stand_in; /* one thread, which unlike a helper is sure to come */
	char *memory;
	size_t next_download; /* where in it */
	CUevent arrival; /* of the last copy that had one leg */
	unsigned long long ctx_id; /* of the context that has the event and the registration */
	uint64_t retry_at; /* after a failure to make it */
	atomic_bool taken;
	bool bound;
	bool in_flight; /* an upload that has returned reads the ring until @arrival */
	bool lost; /* we cannot tell until when */
};

/*
 * Returns an idle ring for the caller's context, which is on @device. -EBUSY if there is none, with
 * @wait not even after a moment. Call it between cuda_enter() and cuda_leave().
 */
int ring_take(int device, const struct settings *settings, bool wait, struct ring **result);
void ring_put(struct ring *ring);

#endif
