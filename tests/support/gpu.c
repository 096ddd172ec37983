// SPDX-License-Identifier: MIT
#include "gpu.h"

#define GATE_LIMIT_MS 15000

struct gate {
	atomic_uint *flag;
	_Atomic uint64_t deadline;
	pthread_t opener;
};

CUcontext gpu_use(int device)
{
	CUcontext context;

	assert_cuda(cuInit(0));
	assert_cuda(cuDevicePrimaryCtxRetain(&context, device));
	assert_cuda(cuCtxSetCurrent(context));
	return context;
}

CUstream stream_new(void)
{
	CUstream stream;

	assert_cuda(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
	return stream;
}

void stream_copy(CUstream stream, void *dst, const void *src, size_t size)
{
	assert_cuda(cuMemcpyAsync((CUdeviceptr)dst, (CUdeviceptr)src, size, stream));
}

/* Flags are never freed or reused: the GPU may look at one long after it was set. */
static atomic_uint *flag_new(void)
{
	static void *flags;
	static size_t used;

	if (!flags)
		assert_cuda(cuMemHostAlloc(&flags, 4096, CU_MEMHOSTREGISTER_DEVICEMAP));
	assert_cmp(used, <, 4096 / sizeof(atomic_uint));
	return (atomic_uint *)flags + used++;
}

static void *gate_opener(void *arg)
{
	struct gate *gate = arg;

	while (now_ms() < gate->deadline)
		sleep_ms(1);
	*gate->flag = 1;
	return NULL;
}

struct gate *gate_close(CUstream stream)
{
	struct gate *gate = malloc(sizeof(*gate));

	assert_that(gate);
	gate->flag = flag_new();
	*gate->flag = 0;
	gate->deadline = now_ms() + GATE_LIMIT_MS;
	assert_cuda(
		cuStreamWaitValue32(stream, (CUdeviceptr)gate->flag, 1, CU_STREAM_WAIT_VALUE_GEQ));
	assert_that(!pthread_create(&gate->opener, NULL, gate_opener, gate));
	return gate;
}

void gate_open_in(struct gate *gate, unsigned int ms)
{
	gate->deadline = now_ms() + ms;
}

bool gate_is_open(struct gate *gate)
{
	return *gate->flag;
}

void gate_open(struct gate *gate)
{
	gate->deadline = 0;
	pthread_join(gate->opener, NULL);
	free(gate);
}

void capture_begin(CUstream stream)
{
	assert_cuda(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

CUgraphExec capture_end(CUstream stream)
{
	CUgraphExec executable;
	CUgraph graph;

	assert_cuda(cuStreamEndCapture(stream, &graph));
	assert_cuda(cuGraphInstantiateWithFlags(&executable, graph, 0));
	assert_cuda(cuGraphDestroy(graph));
	return executable;
}

static void copy_now(void *dst, const void *src, size_t size)
{
	stream_copy(NULL, dst, src, size);
	assert_cuda(cuStreamSynchronize(NULL));
}

static bool is_host_memory(const void *ptr)
{
	unsigned int type;

	assert_cuda(
		cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)ptr));
	return type == CU_MEMORYTYPE_HOST;
}

/* Host memory goes by way of the device, or the driver would copy it with the CPU. */
static void copy_by_gpu(void *dst, const void *src, size_t size, bool host)
{
	static THREAD_LOCAL struct {
		void *data;
		size_t size;
	} relay;

	if (!host) {
		copy_now(dst, src, size);
		return;
	}
	/* Kept, because cuMemFree() would wait behind a closed gate. */
	if (relay.size < size) {
		relay.size = MAX(size, 2 * relay.size);
		relay.data = gpu_buffer(relay.size);
	}
	copy_now(relay.data, src, size);
	copy_now(dst, relay.data, size);
}

void gpu_fill(void *ptr, size_t size, uint64_t seed)
{
	void *bytes = malloc(size);

	assert_that(bytes);
	pattern_fill(bytes, size, seed);
	copy_by_gpu(ptr, bytes, size, is_host_memory(ptr));
	free(bytes);
}

bool gpu_matches(const void *ptr, size_t size, uint64_t seed)
{
	void *bytes = malloc(size);
	bool matches;

	assert_that(bytes);
	copy_by_gpu(bytes, ptr, size, is_host_memory(ptr));
	matches = pattern_matches(bytes, size, seed);
	free(bytes);
	return matches;
}

void *gpu_buffer(size_t size)
{
	CUdeviceptr buffer;

	assert_cuda(cuMemAlloc(&buffer, size));
	return (void *)buffer;
}
