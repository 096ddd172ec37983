// SPDX-License-Identifier: MIT
/* What the loader is measured against. */
#include <dlfcn.h>
#include <err.h>
#include <liburing.h>
#include <stdio.h>
#include <unistd.h>

#include "loadbench.h"

#define MAX_THREADS 128
#define COPY_BLOCK (16 * MIB)

/* One pass over some work, in blocks that any number of threads take in turn. */
struct pass {
	const struct bench *bench;
	const struct work *work;
	size_t block;
	uint64_t start;
	uint64_t deadline;
	atomic_size_t next;
	atomic_size_t bytes;
	atomic_uint threads;
	int fd;
	void *cufile;
};

/* As in cufile.h, which is not needed to build this. */
struct cufile_status {
	int error;
	int cuda_error;
};

struct cufile_descriptor {
	int type;
	union {
		int fd;
		void *handle;
	};
	const void *ops;
};

static ssize_t (*cufile_read)(void *handle, void *base, size_t size, off_t offset, off_t skip);

static void pass_start(struct pass *pass, const struct bench *bench, const struct work *work,
		       size_t block, uint64_t limit_ns)
{
	*pass = (struct pass){ .bench = bench, .work = work, .start = clock_ns() };
	pass->block = MIN(block, work->ranges[0].size);
	pass->deadline = pass->start + limit_ns;
}

static bool pass_next(struct pass *pass, struct pinned_io_range *block)
{
	size_t per_range = pass->work->ranges[0].size / pass->block, index = pass->next++;
	size_t skip = index % per_range * pass->block;

	if (index / per_range >= pass->work->count || clock_ns() > pass->deadline)
		return false;
	*block = pass->work->ranges[index / per_range];
	block->offset += skip;
	block->data = (char *)block->data + skip;
	block->size = pass->block;
	pass->bytes += pass->block;
	return true;
}

static double pass_rate(const struct pass *pass)
{
	return (double)pass->bytes * 1e9 / (double)(clock_ns() - pass->start);
}

static void pass_run_threads(struct pass *pass, unsigned int count, void *(*fn)(void *))
{
	pthread_t threads[MAX_THREADS];

	for (unsigned int i = 0; i < count; i++) {
		if (pthread_create(&threads[i], NULL, fn, pass))
			errx(1, "cannot start %u threads", count);
	}
	for (unsigned int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
}

static void block_read(int fd, void *memory, const struct pinned_io_range *block)
{
	if (pread(fd, memory, block->size, (off_t)block->offset) != (ssize_t)block->size)
		err(1, "pread");
}

/* One thread, one pinned buffer: read a block, copy it, wait. */
double peer_pread_copy(const struct bench *bench, const struct work *work, uint64_t limit_ns)
{
	struct pinned_io_range block;
	struct pass pass;

	pass_start(&pass, bench, work, COPY_BLOCK, limit_ns);
	while (pass_next(&pass, &block)) {
		block_read(bench->fd, bench->scratch, &block);
		bench_check(cuda_check(cuda.copy_to_device((uintptr_t)block.data, bench->scratch,
							   block.size, bench->stream),
				       "copying"));
		bench_check(cuda_check(cuda.stream_sync(bench->stream), "waiting"));
	}
	return pass_rate(&pass);
}

static void *disk_thread(void *arg)
{
	struct pass *pass = arg;
	char *memory = pass->bench->scratch + pass->threads++ * pass->block;
	struct pinned_io_range block;

	while (pass_next(pass, &block))
		block_read(pass->fd, memory, &block);
	return NULL;
}

static bool ring_refill(struct pass *pass, struct io_uring *ring, char *memory)
{
	struct pinned_io_range block;
	struct io_uring_sqe *sqe;

	if (!pass_next(pass, &block))
		return false;
	sqe = io_uring_get_sqe(ring);
	io_uring_prep_read(sqe, pass->fd, memory, block.size, block.offset);
	io_uring_sqe_set_data(sqe, memory);
	return true;
}

/* Reads nothing where io_uring is refused, so that another shape is the best. */
static void disk_ring(struct pass *pass, unsigned int depth)
{
	unsigned int flying = 0;
	struct io_uring_cqe *cqe;
	struct io_uring ring;

	if (io_uring_queue_init(depth, &ring, 0))
		return;
	for (unsigned int i = 0; i < depth; i++)
		flying += ring_refill(pass, &ring, pass->bench->scratch + i * pass->block);
	while (flying) {
		io_uring_submit_and_wait(&ring, 1);
		while (!io_uring_peek_cqe(&ring, &cqe)) {
			char *memory = io_uring_cqe_get_data(cqe);

			if (cqe->res != (int)pass->block)
				errx(1, "a read through io_uring gave %d", cqe->res);
			io_uring_cqe_seen(&ring, cqe);
			flying -= !ring_refill(pass, &ring, memory);
		}
	}
	io_uring_queue_exit(&ring);
}

/* Into pinned memory and no further: what the disk, or the page cache, can do. */
double peer_disk(const struct bench *bench, const struct work *work, int fd,
		 const struct shape *shape)
{
	struct pass pass;

	pass_start(&pass, bench, work, shape->block, shape->limit_ns);
	pass.fd = fd;
	if (shape->ring)
		disk_ring(&pass, shape->width);
	else
		pass_run_threads(&pass, shape->width, disk_thread);
	return pass_rate(&pass);
}

void *cufile_open(int fd)
{
	struct cufile_status (*handle_register)(void **handle, struct cufile_descriptor *file);
	struct cufile_descriptor file = { .type = 1, .fd = fd };
	void *library = dlopen("libcufile.so.0", RTLD_NOW), *handle;
	int error;

	handle_register = library ? dlsym(library, "cuFileHandleRegister") : NULL;
	cufile_read = library ? dlsym(library, "cuFileRead") : NULL;
	if (!handle_register || !cufile_read) {
		puts("cuFile is not installed");
		return NULL;
	}
	/* The first call opens cuFile's driver. */
	error = handle_register(&handle, &file).error;
	if (error)
		printf("cuFile refuses the file with error %d; see cufile.log\n", error);
	return error ? NULL : handle;
}

static void *cufile_thread(void *arg)
{
	struct pass *pass = arg;
	struct pinned_io_range block;
	struct cuda_scope scope;

	bench_check(cuda_enter(&scope, pass->bench->gpu.ctx));
	while (pass_next(pass, &block)) {
		if (cufile_read(pass->cufile, block.data, block.size, (off_t)block.offset, 0) !=
		    (ssize_t)block.size)
			pass->bytes -= block.size;
	}
	cuda_leave(&scope);
	return NULL;
}

/* 0 if cuFile does not work. */
double peer_cufile(const struct bench *bench, const struct work *work, void *handle,
		   const struct shape *shape)
{
	struct pass pass;

	if (!handle)
		return 0;
	pass_start(&pass, bench, work, shape->block, shape->limit_ns);
	pass.cufile = handle;
	pass_run_threads(&pass, shape->width, cufile_thread);
	return pass_rate(&pass);
}
