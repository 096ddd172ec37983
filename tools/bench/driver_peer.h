/* SPDX-License-Identifier: MIT */
/* The driver's allocators and kernel launches: calls that only the benchmark needs. */
#ifndef PINNED_BENCH_DRIVER_PEER_H
#define PINNED_BENCH_DRIVER_PEER_H

#include <pthread.h>

#include "cli/allocator.h"
#include "cli/gpu.h"

/* Looks up the symbols. The rest may be used only after this has succeeded. */
int driver_peer_load(void);

/* cuMemHostAlloc(), and cuMemAllocAsync() with its release threshold at the maximum. */
extern const struct allocator allocator_host_alloc, allocator_malloc_async;

/* A thread that keeps launching an empty kernel, as a training loop would. */
struct launcher {
	const struct gpu *gpu;
	void *module, *kernel;
	CUstream stream;
	pthread_t thread;
	atomic_bool running, stopping;
	CUresult result;
	uint64_t longest_ns;
};

int launcher_open(struct launcher *launcher, const struct gpu *gpu);
void launcher_close(struct launcher *launcher);

/* Returns once the thread is launching. After the stop, @longest_ns is its slowest launch. */
int launcher_start(struct launcher *launcher);
int launcher_stop(struct launcher *launcher);

#endif
