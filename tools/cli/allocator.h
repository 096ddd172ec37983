/* SPDX-License-Identifier: MIT */
/* One interface to libpinned and to its peers, so that the same loops drive them all. */
#ifndef PINNED_CLI_ALLOCATOR_H
#define PINNED_CLI_ALLOCATOR_H

#include <stddef.h>
#include <stdint.h>

struct CUstream_st;

/* Calls return 0, or nonzero with the cause in error(). One state is open at a time. */
struct allocator {
	/* Starts with no memory held; close() gives it all back. */
	int (*open)(int device, void **state);
	void (*close)(void *state);

	/* @block is whatever free() needs; for libpinned and the driver, the address. */
	int (*alloc)(void *state, size_t size, struct CUstream_st *stream, void **block);
	int (*free)(void *state, void *block, struct CUstream_st *stream);

	/* The most memory held since open(). NULL for an allocator that keeps none back. */
	uint64_t (*peak_reserved)(void *state);

	/* The calling thread's last failure. */
	const char *(*error)(void);

	/* Where a host block's bytes are. NULL if the block is that address. */
	void *(*address)(void *block);
};

/* Their state is the struct pinned_pool. The first ignores streams. */
extern const struct allocator allocator_host, allocator_host_async, allocator_device;

#endif
