/* SPDX-License-Identifier: MIT */
/*
 * Kernels that write and check blocks. They are PTX, which the driver compiles,
 * so no Toolkit is needed. The fake driver runs no kernels: there, fills and
 * copies stand in, and a check looks at three words only.
 */
#ifndef GPU_KERNELS_H
#define GPU_KERNELS_H

#include "either.h"

/* Makes device 0 current. Sizes below are multiples of 4. */
void kernels_load(void);

void kernel_fill(CUstream stream, void *ptr, size_t size, uint32_t tag);
void kernel_check(CUstream stream, const void *ptr, size_t size, uint32_t tag);
void kernel_spin(CUstream stream, unsigned int ms);

/* What kernel_fill() writes, by the CPU. */
void words_fill(void *ptr, size_t size, uint32_t tag);

/* Waits for the device, and returns how many words the checks have found wrong. */
unsigned int kernel_errors(void);

#endif
