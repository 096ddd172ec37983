// SPDX-License-Identifier: MIT
#include "copy/legs.h"

#include <errno.h>
#include <string.h>

#include "copy/ordinary.h"
#include "copy/streaming.h"

#define CHUNK_MIN (32 * KIB)
#define CHUNK_MAX (256 * KIB)
#define CHUNKS_WANTED 32
#define BYTES_PER_THREAD (128 * KIB)
/* Each leg idles the link for some microseconds, so a copy longer than the ring has large ones. */
#define LARGE_SLOTS 4
/* The legs of a copy that is no longer than the ring. */
#define SHORT_CHAIN 6

_Static_assert(SHORT_CHAIN <= UNDER_WAY_MAX && 2 * LARGE_SLOTS <= UNDER_WAY_MAX,
	       "a leg needs a count for as long as it has a slot");

#define LONG_UPLOAD (128 * MIB)
#define HUGE_FROM (2 * HUGE_PAGE)

static size_t host_extent(const struct transfer *transfer)
{
	return (transfer->rows - 1) * transfer->host_pitch + transfer->width;
}

static size_t leg_size(const struct legs *legs)
{
	return legs->leg_chunks * legs->chunk_rows * legs->transfer.width;
}

static char *chunk_staging(const struct legs *legs, size_t chunk)
{
	size_t at =
		(legs->first_slot * legs->leg_chunks + chunk) % (legs->slots * legs->leg_chunks);

	return legs->ring->memory + at * legs->chunk_rows * legs->transfer.width;
}

static void chunk_copy(const struct legs *legs, size_t chunk)
{
	const struct transfer *transfer = &legs->transfer;
	size_t first = chunk * legs->chunk_rows, width = transfer->width;
	size_t rows = MIN(legs->chunk_rows, transfer->rows - first);
	char *host = transfer->host + first * transfer->host_pitch;
	char *staging = chunk_staging(legs, chunk);

	if (transfer->host_pitch == width) {
		width *= rows;
		rows = 1;
	}
	for (; rows; rows--, host += transfer->host_pitch, staging += width) {
		char *to = transfer->down ? host : staging, *from = transfer->down ? staging : host;

		if (legs->streaming)
			streaming_copy(to, from, width);
		else
			memcpy(to, from, width);
	}
	streaming_finish();
}

/*
 * Threads that fault on one huge page at the same time would each clear one, so one byte of each is
 * faulted beforehand. For a guarded copy every page is.
 */
static void memory_prepare(struct legs *legs, size_t index)
{
	uintptr_t host = (uintptr_t)legs->transfer.host;
	uintptr_t boundary = round_down(host, HUGE_PAGE) + index * HUGE_PAGE;
	uintptr_t start = MAX(boundary, host);
	uintptr_t end = MIN(boundary + HUGE_PAGE, host + host_extent(&legs->transfer));

	if (!ordinary_populate((char *)start, legs->guarded ? end - start : 1, legs->transfer.down))
		legs->faulted = legs->guarded;
}

/* The copy may end, and @legs be gone, as soon as the task is counted. */
static void task_run(struct board *board, uint64_t task)
{
	struct legs *legs = container_of(board, struct ring, board)->user;
	size_t index = task - legs->first_task, chunk = index - legs->preparations;
	size_t leg = chunk / legs->leg_chunks;

	if (index < legs->preparations) {
		memory_prepare(legs, index);
		legs->prepared++;
	} else {
		chunk_copy(legs, chunk);
		legs->under_way[leg % UNDER_WAY_MAX].chunks_left--;
	}
}

static unsigned int helpers_ask(const struct transfer *transfer)
{
	return crew_ask(transfer_size(transfer) / BYTES_PER_THREAD);
}

/* Offers the next leg, if its slot is ready. */
static bool leg_offer(struct legs *legs)
{
	size_t leg = legs->offered, first = leg * legs->leg_chunks;
	size_t end = MIN(first + legs->leg_chunks, legs->chunks);
	size_t ready = legs->arrived + (legs->transfer.down ? 0 : legs->slots);

	if (leg >= MIN(ready, legs->count) || legs->prepared < legs->preparations)
		return false;
	/* Helpers that left, or that a smaller copy sent away, may come back. */
	if (leg >= legs->slots)
		helpers_ask(&legs->transfer);
	legs->offered++;
	legs->under_way[leg % UNDER_WAY_MAX].chunks_left = end - first;
	board_offer(&legs->ring->board, legs->first_task + legs->preparations + end);
	return true;
}

/* Counts the oldest leg on offer as copied, if it is. */
static bool leg_collect(struct legs *legs)
{
	if (legs->copied == legs->offered ||
	    legs->under_way[legs->copied % UNDER_WAY_MAX].chunks_left)
		return false;
	legs->copied++;
	return true;
}

struct leg leg_at(const struct legs *legs, size_t index)
{
	const struct transfer *transfer = &legs->transfer;
	size_t rows = legs->leg_chunks * legs->chunk_rows, first = index * rows;

	return (struct leg){
		.staging = chunk_staging(legs, index * legs->leg_chunks),
		.device = transfer->device + first * transfer->device_pitch,
		.size = MIN(rows, transfer->rows - first) * transfer->width,
		.width = transfer->width,
		.device_pitch = transfer->device_pitch,
		.down = transfer->down,
	};
}

bool legs_work(struct legs *legs)
{
	if (leg_collect(legs) || leg_offer(legs))
		return true;
	if (!board_work(&legs->ring->board))
		return false;
	legs->own_tasks++;
	return true;
}

bool legs_are_busy(const struct legs *legs)
{
	return legs->prepared < legs->preparations || legs->copied < legs->offered;
}

static void tasks_finish(struct legs *legs)
{
	uint64_t since = 0;

	while (legs_are_busy(legs))
		crew_pause_unless(leg_collect(legs) || board_work(&legs->ring->board), &since);
}

static void legs_cut(struct legs *legs)
{
	size_t width = legs->transfer.width, size = transfer_size(&legs->transfer);
	size_t chunk = MIN(MAX(round_down(size / CHUNKS_WANTED, CHUNK_MIN), CHUNK_MIN), CHUNK_MAX);

	legs->chunk_rows = MAX(chunk / width, 1);
	chunk = legs->chunk_rows * width;
	legs->chunks = howmany(legs->transfer.rows, legs->chunk_rows);
	if (!legs->transfer.chained)
		legs->leg_chunks = legs->chunks;
	else if (size <= RING_SIZE)
		legs->leg_chunks = howmany(legs->chunks, SHORT_CHAIN);
	else
		legs->leg_chunks = RING_ROOM / LARGE_SLOTS / chunk;
	legs->count = howmany(legs->chunks, legs->leg_chunks);
	legs->slots = RING_ROOM / leg_size(legs);
}

/* The GPU writes at half its speed to lines that a core has just read, so downloads go round. */
static void legs_place(struct legs *legs)
{
	size_t *next = &legs->ring->next_download;

	if (!legs->transfer.down)
		return;
	legs->first_slot = howmany(*next, leg_size(legs));
	if (legs->first_slot >= legs->slots)
		legs->first_slot = 0;
	*next = ((legs->first_slot + legs->count - 1) % legs->slots + 1) * leg_size(legs);
}

/*
 * Streaming stores are faster, except in two cases. The kernel has just cleared fresh pages, so
 * they are in the cache. And a GPU reads fastest from the shared cache, but slowly from a core's
 * own, so ordinary stores suit a long upload whose threads can get far enough ahead for the data to
 * move on.
 */
static bool transfer_should_stream(const struct transfer *transfer, unsigned int helpers)
{
	if (transfer->down)
		return !transfer->fresh;
	return host_extent(transfer) < LONG_UPLOAD || helpers < MANY_HELPERS;
}

/* False if guarding the copy would fault in pages that lie between its rows. */
static bool pages_plan(struct legs *legs)
{
	const struct transfer *transfer = &legs->transfer;
	size_t gap = transfer->host_pitch - transfer->width, extent = host_extent(transfer);
	bool may_be_huge = transfer->fresh && extent >= HUGE_FROM;

	legs->guarded = ordinary_faults_are_handled();
	if (legs->guarded && gap >= SMALL_PAGE)
		return false;
	if (may_be_huge && transfer->huge &&
	    (!legs->guarded || ordinary_populate(transfer->host, 1, false)))
		legs->advised = ordinary_huge_begin(transfer->host, extent);
	if (may_be_huge || legs->guarded)
		legs->preparations =
			howmany((uintptr_t)transfer->host % HUGE_PAGE + extent, HUGE_PAGE);
	return true;
}

int legs_begin(struct legs *legs, const struct transfer *transfer, struct ring *ring)
{
	*legs = (struct legs){
		.transfer = *transfer,
		.ring = ring,
		.streaming = transfer_should_stream(transfer, helpers_ask(transfer)),
		.first_task = ring->board.offered,
	};
	legs_cut(legs);
	legs_place(legs);
	if (!pages_plan(legs))
		return -EFAULT;
	ring->user = legs;
	ring->board.run = task_run;
	board_offer(&ring->board, legs->first_task + legs->preparations);
	if (legs->guarded)
		tasks_finish(legs);
	if (legs->faulted)
		return -EFAULT;
	/* The helpers fill an upload's slots while the caller talks to the driver. */
	while (leg_offer(legs))
		continue;
	return 0;
}

void legs_end(struct legs *legs)
{
	tasks_finish(legs);
	ordinary_huge_end(legs->transfer.host, legs->advised);
}
