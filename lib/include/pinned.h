/* SPDX-License-Identifier: MIT */
/*
 * libpinned: pinned host memory and cached device memory for CUDA.
 *
 * Calls return 0 or -errno, and pinned_last_error() explains a failure. All of
 * them are thread-safe, and none changes the caller's CUDA context. Option and
 * result structs start with their size, which the caller sets; NULL options
 * mean the defaults. A cudaStream_t or CUstream is a struct CUstream_st *.
 */
#ifndef PINNED_H
#define PINNED_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

#define PINNED_VERSION "0.1.0"

struct CUstream_st;
struct pinned_io;
struct pinned_pool;
struct pinned_private;
struct pinned_shared;

/* ---- Errors and logging ---- */

/* The version of the library that is running, such as "0.1.0". */
const char *pinned_version(void);

/* This thread's last failure as a sentence; valid until its next failure. */
const char *pinned_last_error(void);

enum pinned_log_level {
	PINNED_LOG_WARNING = 1,
	PINNED_LOG_INFO = 2,
};

typedef void (*pinned_log_fn)(enum pinned_log_level level, const char *message, void *arg);

/*
 * Takes over the process's messages. NULL restores the default: warnings go to
 * stderr. @fn may run on any thread, and must not reserve, trim or destroy a pool.
 */
void pinned_set_log(pinned_log_fn fn, void *arg);

/* ---- Pools ---- */

/* @settings is NULL or text such as "host_max:8G,node:1". It overrides PINNED_CONF. */
struct pinned_host_opts {
	size_t size;
	const char *settings;
};

struct pinned_device_opts {
	size_t size;
	const char *settings;
};

int pinned_host_pool_create(const struct pinned_host_opts *opts, struct pinned_pool **pool);
int pinned_device_pool_create(int device, const struct pinned_device_opts *opts,
			      struct pinned_pool **pool);

/*
 * Waits for the work that the pool knows of, then releases all its memory, live
 * blocks included. -EBUSY, with nothing lost, while it has shared regions or
 * transfers open, or while a graph capture keeps it from waiting. If the driver
 * refuses to release something, that is reported, but the pool is gone all the same.
 */
int pinned_pool_destroy(struct pinned_pool *pool);

#define PINNED_HOST (-1)

/* The process's own pool for a device or PINNED_HOST. Made at first use, never destroyed. */
int pinned_default_pool(int device, struct pinned_pool **pool);

/* Changes settings on a live pool: all of them, or none on error. */
int pinned_pool_set(struct pinned_pool *pool, const char *settings);

/* Writes one setting as text that pinned_pool_set() accepts. -ERANGE if @value is too short. */
int pinned_pool_get(struct pinned_pool *pool, const char *key, char *value, size_t size);

/* Lets the device @peer use all of a device pool's memory, present and future. */
int pinned_pool_grant(struct pinned_pool *pool, int peer);

/*
 * Called with no lock held as the last step before -ENOMEM, up to three times
 * per request. Return nonzero after freeing something to have it tried again.
 */
typedef int (*pinned_oom_fn)(struct pinned_pool *pool, size_t size, void *arg);

int pinned_pool_set_oom(struct pinned_pool *pool, pinned_oom_fn fn, void *arg);

/*
 * Called just after the pool has mapped a range of addresses, and just before it
 * unmaps one. No lock is held, but @fn must not call the pool. NULL removes it.
 */
typedef void (*pinned_map_fn)(struct pinned_pool *pool, void *ptr, size_t size, int mapped,
			      void *arg);

int pinned_pool_set_map_hook(struct pinned_pool *pool, pinned_map_fn fn, void *arg);

/* ---- Blocks ---- */

/*
 * Blocks are aligned to at least 256 bytes, and host blocks of 4 KiB or more to
 * 4 KiB. A size of 0 gives NULL, and freeing NULL does nothing. A foreign, interior
 * or repeated free is -EINVAL.
 *
 * A freed block is not reused before the work queued up to the free is done on
 * every stream named for it in pinned_alloc_async(), pinned_record_stream() or
 * pinned_free_async(). The exception is device memory, which the freeing stream
 * may have again at once. A block named on a capturing stream is kept until
 * the graph and its executables are destroyed.
 */
int pinned_alloc(struct pinned_pool *pool, size_t size, void **ptr);
int pinned_free(struct pinned_pool *pool, void *ptr);
int pinned_alloc_async(struct pinned_pool *pool, size_t size, struct CUstream_st *stream,
		       void **ptr);
int pinned_free_async(struct pinned_pool *pool, void *ptr, struct CUstream_st *stream);

/* The next four take any address inside a live block or a shared region of @pool. */

/* @stream uses the block, now or at any time until it is freed. */
int pinned_record_stream(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream);

/* The work queued on @stream so far uses the block; later work does not. */
int pinned_record_work(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream);

/*
 * Waits for the work noted by pinned_record_work(). -ETIMEDOUT if it is not
 * done in @timeout_ms; 0 only asks, and a negative value waits without limit.
 */
int pinned_wait(struct pinned_pool *pool, const void *ptr, int timeout_ms);

/* The block's start and requested size (either may be NULL), or -EINVAL. */
int pinned_find(struct pinned_pool *pool, const void *ptr, void **base, size_t *size);

struct pinned_block_info {
	size_t size;
	void *ptr;
	size_t requested_bytes;
	size_t allocated_bytes; /* may shrink; use only what was requested */
	struct CUstream_st *stream; /* that device memory was allocated on, or NULL */
	void *data; /* from pinned_block_set_data(), or NULL */
	uint8_t pending; /* freed, and waiting for a stream or a graph */
};

/* Describes the live block that starts at @ptr, usually without a lock. -ENOENT if none does. */
int pinned_block_query(struct pinned_pool *pool, const void *ptr, struct pinned_block_info *info);

/* Keeps one word of the caller's with the live block that holds @ptr, until it is freed. */
int pinned_block_set_data(struct pinned_pool *pool, const void *ptr, void *data);

/* Calls @fn for every live or pending block, in no order. @fn must not call the pool. */
typedef void (*pinned_block_fn)(const struct pinned_block_info *info, void *arg);

int pinned_pool_walk(struct pinned_pool *pool, pinned_block_fn fn, void *arg);

/* Hooks for PyTorch's CUDAPluggableAllocator, on the default pools. NULL on failure. */
void *pinned_torch_alloc(size_t size, int device, struct CUstream_st *stream);
void pinned_torch_free(void *ptr, size_t size, int device, struct CUstream_st *stream);

/* ---- Reserving and trimming ---- */

#define PINNED_BACKGROUND (1U << 0)

/* Grows the pool until it holds @size bytes in all. A blocking call joins a background one. */
int pinned_reserve(struct pinned_pool *pool, size_t size, unsigned int flags);

/* Stops a background reserve and releases idle memory until the pool holds @keep bytes. */
int pinned_trim(struct pinned_pool *pool, size_t keep);

/* ---- The program's own mappings ---- */

/*
 * Faults the absent pages of a range on many threads, huge and on the GPU's node,
 * so that cudaHostRegister() of it is quick. No byte changes and any memory policy
 * stands. Files on disks, devices and read-only mappings are left alone.
 */
int pinned_prefault(void *ptr, size_t size, const struct pinned_host_opts *opts);

/* ---- Statistics ---- */

enum pinned_backend {
	PINNED_BACKEND_NONE = 0, /* nothing has been obtained yet */
	PINNED_BACKEND_KMOD = 1,
	PINNED_BACKEND_HUGETLB = 2,
	PINNED_BACKEND_THP = 3,
	PINNED_BACKEND_PAGES = 4,
	PINNED_BACKEND_DRIVER = 5,
	PINNED_BACKEND_DEVICE_VMM = 6,
	PINNED_BACKEND_DEVICE_MALLOC = 7,
};

/* The backend's name as settings spell it, or NULL. */
const char *pinned_backend_name(enum pinned_backend backend);

/* What a pool wanted and had to do without. */
enum pinned_fallback {
	PINNED_FALLBACK_CUDA = 1 << 0, /* no driver: the memory is not registered */
	PINNED_FALLBACK_KMOD = 1 << 1, /* the module is absent, closed or exhausted */
	PINNED_FALLBACK_HUGETLB = 1 << 2, /* hugetlb pages exist but could not serve */
	PINNED_FALLBACK_HUGE = 1 << 3, /* some pages are small */
	PINNED_FALLBACK_NUMA = 1 << 4, /* not bound to, or not on, the wanted node */
	PINNED_FALLBACK_LOCK = 1 << 5, /* unregistered memory could not be locked */
	PINNED_FALLBACK_REGISTER = 1 << 6, /* the driver refused a registration */
	PINNED_FALLBACK_THREADS = 1 << 7, /* workers could not be started */
	PINNED_FALLBACK_VMM = 1 << 8, /* no virtual memory calls: cuMemAlloc is used */
	PINNED_FALLBACK_RELEASE = 1 << 9, /* the kernel kept pages that were trimmed */
};

/* Cause and remedy of one fallback, valid as long as the pool; NULL if it was not taken. */
const char *pinned_fallback_reason(struct pinned_pool *pool, enum pinned_fallback fallback);

struct pinned_stats {
	size_t size;

	uint64_t requested_bytes; /* live blocks, as asked for */
	uint64_t allocated_bytes; /* live blocks, as rounded */
	uint64_t pending_bytes; /* freed, and waiting for a stream or a graph */
	uint64_t reserved_bytes; /* all that the pool holds */
	uint64_t peak_requested_bytes;
	uint64_t peak_allocated_bytes;
	uint64_t peak_pending_bytes;
	uint64_t peak_reserved_bytes;
	uint64_t reserving_bytes; /* what a reserve in progress has still to get */
	uint64_t huge_bytes; /* reserved host memory that lies in huge pages */

	uint64_t allocs;
	uint64_t frees;
	uint64_t failures; /* allocations that ended in -ENOMEM */
	uint64_t remaps; /* times that idle pages were put behind a new address */
	uint64_t driver_calls; /* those that create, map, register or release memory */
	uint64_t fault_ns; /* wall time faulting host pages or creating device memory */
	uint64_t register_ns; /* wall time registering or mapping */

	/* What the latest growth really obtained. */
	uint64_t page_size;
	uint32_t backend; /* enum pinned_backend */
	int32_t node; /* -1: unknown or several */
	int32_t device; /* -1: none */
	uint32_t threads; /* prefault workers started */
	uint8_t registered; /* known to CUDA */
	uint8_t locked; /* cannot be swapped out */
	uint16_t fallbacks; /* every enum pinned_fallback taken so far */
	int32_t reserve_error; /* 0, or the -errno that ended the last reserve */
};

int pinned_pool_stats(struct pinned_pool *pool, struct pinned_stats *stats);
int pinned_pool_reset_peaks(struct pinned_pool *pool);

/* What the machine or GPU could still give, and has in all, within the pool's cap. */
int pinned_pool_memory(struct pinned_pool *pool, size_t *free_bytes, size_t *total_bytes);

/* Logs allocations and frees to a duplicate of @fd as RMM's CSV. -1 flushes and stops. */
int pinned_pool_trace(struct pinned_pool *pool, int fd);

/* ---- Private pools and graph capture ---- */

/* Others may borrow this private pool's free blocks when they run out. */
#define PINNED_LEND (1U << 0)

/*
 * A private pool keeps the blocks freed in it for itself. They are freed
 * through the parent @pool, and may outlive the last reference. Once a capture
 * has allocated in it, none of its memory is lent, trimmed or remapped until it
 * is released and its graphs are destroyed.
 */
int pinned_private_create(struct pinned_pool *pool, unsigned int flags,
			  struct pinned_private **priv);
int pinned_private_retain(struct pinned_private *priv);
int pinned_private_release(struct pinned_private *priv);
int pinned_private_set_flags(struct pinned_private *priv, unsigned int flags);

int pinned_private_alloc(struct pinned_private *priv, size_t size, struct CUstream_st *stream,
			 void **ptr);

/*
 * Sends pinned_alloc_async() on @stream to @priv. Called once @stream is
 * capturing, it does so for every stream that joins the capture too.
 */
int pinned_private_route(struct pinned_private *priv, struct CUstream_st *stream);
int pinned_private_unroute(struct pinned_private *priv, struct CUstream_st *stream);

/* Bytes in the private pool's live blocks, and those plus its idle ones. Either may be NULL. */
int pinned_private_usage(struct pinned_private *priv, size_t *allocated, size_t *reserved);

/*
 * Announce a capture to every pool of the process. In between, no pool fences a
 * whole context, which would invalidate the capture. Calls nest.
 */
void pinned_capture_begin(void);
void pinned_capture_end(void);

/* ---- Regions shared between processes ---- */

/* A zeroed region with a sealed file of its own, registered if @host uses CUDA. */
int pinned_shared_create(struct pinned_pool *host, size_t size, struct pinned_shared **shared);

/* A new close-on-exec descriptor for the region, which the caller closes. */
int pinned_shared_export(struct pinned_shared *shared, int *fd);

/* Maps an exported region; @fd stays the caller's. With a NULL @host, CUDA is not touched. */
int pinned_shared_import(struct pinned_pool *host, int fd, struct pinned_shared **shared);

#define PINNED_INTERLEAVE (1U << 1) /* spread a new region over the NUMA nodes */

#define PINNED_NAME_MAX 63 /* letters, digits, '_', '-' and '.'; the last two not first */
#define PINNED_LABEL_MAX 255 /* bytes of UTF-8, with no control characters */

struct pinned_shared_opts {
	size_t size;
	size_t record_bytes; /* no copy will cross a multiple of this; 0: as the creator said */
	uint32_t flags; /* PINNED_BACKGROUND, PINNED_INTERLEAVE */
	uint32_t mode; /* of a new region: 0600, or 0660 to admit the group; 0 means 0600 */
};

/*
 * Maps the region called @name, which keeps its contents until it is unlinked. If
 * there is none, a zeroed one is made, unless @size is 0 (-ENOENT). One of another
 * size is -EEXIST. A NULL @name makes a region that goes with its last holder.
 * With PINNED_BACKGROUND the call returns at once, and records can be copied meanwhile.
 */
int pinned_shared_open(struct pinned_pool *host, const char *name, size_t size,
		       const struct pinned_shared_opts *opts, struct pinned_shared **shared);

/* Removes the name. Those who have the region open keep its pages. */
int pinned_shared_unlink(struct pinned_pool *host, const char *name);

/* Has a range pinned before the rest, and waits for it. @timeout_ms is as for pinned_wait(). */
int pinned_shared_wait(struct pinned_shared *shared, size_t offset, size_t size, int timeout_ms);

struct pinned_shared_info {
	size_t size;
	size_t ready_bytes; /* pinned so far in this process */
	size_t record_bytes;
	size_t piece_bytes; /* a copy fails if it crosses a multiple of this */
	char label[PINNED_LABEL_MAX + 1]; /* empty until someone sets it */
	uint8_t created; /* by the call that gave this handle */
};

int pinned_shared_query(struct pinned_shared *shared, struct pinned_shared_info *info);

/* Replaces a named region's label for all who open it, at one stroke. NULL or "" removes it. */
int pinned_shared_set_label(struct pinned_shared *shared, const char *label);

/* The size is what was asked for. Create and import round it up to whole pages. */
void *pinned_shared_data(const struct pinned_shared *shared);
size_t pinned_shared_size(const struct pinned_shared *shared);

/*
 * Waits for recorded work, then unregisters and unmaps; the pages go with the last
 * holder. After any result but -EBUSY (a graph or capture is in the way) it is gone.
 */
int pinned_shared_close(struct pinned_shared *shared);

/* ---- Files ---- */

#define PINNED_IO_DIRECT (1U << 0) /* prefer O_DIRECT, cached or not */
#define PINNED_IO_BUFFERED (1U << 1) /* go through the page cache */
#define PINNED_IO_NO_URING (1U << 2) /* use pread and pwrite */
#define PINNED_IO_DURABLE (1U << 3) /* a write is done once it is on stable storage */
#define PINNED_IO_STREAM (1U << 4) /* run after the stream's earlier work, before its later */

/* Both block until done. The memory is host or device memory that nothing else is using. */
int pinned_read(struct pinned_pool *host, int fd, uint64_t offset, size_t size, void *dst);
int pinned_write(struct pinned_pool *host, int fd, uint64_t offset, size_t size, const void *src,
		 unsigned int flags);

struct pinned_io_range {
	int fd;
	uint64_t offset;
	size_t size;
	void *data;
};

struct pinned_io_opts {
	size_t size;
	struct CUstream_st *stream; /* with PINNED_IO_STREAM */
	uint64_t flags;
};

/*
 * @ranges, at most 2^24 of them, is copied. Descriptors and memory must stay valid
 * until the batch is done. A read past the end is -ENODATA, and a read that fails
 * or is cancelled leaves its destinations unspecified. A stream-ordered batch ends
 * only once its stream has passed it, and cannot be captured (-EOPNOTSUPP).
 */
int pinned_io_read(struct pinned_pool *host, const struct pinned_io_range *ranges, size_t count,
		   const struct pinned_io_opts *opts, struct pinned_io **io);
int pinned_io_write(struct pinned_pool *host, const struct pinned_io_range *ranges, size_t count,
		    const struct pinned_io_opts *opts, struct pinned_io **io);

/* The batch's result, with nothing left in flight, or -ETIMEDOUT as for pinned_wait(). */
int pinned_io_wait(struct pinned_io *io, int timeout_ms);

/* Asks the batch to stop. It then ends with -ECANCELED, unless it had finished. */
int pinned_io_cancel(struct pinned_io *io);

enum pinned_io_path {
	PINNED_IO_PATH_URING = 1 << 0,
	PINNED_IO_PATH_SYSCALL = 1 << 1, /* pread or pwrite */
	PINNED_IO_PATH_DIRECT = 1 << 2,
	PINNED_IO_PATH_BUFFERED = 1 << 3,
	PINNED_IO_PATH_FIXED = 1 << 4, /* io_uring's registered buffers */
	PINNED_IO_PATH_STAGED = 1 << 5,
};

struct pinned_io_status {
	size_t size;
	uint64_t done_bytes;
	uint64_t total_bytes;
	const char *reason; /* why these paths, with any fallback; valid as long as the batch */
	uint32_t paths; /* every enum pinned_io_path taken so far */
	uint32_t finished;
};

int pinned_io_query(struct pinned_io *io, struct pinned_io_status *status);

/* Cancels the batch if it is still running, waits for it and frees it. */
int pinned_io_destroy(struct pinned_io *io);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif /* PINNED_H */
