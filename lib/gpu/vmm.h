/* SPDX-License-Identifier: MIT */
/*
 * Memory from CUDA's virtual memory calls, on a device or on the host: physical
 * pieces, mapped side by side in reserved address ranges. The driver
 * maps only whole pieces. No call waits for kernels, so the caller must.
 */
#ifndef PINNED_GPU_VMM_H
#define PINNED_GPU_VMM_H

#include "base/span.h"
#include "gpu/driver.h"
#include "gpu/meter.h"

struct vmm;

struct vmm_config {
	CUcontext ctx;
	CUmemAllocationProp prop;
	size_t grain; /* a multiple of the driver's granularity; a power of two if divisible */
	size_t reservation; /* addresses to reserve at a time */
	bool divisible; /* pieces can be released and mapped again one by one */
	unsigned int generation;
	struct meter *meter;
};

/* Only the memory's own location has access at first. */
int vmm_create(const struct vmm_config *config, struct vmm **vmm);

/* Memory that has not been released stays mapped until the process ends. */
void vmm_destroy(struct vmm *vmm);

struct vmm *vmm_of(const struct span *span);

/* Gives @device access to @extents and to all that is mapped later. */
int vmm_grant(struct vmm *vmm, int device, const struct extent *extents, size_t count);

/* Where the next growth is likely to begin. */
uintptr_t vmm_next_address(struct vmm *vmm);

/*
 * @size and @piece are multiples of the grain, and the last piece takes the rest, up to half a
 * piece extra, since a small one would cost the driver as much as a large one. With @apart, the
 * memory is mapped at the top of the free addresses, away from the rest.
 */
int vmm_grow(struct vmm *vmm, size_t size, size_t piece, bool apart, struct extent *extent);
int vmm_release(struct vmm *vmm, const struct extent *extent);

int vmm_map(struct vmm *vmm, struct remapping *remapping);
int vmm_unmap(struct vmm *vmm, const struct remapping *remapping);

#endif
