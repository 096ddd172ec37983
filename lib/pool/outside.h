/* SPDX-License-Identifier: MIT */
/*
 * Memory that a pool counts against its cap and tracks streams for, but does not
 * carve, such as a shared region. These calls take the lock themselves.
 */
#ifndef PINNED_POOL_OUTSIDE_H
#define PINNED_POOL_OUTSIDE_H

#include "pool/pool.h"

/* Makes room under the cap, and keeps the pool from being destroyed until the size is taken off. */
int outside_count(struct pinned_pool *pool, size_t size);
void outside_uncount(struct pinned_pool *pool, size_t size);

/* Lets streams be recorded on memory that has been counted. @obtained may be NULL. */
int outside_attach(struct pinned_pool *pool, uintptr_t addr, size_t size,
		   const struct obtained *obtained);

/* For memory that was attached before it was pinned. */
void outside_note(struct pinned_pool *pool, const struct obtained *obtained);

/* Waits for those streams and forgets the memory. -EBUSY if a graph or capture is in the way. */
int outside_detach(struct pinned_pool *pool, uintptr_t addr);

#endif
