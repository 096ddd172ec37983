// SPDX-License-Identifier: MIT
/* Stream handles, and the calls that queue work without touching memory. */
#include "internal.h"

#define MAX_STREAMS 16384

/* A handle. The stream behind it outlives it while work is queued. */
struct CUstream_st {
	unsigned long long id; /* 0 when destroyed */
	struct stream *stream;
	struct CUstream_st *next_free;
};

struct stream *streams;

static struct CUstream_st slots[MAX_STREAMS], *free_slots;
static size_t slots_used;
static unsigned long long last_id;
static uint64_t last_ticket;

static struct stream *legacy_streams[MAX_DEVICES];
static __thread struct stream *thread_streams[MAX_DEVICES];
static pthread_key_t thread_key;

static struct stream *stream_new(int device, bool blocking)
{
	struct stream *stream = zalloc(sizeof(*stream));

	stream->id = ++last_id;
	stream->device = device;
	stream->blocking = blocking;
	stream->next = streams;
	streams = stream;
	return stream;
}

void stream_reap(struct stream *stream)
{
	struct stream **link = &streams;

	if (!stream->destroyed || stream->head || stream->capture)
		return;
	while (*link != stream)
		link = &(*link)->next;
	*link = stream->next;
	free(stream);
}

struct stream *stream_legacy(int device)
{
	if (!legacy_streams[device]) {
		legacy_streams[device] = stream_new(device, false);
		legacy_streams[device]->legacy = true;
	}
	return legacy_streams[device];
}

static void thread_exit(void *unused)
{
	LOCKED();

	for (int i = 0; i < MAX_DEVICES; i++) {
		if (!thread_streams[i])
			continue;
		thread_streams[i]->destroyed = true;
		stream_reap(thread_streams[i]);
		thread_streams[i] = NULL;
	}
}

__attribute__((constructor)) static void thread_key_create(void)
{
	pthread_key_create(&thread_key, thread_exit);
}

static struct stream *stream_per_thread(int device)
{
	if (!thread_streams[device]) {
		thread_streams[device] = stream_new(device, true);
		pthread_setspecific(thread_key, thread_streams);
	}
	return thread_streams[device];
}

/* The id behind an explicit, live handle, or 0. Needs no lock. */
static unsigned long long slot_id(CUstream handle)
{
	uintptr_t offset = (uintptr_t)handle - (uintptr_t)slots;

	if (offset >= sizeof(slots) || offset % sizeof(slots[0]))
		return 0;
	return PEEK(handle->id);
}

CUresult stream_get(CUstream handle, struct stream **stream)
{
	int device;

	if (slot_id(handle)) {
		*stream = handle->stream;
		return CUDA_SUCCESS;
	}
	if ((uintptr_t)handle > (uintptr_t)CU_STREAM_PER_THREAD) {
		violation(FAKE_CUDA_BAD_HANDLE, "%p is no live stream", (void *)handle);
		return CUDA_ERROR_INVALID_HANDLE;
	}
	TRY(context_current(&device));
	*stream =
		handle == CU_STREAM_PER_THREAD ? stream_per_thread(device) : stream_legacy(device);
	return CUDA_SUCCESS;
}

CUresult stream_submit(struct stream *stream, const struct op *op)
{
	TRY(capture_check_legacy(stream, "queueing work"));
	if (!stream->capture)
		queue_add(stream, op);
	else if (stream->capture->broken)
		return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	else
		graph_add(stream->capture->graph, op);
	return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *handle, unsigned int flags)
{
	CUstream slot;
	int device;

	ENTER(cuStreamCreate);
	TRY(context_current(&device));
	if (flags & ~CU_STREAM_NON_BLOCKING)
		return CUDA_ERROR_INVALID_VALUE;
	if (!free_slots && slots_used == MAX_STREAMS)
		return CUDA_ERROR_OUT_OF_MEMORY;
	slot = free_slots ? free_slots : &slots[slots_used++];
	free_slots = slot->next_free;
	slot->stream = stream_new(device, !flags);
	POKE(slot->id, slot->stream->id);
	state.streams++;
	*handle = slot;
	return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle)
{
	ENTER(cuStreamDestroy_v2);
	if (!slot_id(handle)) {
		violation(FAKE_CUDA_BAD_HANDLE, "%p is no live stream", (void *)handle);
		return CUDA_ERROR_INVALID_HANDLE;
	}
	POKE(handle->id, 0);
	handle->stream->destroyed = true;
	stream_reap(handle->stream);
	handle->next_free = free_slots;
	free_slots = handle;
	state.streams--;
	return CUDA_SUCCESS;
}

/* Without a lock where the handle is explicit and nothing captures. */
static unsigned long long stream_plain_id(CUstream handle)
{
	return PEEK(captures) ? 0 : slot_id(handle);
}

CUresult cuStreamGetId(CUstream handle, unsigned long long *id)
{
	struct stream *stream;

	TRY(call_begin(SYM_cuStreamGetId));
	if (stream_plain_id(handle)) {
		*id = slot_id(handle);
		return CUDA_SUCCESS;
	}
	LOCKED();
	TRY(stream_get(handle, &stream));
	TRY(capture_check_stream(stream, __func__));
	*id = stream->id;
	return CUDA_SUCCESS;
}

static CUresult stream_status(const struct stream *stream, CUstreamCaptureStatus *status)
{
	TRY(capture_check_legacy(stream, NULL));
	if (!stream->capture)
		*status = CU_STREAM_CAPTURE_STATUS_NONE;
	else if (stream->capture->broken)
		*status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
	else
		*status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
	return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
	struct stream *stream;

	TRY(call_begin(SYM_cuStreamIsCapturing));
	if (stream_plain_id(handle)) {
		*status = CU_STREAM_CAPTURE_STATUS_NONE;
		return CUDA_SUCCESS;
	}
	LOCKED();
	TRY(stream_get(handle, &stream));
	return stream_status(stream, status);
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
				CUgraph *graph, const CUgraphNode **nodes, size_t *count)
{
	struct stream *stream;

	ENTER(cuStreamGetCaptureInfo_v2);
	TRY(stream_get(handle, &stream));
	TRY(stream_status(stream, status));
	if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
		return CUDA_SUCCESS;
	if (id)
		*id = stream->capture->id;
	if (graph)
		*graph = stream->capture->graph;
	if (nodes)
		*nodes = NULL;
	if (count)
		*count = 0;
	return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context)
{
	struct stream *stream;

	ENTER(cuStreamGetCtx);
	TRY(stream_get(handle, &stream));
	*context = context_of(stream->device);
	return CUDA_SUCCESS;
}

static CUresult stream_mark(CUstream handle, struct mark **mark, const char *call)
{
	struct stream *stream;

	TRY(stream_get(handle, &stream));
	TRY(capture_check_stream(stream, call));
	TRY(capture_check_unsafe(call));
	*mark = mark_stream(stream);
	return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle)
{
	struct mark *mark;

	ENTER(cuStreamSynchronize);
	TRY(stream_mark(handle, &mark, __func__));
	mark_wait(mark);
	return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream handle)
{
	struct mark *mark;
	bool pending;

	ENTER(cuStreamQuery);
	TRY(stream_mark(handle, &mark, __func__));
	queue_run();
	pending = mark && mark->pending;
	mark_put(mark);
	return pending ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn fn, void *arg)
{
	struct stream *stream;

	ENTER(cuLaunchHostFunc);
	TRY(stream_get(handle, &stream));
	return stream_submit(stream, &(struct op){ .kind = OP_CALLBACK, .fn = fn, .arg = arg });
}

static struct stream *stream_controlled(CUstream handle, const char *call)
{
	struct stream *stream;

	if (stream_get(handle, &stream))
		die("%s needs a live stream, or a current context", call);
	return stream;
}

uint64_t fake_cuda_hold(CUstream handle)
{
	LOCKED();

	queue_add(stream_controlled(handle, __func__),
		  &(struct op){ .kind = OP_HOLD, .value = ++last_ticket });
	return last_ticket;
}

void fake_cuda_delay(CUstream handle, unsigned int ms)
{
	LOCKED();

	stream_submit(stream_controlled(handle, __func__),
		      &(struct op){ .kind = OP_DELAY, .value = ms });
}

static void holds_end(const struct stream *stream, uint64_t ticket, bool only_oldest)
{
	if (!driver_running())
		return;
	queue_release(stream, ticket, only_oldest);
	queue_run();
	worker_settle();
}

void fake_cuda_finish(uint64_t ticket)
{
	LOCKED();

	holds_end(NULL, ticket, false);
}

void fake_cuda_advance(CUstream handle)
{
	LOCKED();

	holds_end(stream_controlled(handle, __func__), 0, true);
}

void fake_cuda_release(CUstream handle)
{
	LOCKED();

	holds_end(stream_controlled(handle, __func__), 0, false);
}

void fake_cuda_release_all(void)
{
	LOCKED();

	holds_end(NULL, 0, false);
}
