// SPDX-License-Identifier: MIT
#include "gpu/stream.h"

#include <stdlib.h>

#include "base/error.h"

/*
 * We need to know whether any capture is open. The driver answers that only for a given stream, and
 * the stream on which we saw a capture may have been destroyed since. So an idle stream of our own,
 * the watcher, joins each capture, and reads as capturing until the capture ends. A capture that
 * pinned_capture_begin() has announced needs no watcher, since pinned_capture_end() tells us of its
 * end.
 */
static pthread_mutex_t capture_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t capture_once = PTHREAD_ONCE_INIT;
static struct list open_captures = { &open_captures, &open_captures };
static unsigned int announced;

static THREAD_LOCAL char thread_marker;

static void captures_unlock(void)
{
	pthread_mutex_unlock(&capture_lock);
}

static void captures_before_fork(void)
{
	pthread_mutex_lock(&capture_lock);
}

static void captures_setup(void)
{
	pthread_atfork(captures_before_fork, captures_unlock, captures_unlock);
}

static void captures_lock(void)
{
	pthread_once(&capture_once, captures_setup);
	pthread_mutex_lock(&capture_lock);
}

void capture_get(struct capture *capture)
{
	atomic_fetch_add(&capture->refs, 1);
}

void capture_put(struct capture *capture)
{
	if (atomic_fetch_sub(&capture->refs, 1) == 1)
		free(capture);
}

/* Runs on a thread of the driver's. */
static void capture_graph_died(void *arg)
{
	struct capture *capture = arg;

	atomic_store(&capture->alive, capture->immortal);
	capture_put(capture);
}

/* Closes the captures that are over, and returns the one with *@id. Call in a scope. */
static struct capture *captures_update(const cuuint64_t *id)
{
	struct capture *capture, *next, *found = NULL;

	list_for_each_safe(capture, next, &open_captures, link) {
		bool left = capture->watcher && stream_is_eager(capture->watcher);

		if (left)
			cuda.stream_destroy(capture->watcher);
		if (left || capture->ended || !atomic_load(&capture->alive)) {
			list_del(&capture->link);
			capture_put(capture);
		} else if (id && capture->id == *id) {
			found = capture;
		}
	}
	return found;
}

/*
 * Asks to be told when the graph is destroyed. If the driver refuses, the graph counts as alive for
 * ever, which holds on to its blocks but is safe.
 */
static void capture_follow_graph(struct capture *capture, CUgraph graph)
{
	CUuserObject object;

	capture_get(capture);
	if (cuda.object_create(&object, capture, capture_graph_died, 1,
			       CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)) {
		atomic_fetch_sub(&capture->refs, 1);
	} else if (cuda.graph_retain_object(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)) {
		capture->immortal = true;
		cuda.object_release(object, 1);
	}
}

/* Without a watcher, the capture counts as open for as long as its graph lives. */
static CUstream watcher_create(const struct stream *stream)
{
	CUstream watcher = NULL;
	struct cuda_scope scope;
	CUcontext ctx;
	CUevent event;

	if (stream_context(stream, &ctx) || cuda_enter(&scope, ctx))
		return NULL;
	if (!cuda.event_create(&event, CU_EVENT_DISABLE_TIMING)) {
		if (cuda.stream_create(&watcher, CU_STREAM_NON_BLOCKING)) {
			watcher = NULL;
		} else if (cuda.event_record(event, stream->handle) ||
			   cuda.stream_wait_event(watcher, event, 0)) {
			cuda.stream_destroy(watcher);
			watcher = NULL;
		}
		cuda.event_destroy(event);
	}
	cuda_leave(&scope);
	return watcher;
}

/* An invalidated capture has no @graph and will never produce one, so it holds no blocks. */
static struct capture *capture_create(const struct stream *stream, uint64_t id, CUgraph graph)
{
	struct capture *capture = calloc(1, sizeof(*capture));

	if (!capture)
		return NULL;
	capture->id = id;
	atomic_init(&capture->alive, graph != NULL);
	if (graph) {
		capture_get(capture);
		list_add_tail(&open_captures, &capture->link);
		capture_follow_graph(capture, graph);
		capture->announced = announced;
		capture->watcher = announced ? NULL : watcher_create(stream);
	}
	return capture;
}

static int stream_join_capture(struct stream *stream)
{
	CUstreamCaptureStatus status;
	struct capture *capture;
	CUgraph graph = NULL;
	cuuint64_t id = 0;
	bool active;
	int err;

	err = cuda_check(cuda.stream_capture_info(stream->handle, &status, &id, &graph, NULL, NULL),
			 "cuStreamGetCaptureInfo");
	if (err)
		return err;
	active = status == CU_STREAM_CAPTURE_STATUS_ACTIVE;

	captures_lock();
	capture = captures_update(active ? &id : NULL) ?:
			  capture_create(stream, id, active ? graph : NULL);
	if (capture)
		capture_get(capture);
	captures_unlock();

	stream->capture = capture;
	return capture ? 0 : error_no_memory();
}

static int stream_identify(struct stream *stream)
{
	CUstreamCaptureStatus status;
	unsigned long long id = 0;
	struct cuda_scope scope;
	int err;

	err = cuda_enter(&scope, stream_is_default(stream->handle) ? stream->ctx : NULL);
	if (err)
		return err;
	err = cuda_check(cuda.stream_is_capturing(stream->handle, &status), "using the stream");
	if (!err && status != CU_STREAM_CAPTURE_STATUS_NONE) {
		err = stream_join_capture(stream);
	} else if (!err) {
		err = cuda_check(cuda.stream_id(stream->handle, &id), "cuStreamGetId");
		stream->id = id + 1;
	}
	cuda_leave(&scope);
	return err;
}

int stream_open(struct stream *stream, CUstream handle, CUcontext ctx, uint64_t quick_id)
{
	*stream = (struct stream){ .handle = handle, .ctx = ctx, .id = quick_id };
	if (stream_is_legacy(handle)) {
		stream->handle = CU_STREAM_LEGACY;
		stream->id = STREAM_ID_LEGACY;
	}
	return stream->id ? 0 : stream_identify(stream);
}

void stream_close(struct stream *stream)
{
	if (stream->capture)
		capture_put(stream->capture);
}

uintptr_t stream_name(const struct stream *stream)
{
	if (stream->handle == CU_STREAM_PER_THREAD)
		return (uintptr_t)&thread_marker;
	return (uintptr_t)stream->handle;
}

int stream_context(const struct stream *stream, CUcontext *ctx)
{
	*ctx = stream->ctx;
	if (stream_is_default(stream->handle))
		return 0;
	return cuda_check(cuda.stream_ctx(stream->handle, ctx), "cuStreamGetCtx");
}

int context_fence(CUcontext ctx, CUevent event, bool may_block)
{
	CUresult result = CUDA_ERROR_NOT_SUPPORTED;
	bool capturing;

	/* Recording under the lock keeps pinned_capture_begin() from overtaking the check. */
	captures_lock();
	captures_update(NULL);
	capturing = announced || !list_empty(&open_captures);
	if (!capturing && event && cuda.ctx_record_event)
		result = cuda.ctx_record_event(ctx, event);
	captures_unlock();

	if (capturing)
		return -EBUSY;
	/*
	 * After this wait @event need not be recorded, since an unused or completed event already
	 * reads as complete.
	 */
	if (result == CUDA_ERROR_NOT_SUPPORTED && may_block)
		result = cuda.ctx_sync();
	return cuda_check(result, "fencing the context");
}

void pinned_capture_begin(void)
{
	captures_lock();
	announced++;
	captures_unlock();
}

void pinned_capture_end(void)
{
	struct capture *capture;

	captures_lock();
	if (announced && !--announced) {
		list_for_each(capture, &open_captures, link)
			capture->ended = capture->announced;
	}
	captures_unlock();
}
