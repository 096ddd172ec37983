/* SPDX-License-Identifier: MIT */
/* Runs a trace on an allocator: in the log's order, on one thread, without pauses. */
#ifndef PINNED_CLI_PLAYER_H
#define PINNED_CLI_PLAYER_H

#include "allocator.h"
#include "gpu.h"
#include "trace_parse.h"

struct player_slot {
	void *block;
	CUstream stream;
};

struct player {
	const struct trace *trace;
	const struct gpu *gpu;
	const struct allocator *allocator;
	void *state;
	CUstream *streams;
	struct player_slot *slots;
	size_t next; /* the event to run next */
	uint64_t elapsed_ns; /* time in the allocator, since the start or the latest rewind */
};

/* Also opens the allocator. Errors go to pinned_last_error(), even another allocator's. */
int player_open(struct player *player, const struct trace *trace, const struct gpu *gpu,
		const struct allocator *allocator);
void player_close(struct player *player);

/* Runs the events before @end. */
int player_run(struct player *player, size_t end);

/*
 * Frees the blocks that are still live and waits for the GPU. The allocator keeps its cached
 * memory.
 */
int player_rewind(struct player *player);

#endif
