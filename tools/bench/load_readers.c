// SPDX-License-Identifier: MIT
/* The loader, and the readers that it is measured against. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "load.h"

#define MAX_THREADS 128

/* One pass over some work, in blocks that any number of threads take in turn. */
struct pass {
	const struct reader *reader;
	const struct work *work;
	size_t block;
	uint64_t start;
	atomic_size_t next;
	atomic_size_t bytes;
	atomic_uint threads;
	atomic_int error; /* an errno */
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
static void (*cufile_deregister)(void *handle);

static double rate_since(uint64_t start, size_t bytes)
{
	return (double)bytes * 1e9 / (double)(clock_ns() - start);
}

int read_with_loader(const struct reader *reader, const struct work *work, double *rate)
{
	struct pinned_io_opts opts = {
		.size = sizeof(opts),
		.stream = reader->ordered ? work->load->stream : NULL,
		.flags = reader->ordered ? PINNED_IO_STREAM : 0,
	};
	uint64_t start = clock_ns();
	struct pinned_io *io;
	int err = pinned_io_read(work->load->staging_pool, work->ranges, work->count, &opts, &io);

	if (err)
		return err;
	err = pinned_io_wait(io, -1);
	err = pinned_io_destroy(io) ?: err;
	*rate = rate_since(start, work->ranges[0].size * work->count);
	return err;
}

static void pass_start(struct pass *pass, const struct reader *reader, const struct work *work)
{
	*pass = (struct pass){ .reader = reader, .work = work, .start = clock_ns() };
	pass->block = MIN(reader->block, work->ranges[0].size);
}

static bool pass_next(struct pass *pass, struct pinned_io_range *block)
{
	size_t per_range = pass->work->ranges[0].size / pass->block, index = pass->next++;
	size_t skip = index % per_range * pass->block;

	if (pass->error || index / per_range >= pass->work->count ||
	    (index && clock_ns() - pass->start > pass->reader->limit_ns))
		return false;
	*block = pass->work->ranges[index / per_range];
	block->offset += skip;
	block->data = (char *)block->data + skip;
	block->size = pass->block;
	pass->bytes += pass->block;
	return true;
}

static int pass_end(const struct pass *pass, double *rate)
{
	int error = pass->error;

	*rate = rate_since(pass->start, pass->bytes);
	return error ? error_set(error, "reading failed: %s", strerror(error)) : 0;
}

static int pass_on_threads(const struct reader *reader, const struct work *work,
			   void *(*run)(void *), double *rate)
{
	pthread_t threads[MAX_THREADS];
	unsigned int started;
	struct pass pass;

	pass_start(&pass, reader, work);
	for (started = 0; started < reader->width; started++) {
		int error = pthread_create(&threads[started], NULL, run, &pass);

		if (error) {
			pass.error = error;
			break;
		}
	}
	while (started)
		pthread_join(threads[--started], NULL);
	return pass_end(&pass, rate);
}

static void block_read(struct pass *pass, void *memory, const struct pinned_io_range *block)
{
	ssize_t got = pread(pass->reader->source->fd, memory, block->size, (off_t)block->offset);

	if (got != (ssize_t)block->size)
		pass->error = got < 0 ? errno : ENODATA;
}

/* One thread, one pinned buffer: read a block, copy it, wait. */
int read_and_copy(const struct reader *reader, const struct work *work, double *rate)
{
	const struct load *load = work->load;
	struct pinned_io_range block;
	CUresult result = 0;
	struct pass pass;

	pass_start(&pass, reader, work);
	while (!result && pass_next(&pass, &block)) {
		block_read(&pass, load->scratch, &block);
		result = cuda.copy_to_device((uintptr_t)block.data, load->scratch, block.size,
					     load->stream);
		if (!result)
			result = cuda.stream_sync(load->stream);
	}
	return pass_end(&pass, rate) ?: cuda_check(result, "copying");
}

static void *pread_thread(void *arg)
{
	struct pass *pass = arg;
	char *memory = pass->work->load->scratch + pass->threads++ * pass->block;
	struct pinned_io_range block;

	while (pass_next(pass, &block))
		block_read(pass, memory, &block);
	return NULL;
}

int read_with_threads(const struct reader *reader, const struct work *work, double *rate)
{
	return pass_on_threads(reader, work, pread_thread, rate);
}

#if __has_include(<liburing.h>) && !defined(PINNED_NO_LIBURING)

#include <liburing.h>

static bool ring_refill(struct pass *pass, struct io_uring *ring, char *memory)
{
	struct pinned_io_range block;
	struct io_uring_sqe *sqe;

	if (!pass_next(pass, &block))
		return false;
	sqe = io_uring_get_sqe(ring);
	io_uring_prep_read(sqe, pass->reader->source->fd, memory, block.size, block.offset);
	io_uring_sqe_set_data(sqe, memory);
	return true;
}

int read_with_ring(const struct reader *reader, const struct work *work, double *rate)
{
	unsigned int flying = 0;
	struct io_uring_cqe *cqe;
	struct io_uring ring;
	struct pass pass;
	int err = io_uring_queue_init(reader->width, &ring, 0);

	if (err)
		return error_set(-err, "io_uring is refused: %s", strerror(-err));
	pass_start(&pass, reader, work);
	for (unsigned int i = 0; i < reader->width; i++)
		flying += ring_refill(&pass, &ring, work->load->scratch + i * pass.block);
	while (flying) {
		io_uring_submit_and_wait(&ring, 1);
		while (!io_uring_peek_cqe(&ring, &cqe)) {
			char *memory = io_uring_cqe_get_data(cqe);

			if (cqe->res != (int)pass.block)
				pass.error = cqe->res < 0 ? -cqe->res : ENODATA;
			io_uring_cqe_seen(&ring, cqe);
			flying -= !ring_refill(&pass, &ring, memory);
		}
	}
	err = pass_end(&pass, rate);
	io_uring_queue_exit(&ring);
	return err;
}

#else

int read_with_ring(const struct reader *reader, const struct work *work, double *rate)
{
	return error_set(ENOSYS, "io_uring was left out of this build");
}

#endif

void cufile_open(struct source *source)
{
	struct cufile_status (*handle_register)(void **handle, struct cufile_descriptor *file);
	struct cufile_descriptor file = { .type = 1, .fd = source->fd };
	void *library = dlopen("libcufile.so.0", RTLD_NOW), *handle;
	int error;

	handle_register = library ? dlsym(library, "cuFileHandleRegister") : NULL;
	cufile_deregister = library ? dlsym(library, "cuFileHandleDeregister") : NULL;
	cufile_read = library ? dlsym(library, "cuFileRead") : NULL;
	if (!handle_register || !cufile_deregister || !cufile_read) {
		snprintf(source->no_cufile, sizeof(source->no_cufile), "it is not installed");
		return;
	}
	/* The first call opens cuFile's driver. */
	error = handle_register(&handle, &file).error;
	if (error)
		snprintf(source->no_cufile, sizeof(source->no_cufile),
			 "it refuses the file with error %d", error);
	else
		source->cufile = handle;
}

void cufile_close(struct source *source)
{
	if (source->cufile)
		cufile_deregister(source->cufile);
}

static void *cufile_thread(void *arg)
{
	struct pass *pass = arg;
	struct pinned_io_range block;
	struct cuda_scope scope;

	if (cuda_enter(&scope, pass->work->load->gpu->ctx)) {
		pass->error = EIO;
		return NULL;
	}
	while (pass_next(pass, &block)) {
		if (cufile_read(pass->reader->source->cufile, block.data, block.size,
				(off_t)block.offset, 0) != (ssize_t)block.size)
			pass->error = EIO;
	}
	cuda_leave(&scope);
	return NULL;
}

int read_with_cufile(const struct reader *reader, const struct work *work, double *rate)
{
	return pass_on_threads(reader, work, cufile_thread, rate);
}
