/* SPDX-License-Identifier: MIT */
/*
 * The blocks that the preload has served. The table's lock is never held during
 * a call to the driver, so a block may be freed at any time by another thread:
 * callers work on copies, and claim a block before they release it.
 */
#ifndef PINNED_PRELOAD_BLOCKS_H
#define PINNED_PRELOAD_BLOCKS_H

#include "base/util.h"

struct block {
	uintptr_t start;
	size_t size; /* as asked for, and as registered */
	unsigned int flags; /* as asked for */
	uint64_t serial; /* tells it from a later block at the same address */
	bool claimed;
};

/* False if the process is out of ordinary memory. */
bool blocks_add(uintptr_t start, size_t size, unsigned int flags);

/* Copies the block that overlaps the range, if there is one. */
bool blocks_find(uintptr_t start, size_t size, struct block *copy);

/* Copies of all blocks, in an array that the caller frees. */
size_t blocks_list(struct block **copies);

/* Succeeds for one thread only, which must then either remove the block or unclaim it. */
bool blocks_claim(const struct block *copy);
void blocks_unclaim(const struct block *copy);
void blocks_remove(const struct block *copy);

#endif
