/* SPDX-License-Identifier: MIT */
/* How a source of memory describes what it has handed over. */
#ifndef PINNED_BASE_SPAN_H
#define PINNED_BASE_SPAN_H

#include "base/util.h"

/* Addresses that a single block may cross: one registration, or one reserved address range. */
struct span {
	uintptr_t addr;
	size_t size;
	/* A piece, of one grain or more, can be mapped a second time. 0 if nothing can. */
	size_t grain;
	const bool *joined; /* by grain: it is in the same piece as the one before. May be NULL. */
	bool divisible; /* released piece by piece rather than whole */
	bool from_vmm;
	unsigned int generation; /* of the settings that it was obtained under */
};

static inline bool span_is_joined_at(const struct span *span, size_t offset)
{
	return span->joined && offset < span->size && span->joined[offset / span->grain];
}

/* The nearest edge of a piece at or below @addr, which the span has memory at or ends at. */
static inline uintptr_t piece_floor(const struct span *span, uintptr_t addr)
{
	size_t offset = round_down(addr - span->addr, span->grain);

	while (span_is_joined_at(span, offset))
		offset -= span->grain;
	return span->addr + offset;
}

static inline uintptr_t piece_ceiling(const struct span *span, uintptr_t addr)
{
	size_t offset = round_up(addr - span->addr, span->grain);

	while (span_is_joined_at(span, offset))
		offset += span->grain;
	return span->addr + offset;
}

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
