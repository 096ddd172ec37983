/* SPDX-License-Identifier: MIT */
/*
 * The CPU's side of a copy. A transfer is cut into legs. A leg fills one slot of the ring, and is
 * one copy for the GPU. It is cut again into chunks, which are the tasks of the caller and the
 * helpers. Nothing here calls the driver, and one thread at a time calls these.
 */
#ifndef PINNED_COPY_LEGS_H
#define PINNED_COPY_LEGS_H

#include "copy/ring.h"

/* A larger transfer must be chained. */
#define ONE_LEG_MAX (16 * MIB)
/* Of a row that has a gap after it. */
#define ROW_MAX (4 * MIB)
#define UNDER_WAY_MAX 8U
/* So many keep up with the link. */
#define MANY_HELPERS 8

/* A copy whose addresses have been checked. A plain one has rows of one byte, with no gaps. */
struct transfer {
	char *host;
	CUdeviceptr device;
	size_t width, rows;
	size_t host_pitch, device_pitch;
	CUstream stream;
	bool down;
	bool wait; /* for the GPU to finish. Only an upload of one leg need not. */
	bool chained; /* it has several legs, so that the GPU and the CPU need not take turns */
	bool fresh; /* the destination has no pages yet */
	bool huge; /* and may be given huge ones */
};

static inline size_t transfer_size(const struct transfer *transfer)
{
	return transfer->rows * transfer->width;
}

struct legs {
	struct transfer transfer;
	struct ring *ring;
	size_t chunk_rows, leg_chunks;
	size_t chunks, count, slots, first_slot;
	bool streaming;
	size_t advised; /* see ordinary_huge_begin() */
	bool guarded; /* no helper may take a fault */

	/* The first tasks each prepare 2 MiB of the program's memory. The chunks follow. */
	uint64_t first_task;
	size_t preparations;

	/* Counts of legs. An upload's are offered, copied and then arrive, and a download's arrive,
	 * and are then offered and copied. */
	_Alignas(CACHE_LINE) size_t offered; /* to the threads */
	size_t copied; /* by them */
	size_t arrived; /* set this as the GPU gets on */
	size_t own_tasks; /* that no helper ran */

	_Alignas(CACHE_LINE) atomic_size_t prepared;
	atomic_bool faulted;
	struct {
		_Alignas(CACHE_LINE) atomic_uint chunks_left;
	} under_way[UNDER_WAY_MAX];
};

/*
 * -EFAULT if the program's own handler would have to deal with a fault. Call legs_end() afterwards,
 * also then.
 */
int legs_begin(struct legs *legs, const struct transfer *transfer, struct ring *ring);

struct leg leg_at(const struct legs *legs, size_t index);

/* Takes one step that needs no waiting. False if there is none. */
bool legs_work(struct legs *legs);

/* Whether any thread has yet to finish a task. */
bool legs_are_busy(const struct legs *legs);

/* Leaves no task behind, since they refer to @legs and to the program's memory. */
void legs_end(struct legs *legs);

#endif
