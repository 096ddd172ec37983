/* SPDX-License-Identifier: MIT */
/* The one GPU that a command works on. */
#ifndef PINNED_CLI_GPU_H
#define PINNED_CLI_GPU_H

#include <stdbool.h>

#include "gpu/driver.h"

struct gpu {
	int device; /* -1 unless open */
	CUcontext ctx; /* NULL unless open */
	char name[128];
};

/* Starts CUDA and makes the device's context current in this thread. */
int gpu_open(struct gpu *gpu, int device);
void gpu_close(struct gpu *gpu);

/* Waits for all work on the GPU. This and the next two do nothing unless the GPU is open. */
int gpu_sync(const struct gpu *gpu);

/* Pass @streams zeroed, and destroy them even after an error. */
int gpu_streams_create(const struct gpu *gpu, CUstream *streams, size_t count);
void gpu_streams_destroy(CUstream *streams, size_t count);

/*
 * Looks up a function of the loaded driver that the library does not load itself. NULL if there is
 * none.
 */
void *gpu_symbol(const char *name);

/* Whether the loaded driver is the test suite's stand-in, whose timings mean nothing. */
bool gpu_is_fake(void);

#endif
