/* SPDX-License-Identifier: MIT */
/* The types in which a source of memory describes what it has given to the pool. */
#ifndef PINNED_BASE_SPAN_H
#define PINNED_BASE_SPAN_H

#include "base/util.h"

/* The unit in which memory is put into core dumps, or left out of them. */
#define DUMP_CHUNK (16 * MIB)

/*
 * A span is a range of addresses within which a block may lie anywhere: one CUDA registration, or
 * one reserved range of device addresses. No block reaches from one span into another.
 */
struct span {
	uintptr_t addr;
	size_t size;
	/*
	 * The span is divided into grains of this size. A piece, made of one grain or more, is the
	 * unit that can be mapped at a second address. The size is 0 if nothing can be.
	 */
	size_t grain;
	/* For each grain, whether it is in the same piece as the one before. May be NULL. */
	const bool *joined;
	/* For each DUMP_CHUNK, whether core dumps include it. NULL if they never include any. */
	bool *dumped;
	bool divisible; /* released piece by piece rather than whole */
	bool from_vmm;
	unsigned int generation; /* of the settings that it was obtained under */
};

static inline bool span_is_joined_at(const struct span *span, size_t offset)
{
	return span->joined && offset < span->size && span->joined[offset / span->grain];
}

/*
 * Rounds @addr down to the edge of a piece. @addr must be within, or at the end of, the span's
 * memory.
 */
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

/*
 * A second mapping of @size bytes at @addr. Its extents are whole pieces, in order of decreasing
 * grain size.
 */
struct remapping {
	uintptr_t addr;
	size_t size;
	struct extent *extents;
	size_t count;
};

#endif
