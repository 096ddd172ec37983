/* SPDX-License-Identifier: MIT */
/* Files, memory and batches for the loader's tests. TEST_DIR chooses where the files go. */
#ifndef IO_FIXTURE_H
#define IO_FIXTURE_H

#include <fcntl.h>

#include "support/gpu.h"
#include "support/os.h"
#include "support/pools.h"

#define JUNK 0xa5

enum memory_kind {
	MEMORY_HEAP,
	MEMORY_PINNED,
	MEMORY_DEVICE, /* from cuMemAlloc() */
	MEMORY_DEVICE_POOL,
	MEMORY_KINDS,
};

/* Page-aligned and filled with JUNK. */
struct memory {
	enum memory_kind kind;
	struct pinned_pool *pool;
	void *block;
	char *data;
	size_t size;
};

struct outcome {
	int result;
	struct pinned_io_status status;
	char reason[1024];
};

/* A nameless file that holds pattern_fill()'s bytes for @seed, flushed and in the page cache. */
int file_new(size_t size, uint64_t seed);
int file_reopen(int fd, int flags);
void file_evict(int fd);
void file_read(int fd, uint64_t offset, size_t size, void *dst);

/* These skip the test on a machine that lacks the thing. */
void need_direct(void);
void need_uring(void);

struct memory memory_new(struct pinned_pool *host, enum memory_kind kind, size_t size);
void memory_set(struct memory *memory, const void *bytes);
void memory_free(struct memory *memory);

/* A copy on the heap, which the caller frees. */
char *memory_get(const struct memory *memory);

/* The ranges hold what pread() gives, and every other byte is JUNK. */
void assert_loaded(const struct memory *memory, const struct pinned_io_range *ranges, size_t count);

struct pinned_io *batch_read(struct pinned_pool *host, const struct pinned_io_range *ranges,
			     size_t count, uint64_t flags, CUstream stream);
struct pinned_io *batch_write(struct pinned_pool *host, const struct pinned_io_range *ranges,
			      size_t count, uint64_t flags, CUstream stream);
struct pinned_io_status batch_status(struct pinned_io *io);

/* Waits for the batch and destroys it. pinned_last_error() is the batch's. */
struct outcome batch_end(struct pinned_io *io);

/* Reads the start of the file into all of @memory, checks it, and tells how it went. */
struct outcome load_checked(struct pinned_pool *host, int fd, struct memory *memory,
			    uint64_t flags);

#define assert_reason(result, text)                                                          \
	do {                                                                                 \
		struct outcome seen_ = (result);                                             \
		require(strstr(seen_.reason, text), "no \"%s\" in: %s", text, seen_.reason); \
	} while (0)

#endif
