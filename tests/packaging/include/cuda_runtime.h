/* SPDX-License-Identifier: MIT */
/* As much of CUDA's runtime API as the manual's examples use, on top of the fake driver. */
#ifndef CUDA_RUNTIME_H
#define CUDA_RUNTIME_H

#include "fake-cuda/cuda_calls.h"

typedef CUresult cudaError_t;
typedef CUstream cudaStream_t;
typedef CUgraph cudaGraph_t;
typedef CUgraphExec cudaGraphExec_t;

#define cudaSuccess CUDA_SUCCESS
#define cudaStreamCaptureModeGlobal CU_STREAM_CAPTURE_MODE_GLOBAL

enum cudaMemcpyKind {
	cudaMemcpyHostToHost,
	cudaMemcpyHostToDevice,
	cudaMemcpyDeviceToHost,
	cudaMemcpyDeviceToDevice,
	cudaMemcpyDefault,
};

/* The runtime makes the first device current by itself. */
static inline CUresult runtime_start(void)
{
	CUcontext ctx = NULL;
	CUresult err = cuInit(0) ?: cuCtxGetCurrent(&ctx);

	return err || ctx ? err : cuDevicePrimaryCtxRetain(&ctx, 0) ?: cuCtxSetCurrent(ctx);
}

#define RUNTIME(call) (runtime_start() ?: (call))

#define cudaMalloc(ptr, size) RUNTIME(cuMemAlloc((CUdeviceptr *)(ptr), size))
#define cudaFree(ptr) RUNTIME(cuMemFree((CUdeviceptr)(ptr)))
#define cudaMemcpyAsync(dst, src, size, kind, stream) \
	((void)(kind), RUNTIME(cuMemcpyAsync((CUdeviceptr)(dst), (CUdeviceptr)(src), size, stream)))
#define cudaMemsetAsync(dst, value, size, stream) \
	RUNTIME(cuMemsetD8Async((CUdeviceptr)(dst), value, size, stream))
#define cudaStreamCreate(stream) RUNTIME(cuStreamCreate(stream, 0))
#define cudaStreamSynchronize(stream) RUNTIME(cuStreamSynchronize(stream))
#define cudaStreamDestroy(stream) RUNTIME(cuStreamDestroy(stream))
#define cudaStreamBeginCapture(stream, mode) RUNTIME(cuStreamBeginCapture(stream, mode))
#define cudaStreamEndCapture(stream, graph) RUNTIME(cuStreamEndCapture(stream, graph))
#define cudaGraphInstantiate(exec, graph, flags) \
	RUNTIME(cuGraphInstantiateWithFlags(exec, graph, flags))
#define cudaGraphLaunch(exec, stream) RUNTIME(cuGraphLaunch(exec, stream))
#define cudaGraphExecDestroy(exec) RUNTIME(cuGraphExecDestroy(exec))
#define cudaGraphDestroy(graph) RUNTIME(cuGraphDestroy(graph))

#endif
