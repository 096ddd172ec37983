// SPDX-License-Identifier: MIT
/* Stream capture, and the rules for what ruins one. */
#include "internal.h"

struct capture *captures;

static uint64_t last_id;
static __thread CUstreamCaptureMode thread_mode;

struct capture *capture_find(uint64_t id)
{
	struct capture *capture = captures;

	while (capture && capture->id != id)
		capture = capture->next;
	return capture;
}

CUresult capture_break(struct capture *capture, CUresult error, const char *call)
{
	if (!capture->broken)
		violation(FAKE_CUDA_CAPTURE_BROKEN, "%s ruined the capture on stream %llu", call,
			  capture->origin->id);
	capture->broken = true;
	return error;
}

static bool capture_forbids_unsafe(const struct capture *capture)
{
	if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
		return false;
	if (pthread_equal(capture->thread, pthread_self()))
		return capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
	return capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
	       thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult capture_check_unsafe(const char *call)
{
	CUresult error = CUDA_SUCCESS;

	for (struct capture *capture = captures; capture; capture = capture->next)
		if (capture_forbids_unsafe(capture))
			error = capture_break(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, call);
	return error;
}

/* No mode excuses waiting for, or fencing, a context in which a stream captures. */
CUresult capture_check_context(int device, const char *call)
{
	CUresult error = CUDA_SUCCESS;

	for (struct stream *stream = streams; captures && stream; stream = stream->next)
		if (stream->capture && stream->device == device)
			error = capture_break(stream->capture,
					      CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, call);
	return error;
}

/* With a NULL @call, the refusal does no harm. */
CUresult capture_check_legacy(const struct stream *stream, const char *call)
{
	CUresult error = CUDA_SUCCESS;

	if (!stream->legacy || !captures)
		return CUDA_SUCCESS;
	for (struct stream *other = streams; other; other = other->next) {
		if (!other->capture || !other->blocking || other->device != stream->device)
			continue;
		error = CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
		if (call)
			capture_break(other->capture, error, call);
	}
	return error;
}

CUresult capture_check_stream(const struct stream *stream, const char *call)
{
	if (stream->capture)
		return capture_break(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, call);
	return capture_check_legacy(stream, call);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	CUstreamCaptureMode old = thread_mode;

	TRY(call_begin(SYM_cuThreadExchangeStreamCaptureMode));
	if (*mode > CU_STREAM_CAPTURE_MODE_RELAXED)
		return CUDA_ERROR_INVALID_VALUE;
	thread_mode = *mode;
	*mode = old;
	return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode)
{
	struct capture *capture;
	struct stream *stream;

	ENTER(cuStreamBeginCapture_v2);
	TRY(stream_get(handle, &stream));
	if (stream->legacy)
		return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
	if (stream->capture)
		return CUDA_ERROR_ILLEGAL_STATE;
	capture = zalloc(sizeof(*capture));
	*capture = (struct capture){ .next = captures,
				     .origin = stream,
				     .graph = graph_new(),
				     .thread = pthread_self(),
				     .id = ++last_id,
				     .mode = mode };
	stream->capture = capture;
	POKE(captures, capture);
	return CUDA_SUCCESS;
}

static void capture_free(struct capture *capture)
{
	struct capture **link = &captures;
	struct stream *next;

	for (struct stream *stream = streams; stream; stream = next) {
		next = stream->next;
		if (stream->capture == capture) {
			stream->capture = NULL;
			stream_reap(stream);
		}
	}
	while (*link != capture)
		link = &(*link)->next;
	POKE(*link, capture->next);
	free(capture);
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph)
{
	struct stream *stream;
	bool broken;

	ENTER(cuStreamEndCapture);
	TRY(stream_get(handle, &stream));
	if (!stream->capture)
		return CUDA_ERROR_ILLEGAL_STATE;
	if (stream->capture->origin != stream)
		return capture_break(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
				     __func__);
	*graph = stream->capture->graph;
	broken = stream->capture->broken;
	capture_free(stream->capture);
	if (!broken)
		return CUDA_SUCCESS;
	graph_destroy(*graph);
	*graph = NULL;
	return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}
