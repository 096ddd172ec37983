/* SPDX-License-Identifier: MIT */
/* For programs that run on the real driver and on the fake one. Include it first. */
#ifndef GPU_EITHER_H
#define GPU_EITHER_H

#define FAKE_CUDA_API __attribute__((weak))
#include "fake-cuda/fake_cuda.h"
#include "support/gpu.h"

#define ON_FAKE (fake_cuda_violations != NULL)

#endif
