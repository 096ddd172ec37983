// SPDX-License-Identifier: MIT
/*
 * Just enough of the CUDA runtime, over the fake driver, for PyTorch to start,
 * copy and capture. Preloaded by tests. Kernels do nothing. There is one device,
 * or two if FAKE_RUNTIME_PEER is set.
 */

#include <stdlib.h>

#include "fake-cuda/fake_cuda.h"

#define RUNTIME(name, ...)          \
	CUresult name(__VA_ARGS__); \
	CUresult name(__VA_ARGS__)

struct pointer_attributes {
	unsigned int type;
	int device;
};

/* The start of cudaDeviceProp. */
struct properties {
	char name[256], uuid[16], luid[8];
	unsigned int node_mask;
	size_t total_memory;
};

static __thread int current_device;
static __thread CUcontext context;

static CUresult context_bind(void)
{
	if (context)
		return 0;
	return cuInit(0)						  ?:
		       cuDevicePrimaryCtxRetain(&context, current_device) ?:
									    cuCtxSetCurrent(context);
}

static CUresult answer(int *result, int value)
{
	*result = value;
	return cuInit(0);
}

RUNTIME(cudaGetLastError, void)
{
	return 0;
}
RUNTIME(cudaGetDeviceCount, int *count)
{
	return answer(count, getenv("FAKE_RUNTIME_PEER") ? 2 : 1);
}
RUNTIME(cudaGetDevice, int *device)
{
	return answer(device, current_device);
}
RUNTIME(cudaDriverGetVersion, int *version)
{
	return answer(version, 13000);
}
RUNTIME(cudaGetDeviceProperties, struct properties *properties, int device)
{
	return cuInit(0) ?: cuDeviceTotalMem_v2(&properties->total_memory, device);
}
/* CUDA 12 has its own names for this call and for one further down. */
RUNTIME(cudaGetDeviceProperties_v2, struct properties *properties, int device)
{
	return cudaGetDeviceProperties(properties, device);
}
RUNTIME(cudaSetDevice, int device)
{
	if (device != current_device)
		context = NULL;
	current_device = device;
	return context_bind();
}
RUNTIME(cudaDeviceSynchronize, void)
{
	return context_bind() ?: cuCtxSynchronize();
}
RUNTIME(cudaLaunchKernel, void)
{
	return 0;
}
RUNTIME(__cudaGetKernel, void)
{
	return 0;
}
RUNTIME(__cudaLaunchKernel, void)
{
	return 0;
}

RUNTIME(cudaMemGetInfo, size_t *free_bytes, size_t *total_bytes)
{
	return context_bind() ?: cuMemGetInfo_v2(free_bytes, total_bytes);
}

RUNTIME(cudaMalloc, CUdeviceptr *ptr, size_t size)
{
	return context_bind() ?: cuMemAlloc_v2(ptr, size);
}
RUNTIME(cudaFree, CUdeviceptr ptr)
{
	return context_bind() ?: cuCtxSynchronize() ?: ptr ? cuMemFree_v2(ptr) : 0;
}
RUNTIME(cudaHostAlloc, void **ptr, size_t size)
{
	return context_bind() ?: cuMemHostAlloc(ptr, size, 0);
}

RUNTIME(cudaFreeHost, void *ptr)
{
	return cuMemFreeHost(ptr);
}

RUNTIME(cudaPointerGetAttributes, struct pointer_attributes *attributes, CUdeviceptr ptr)
{
	*attributes = (struct pointer_attributes){ 0 };
	cuPointerGetAttribute(&attributes->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, ptr);
	return 0;
}

RUNTIME(cudaMemcpyAsync, CUdeviceptr to, CUdeviceptr from, size_t size, int kind, CUstream stream)
{
	return context_bind() ?: cuMemcpyAsync(to, from, size, stream);
}

RUNTIME(cudaDeviceGetStreamPriorityRange, int *least, int *greatest)
{
	return answer(least, 0) ?: answer(greatest, -1);
}

RUNTIME(cudaStreamCreateWithPriority, CUstream *stream, unsigned int flags)
{
	return context_bind() ?: cuStreamCreate(stream, flags);
}

RUNTIME(cudaStreamCreateWithFlags, CUstream *stream, unsigned int flags)
{
	return context_bind() ?: cuStreamCreate(stream, flags);
}
RUNTIME(cudaStreamDestroy, CUstream stream)
{
	return cuStreamDestroy_v2(stream);
}

RUNTIME(cudaStreamSynchronize, CUstream stream)
{
	return context_bind() ?: cuStreamSynchronize(stream);
}
RUNTIME(cudaStreamWaitEvent, CUstream stream, CUevent event)
{
	return cuStreamWaitEvent(stream, event, 0);
}
RUNTIME(cudaEventCreateWithFlags, CUevent *event, unsigned int flags)
{
	return context_bind() ?: cuEventCreate(event, flags);
}
RUNTIME(cudaEventRecord, CUevent event, CUstream stream)
{
	return cuEventRecord(event, stream);
}
RUNTIME(cudaEventRecordWithFlags, CUevent event, CUstream stream)
{
	return cuEventRecord(event, stream);
}
RUNTIME(cudaEventQuery, CUevent event)
{
	return cuEventQuery(event);
}
RUNTIME(cudaEventDestroy, CUevent event)
{
	return cuEventDestroy_v2(event);
}

/* Processes share no events here, so the tests wait for the GPU before they send a tensor. */
RUNTIME(cudaIpcGetEventHandle, void *handle, CUevent event)
{
	return 0;
}
RUNTIME(cudaIpcOpenEventHandle, CUevent *event)
{
	return cudaEventCreateWithFlags(event, CU_EVENT_DISABLE_TIMING);
}

RUNTIME(cudaThreadExchangeStreamCaptureMode, CUstreamCaptureMode *mode)
{
	return cuThreadExchangeStreamCaptureMode(mode);
}
RUNTIME(cudaStreamIsCapturing, CUstream stream, CUstreamCaptureStatus *status)
{
	return context_bind() ?: cuStreamIsCapturing(stream, status);
}

RUNTIME(cudaStreamGetCaptureInfo, CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id)
{
	return context_bind() ?: cuStreamGetCaptureInfo_v2(stream, status, id, NULL, NULL, NULL);
}

RUNTIME(cudaStreamGetCaptureInfo_v2, CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id)
{
	return cudaStreamGetCaptureInfo(stream, status, id);
}

RUNTIME(cudaStreamBeginCapture, CUstream stream, CUstreamCaptureMode mode)
{
	return cuStreamBeginCapture_v2(stream, mode);
}
RUNTIME(cudaStreamEndCapture, CUstream stream, CUgraph *graph)
{
	return cuStreamEndCapture(stream, graph);
}

RUNTIME(cudaGraphGetNodes, CUgraph graph, void *nodes, size_t *count)
{
	*count = 1;
	return 0;
}

RUNTIME(cudaGraphInstantiateWithFlags, CUgraphExec *executable, CUgraph graph)
{
	return cuGraphInstantiateWithFlags(executable, graph, 0);
}
RUNTIME(cudaGraphLaunch, CUgraphExec executable, CUstream stream)
{
	return cuGraphLaunch(executable, stream);
}
RUNTIME(cudaGraphDestroy, CUgraph graph)
{
	return cuGraphDestroy(graph);
}
RUNTIME(cudaGraphExecDestroy, CUgraphExec executable)
{
	return cuGraphExecDestroy(executable);
}
