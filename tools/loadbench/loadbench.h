/* SPDX-License-Identifier: MIT */
/* The loader's benchmark: what its contenders share. */
#ifndef LOADBENCH_H
#define LOADBENCH_H

#include "../cli/gpu.h"
#include "base/util.h"
#include "pinned.h"

/* Reads land here when a peer has no destination of its own. */
#define SCRATCH_SIZE (256 * MIB)

struct bench {
	struct gpu gpu;
	struct pinned_pool *host;
	char *device; /* as large as the file */
	char *scratch; /* pinned, and from another pool, so that @host holds only staging */
	size_t size;
	int fd;
	int direct_fd; /* -1 where O_DIRECT is refused */
	CUstream stream;
	void *cufile; /* its handles for the two, or NULL */
	void *cufile_direct;
};

/* @count ranges of equal size, each with its destination on the device. */
struct work {
	struct pinned_io_range *ranges;
	size_t count;
};

/* How a peer reads. It stops after @limit_ns, and its rate is that of what it had read. */
struct shape {
	unsigned int width; /* threads, or a ring's depth */
	size_t block; /* the most that one request asks for */
	uint64_t limit_ns;
	bool ring;
};

void bench_check(int err);

/* These return bytes per second. */
double peer_pread_copy(const struct bench *bench, const struct work *work, uint64_t limit_ns);
double peer_disk(const struct bench *bench, const struct work *work, int fd,
		 const struct shape *shape);
double peer_cufile(const struct bench *bench, const struct work *work, void *handle,
		   const struct shape *shape);

/* cuFile's handle for a file that still has a name. Prints why, if it gives NULL. */
void *cufile_open(int fd);

#endif
