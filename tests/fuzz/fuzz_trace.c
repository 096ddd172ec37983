// SPDX-License-Identifier: MIT
/* Any file is refused with a message, or gives a trace that is safe to replay with plain arrays. */
#include "cli/trace_parse.h"
#include "fuzz.h"

static void trace_check(const struct trace *trace)
{
	uint64_t *sizes = calloc(trace->slots + 1, sizeof(*sizes));
	uint64_t live = 0, peak = 0, frees = 0;

	assert(sizes && trace->streams <= TRACE_MAX_STREAMS);
	for (size_t i = 0; i < trace->count; i++) {
		const struct trace_event *event = &trace->events[i];

		assert(event->size && event->slot < trace->slots &&
		       event->stream <= trace->streams);
		assert(sizes[event->slot] == (event->is_free ? event->size : 0));
		assert(event->is_free || live <= UINT64_MAX - event->size);
		sizes[event->slot] = event->is_free ? 0 : event->size;
		live = event->is_free ? live - event->size : live + event->size;
		peak = MAX(peak, live);
		frees += event->is_free;
	}
	assert(trace->peak_bytes == peak);
	assert(trace->frees == frees && trace->allocs == trace->count - frees);
	free(sizes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	FILE *in = fmemopen((void *)data, size, "r");
	struct trace trace;

	assert(in);
	error_format("%s", "");
	if (trace_parse(in, &trace)) {
		assert(*pinned_last_error());
	} else {
		trace_check(&trace);
		trace_free(&trace);
	}
	fclose(in);
	return 0;
}
