/* SPDX-License-Identifier: MIT */
/* Streams, graphs and block contents, through calls that the real and the fake driver share. */
#ifndef SUPPORT_GPU_H
#define SUPPORT_GPU_H

#include "fake-cuda/cuda_calls.h"
#include "harness.h"
#include "pattern.h"

#define assert_cuda(call) assert_cmp(call, ==, CUDA_SUCCESS)

/* Makes the device's primary context current on this thread. */
CUcontext gpu_use(int device);

CUstream stream_new(void);
void stream_copy(CUstream stream, void *dst, const void *src, size_t size);

/* Holds back a stream's later work until it is opened. */
struct gate;
struct gate *gate_close(CUstream stream);

/* Opens the gate from another thread after a while. Left alone, that happens after 15 s. */
void gate_open_in(struct gate *gate, unsigned int ms);
bool gate_is_open(struct gate *gate);
void gate_open(struct gate *gate);

void capture_begin(CUstream stream);

/* Fails the test if the capture was invalidated. */
CUgraphExec capture_end(CUstream stream);

/* Writes or checks a pattern with one copy by the GPU, so in host or device memory. */
void gpu_fill(void *ptr, size_t size, uint64_t seed);
bool gpu_matches(const void *ptr, size_t size, uint64_t seed);

/* Device memory from the driver itself, for the other end of a copy. It lasts until exit. */
void *gpu_buffer(size_t size);

#endif
