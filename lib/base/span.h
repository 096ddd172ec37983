/* SPDX-License-Identifier: MIT */
/* How a source of memory describes what it has handed over. */
#ifndef PINNED_BASE_SPAN_H
#define PINNED_BASE_SPAN_H

#include "base/util.h"

/* Addresses that a single block may cross: one registration, or one reserved address range. */
struct span {
	uintptr_t addr;
	size_t size;
	size_t grain; /* the unit that can be mapped a second time; 0 if none can */
	bool divisible; /* released grain by grain rather than whole */
	bool from_vmm;
	unsigned int generation; /* of the settings that it was obtained under */
};

struct extent {
	struct span *span;
	uintptr_t addr;
	size_t size;
};

/* A second mapping at @addr: whole pieces, coarsest grain first, that add up to @size. */
struct remapping {
	uintptr_t addr;
	size_t size;
	struct extent *extents;
	size_t count;
};

#endif
