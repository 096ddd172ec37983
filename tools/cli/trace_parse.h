/* SPDX-License-Identifier: MIT */
/* Reads an allocation log in RMM's CSV format: Thread,Time,Action,Pointer,Size,Stream. */
#ifndef PINNED_CLI_TRACE_PARSE_H
#define PINNED_CLI_TRACE_PARSE_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#define TRACE_MAX_STREAMS 4096

/* Addresses and stream handles are renumbered from 0, so that a replay needs only arrays. */
struct trace_event {
	uint64_t size; /* never 0; for a free, what was allocated */
	uint32_t line;
	uint32_t slot; /* the address's number; in use before a free, unused before an alloc */
	uint32_t stream; /* 0 for the default stream, else up to trace.streams */
	bool is_free;
};

struct trace {
	struct trace_event *events;
	size_t count;
	uint32_t slots;
	uint32_t streams; /* other than the default one */

	uint64_t allocs;
	uint64_t frees;
	uint64_t peak_bytes; /* the most that is live at once */
	uint64_t failed_allocs; /* "allocate failure" rows, which are left out */
	uint64_t unknown_frees; /* of blocks from before the log began, also left out */
	uint32_t cut_line; /* the line number of a last row that is cut short, or 0 */
};

/*
 * Returns 0 or -errno. After an error, pinned_last_error() names the line, and there is nothing to
 * free.
 */
int trace_parse(FILE *in, struct trace *trace);
void trace_free(struct trace *trace);

#endif
