/* SPDX-License-Identifier: MIT */
/* A chart of the memory that a pool held, and the memory in use, over the course of a trace. */
#ifndef PINNED_CLI_REPLAY_CHART_H
#define PINNED_CLI_REPLAY_CHART_H

#include "trace_parse.h"

/* A replay runs in at most this many steps, each of which is a column of the chart. */
#define REPLAY_STEPS 700

static inline size_t replay_steps(const struct trace *trace)
{
	return trace->count < REPLAY_STEPS ? trace->count : REPLAY_STEPS;
}

/* The first event after @step. */
static inline size_t replay_step_end(const struct trace *trace, size_t step)
{
	return trace->count * (step + 1) / replay_steps(trace);
}

/* @reserved is what the pool held after each step. */
int replay_chart_write(const char *path, const char *name, const struct trace *trace,
		       const uint64_t *reserved);

#endif
