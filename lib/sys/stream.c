// SPDX-License-Identifier: MIT
#include "sys/stream.h"

#include <stdlib.h>

#include "base/error.h"

/*
 * The driver cannot be asked whether some stream is capturing. A capture counts
 * as open from when one of its streams is passed to us until that stream is
 * passed again outside it, the graph dies or pinned_capture_end() is called.
 */
static pthread_mutex_t capture_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t capture_once = PTHREAD_ONCE_INIT;
static struct list open_captures = { &open_captures, &open_captures };
static atomic_uint open_count;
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

	atomic_store(&capture->alive, false);
	capture_put(capture);
}

static void capture_close(struct capture *capture)
{
	list_del(&capture->link);
	atomic_fetch_sub(&open_count, 1);
	capture_put(capture);
}

/* The stream @name is in the capture *@id, or in none. Closes what that shows to be over. */
static struct capture *captures_update(uintptr_t name, const cuuint64_t *id)
{
	struct capture *capture, *next, *found = NULL;

	list_for_each_safe(capture, next, &open_captures, link) {
		if (id && capture->id == *id)
			found = capture;
		else if (capture->seen_on[0] == name || capture->seen_on[1] == name ||
			 !atomic_load(&capture->alive))
			capture_close(capture);
	}
	return found;
}

/* If the driver will not tell us of the graph's end, it stays alive for good, which is safe. */
static void capture_watch(struct capture *capture, CUgraph graph)
{
	CUuserObject object;

	capture_get(capture);
	if (cuda.object_create(&object, capture, capture_graph_died, 1,
			       CU_USER_OBJECT_NO_DESTRUCTOR_SYNC))
		atomic_fetch_sub(&capture->refs, 1);
	else
		cuda.graph_retain_object(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
}

static int stream_join_capture(struct stream *stream)
{
	uintptr_t name = stream_name(stream);
	CUstreamCaptureStatus status;
	struct capture *capture;
	CUgraph graph = NULL;
	cuuint64_t id = 0;
	bool watch = false;
	int err;

	err = cuda_check(cuda.stream_capture_info(stream->handle, &status, &id, &graph, NULL, NULL),
			 "cuStreamGetCaptureInfo");
	if (err)
		return err;

	captures_lock();
	capture = status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? captures_update(name, &id) : NULL;
	if (!capture && (capture = calloc(1, sizeof(*capture)))) {
		/* An invalidated capture will never be a graph, so it holds nothing. */
		watch = status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
		capture->id = id;
		capture->seen_on[0] = name;
		atomic_init(&capture->alive, watch);
		if (watch) {
			capture_get(capture);
			list_add_tail(&open_captures, &capture->link);
			atomic_fetch_add(&open_count, 1);
		}
	}
	if (capture) {
		capture->seen_on[1] = name;
		capture_get(capture);
	}
	captures_unlock();

	if (!capture)
		return error_no_memory();
	if (watch)
		capture_watch(capture, graph);
	stream->capture = capture;
	return 0;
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
	int err = 0;

	*stream = (struct stream){ .handle = handle, .ctx = ctx, .id = quick_id };
	if (stream_is_legacy(handle)) {
		stream->handle = CU_STREAM_LEGACY;
		stream->id = STREAM_ID_LEGACY;
		return 0;
	}
	if (!quick_id)
		err = stream_identify(stream);
	if (!err && !stream->capture && atomic_load_explicit(&open_count, memory_order_relaxed)) {
		captures_lock();
		captures_update(stream_name(stream), NULL);
		captures_unlock();
	}
	return err;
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
	captures_update(0, NULL);
	capturing = announced || !list_empty(&open_captures);
	if (!capturing && cuda.ctx_record_event)
		result = cuda.ctx_record_event(ctx, event);
	captures_unlock();

	if (capturing)
		return -EBUSY;
	/* An event that is unused or complete goes on reading as complete. */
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
	struct capture *capture, *next;

	captures_lock();
	if (announced && !--announced) {
		list_for_each_safe(capture, next, &open_captures, link)
			capture_close(capture);
	}
	captures_unlock();
}
