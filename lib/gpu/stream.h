/* SPDX-License-Identifier: MIT */
/* Telling streams apart, and following the graph captures that they take part in. */
#ifndef PINNED_GPU_STREAM_H
#define PINNED_GPU_STREAM_H

#include "base/list.h"
#include "gpu/driver.h"

/* Ids are never 0 and, unlike handles, are never reused. */
#define STREAM_ID_LEGACY UINT64_MAX

/* A stream for the length of the call that passed it. Afterwards the handle may be dead. */
struct stream {
	CUstream handle;
	CUcontext ctx; /* what a default stream's handle refers to */
	uint64_t id; /* 0 while capturing: asking for it would invalidate the capture */
	struct capture *capture;
};

/* One capture, and then the graph that came of it. */
struct capture {
	uint64_t id;
	atomic_bool alive; /* until the graph and its executables are destroyed */
	atomic_bool immortal; /* the graph would not take the object that tells of its end */
	atomic_uint refs;

	struct list link; /* while it may be open */
	CUstream watcher;
	bool announced, ended;
};

/* False for a stream that stands for none: in a call without one, or a pool without CUDA. */
static inline bool stream_is_named(const struct stream *stream)
{
	return stream->id || stream->capture;
}

static inline bool stream_is_legacy(CUstream handle)
{
	return (uintptr_t)handle <= (uintptr_t)CU_STREAM_LEGACY;
}

static inline bool stream_is_default(CUstream handle)
{
	return (uintptr_t)handle <= (uintptr_t)CU_STREAM_PER_THREAD;
}

/* For a created stream. False also if the driver refuses the handle. */
static inline bool stream_is_eager(CUstream handle)
{
	CUstreamCaptureStatus status;

	return !cuda.stream_is_capturing(handle, &status) &&
	       status == CU_STREAM_CAPTURE_STATUS_NONE;
}

/* The id if it can be had without a context, else 0. */
static inline uint64_t stream_quick_id(CUstream handle)
{
	unsigned long long id;

	if (stream_is_legacy(handle))
		return STREAM_ID_LEGACY;
	if (handle == CU_STREAM_PER_THREAD || !stream_is_eager(handle) ||
	    cuda.stream_id(handle, &id))
		return 0;
	return id + 1;
}

/* @quick_id is 0 or what stream_quick_id() has just given. */
int stream_open(struct stream *stream, CUstream handle, CUcontext ctx, uint64_t quick_id);
void stream_close(struct stream *stream);

/* What tells capturing streams apart, for want of an id. */
uintptr_t stream_name(const struct stream *stream);

int stream_context(const struct stream *stream, CUcontext *ctx);

void capture_get(struct capture *capture);
void capture_put(struct capture *capture);

/*
 * Makes @event follow all work queued in @ctx so far. That would invalidate any
 * open capture, so it is -EBUSY while one is known of. With no @event, or a driver
 * older than CUDA 12.5, it waits for the work if @may_block. Call in a scope of @ctx.
 */
int context_fence(CUcontext ctx, CUevent event, bool may_block);

#endif
