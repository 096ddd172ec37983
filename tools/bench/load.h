/* SPDX-License-Identifier: MIT */
/* What the files of the section "load" share. */
#ifndef PINNED_BENCH_LOAD_H
#define PINNED_BENCH_LOAD_H

#include "base/util.h"
#include "cli/gpu.h"
#include "pinned.h"

#define RECORD_SIZE (16 * KIB)
/* The file is written and checked in chunks, and its size is a multiple of theirs. */
#define CHUNK_SIZE (64 * MIB)
#define SCRATCH_SIZE (256 * MIB)

/* The file, opened either through the page cache or with O_DIRECT. */
struct source {
	int fd; /* -1 if it cannot be opened so */
	void *cufile; /* cuFile's handle, or NULL */
	char no_cufile[64]; /* and then, why */
};

/* A file of known contents, and the memory into which it is read. */
struct load {
	const struct gpu *gpu;
	size_t size;
	struct source cached, direct;
	CUstream stream;
	void *staging_pool, *scratch_pool, *device_pool;
	char *scratch; /* pinned, for the peers and for checking */
	char *device; /* as large as the file */
};

/* @count ranges of equal size, whose destinations lie side by side from @load->device. */
struct work {
	const struct load *load;
	struct pinned_io_range *ranges;
	size_t count;
};

/* One way to read. A peer stops after @limit_ns, and its rate is that of what it had read. */
struct reader {
	const char *name;
	int (*read)(const struct reader *reader, const struct work *work, double *rate);
	const struct source *source;
	unsigned int width; /* threads, or a ring's depth */
	size_t block; /* the most that one request asks for */
	uint64_t limit_ns;
	bool ordered; /* for libpinned: in stream order */
};

/* load_file.c. The file has no name, and @load is to be closed even after an error. */
int load_open(struct load *load, const struct gpu *gpu, const char *folder, size_t size);
void load_close(struct load *load);
int work_wipe(const struct work *work);
int work_verify(const struct work *work);

/* load_readers.c. Rates are in bytes a second. */
int read_with_loader(const struct reader *reader, const struct work *work, double *rate);
int read_and_copy(const struct reader *reader, const struct work *work, double *rate);
int read_with_cufile(const struct reader *reader, const struct work *work, double *rate);

/* Into pinned memory and no further: what the disk, or the page cache, can do. */
int read_with_threads(const struct reader *reader, const struct work *work, double *rate);
int read_with_ring(const struct reader *reader, const struct work *work, double *rate);

/* The file must still have its name. */
void cufile_open(struct source *source);
void cufile_close(struct source *source);

#endif
