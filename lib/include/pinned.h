/* SPDX-License-Identifier: MIT */
/* The comments in this file are libpinned's reference. Doxygen makes the man pages from them. */

/**
 * @defgroup libpinned pinned host memory and cached device memory for CUDA
 *
 * A *pool* gets memory from the system in large amounts, and hands it out as *blocks*. A host pool
 * holds pinned memory: host memory that is locked in place and registered with CUDA, so that a GPU
 * can copy it directly. A device pool holds the memory of one GPU. The same calls serve both.
 *
 * A block is *live* from its allocation to its free. It is then *pending* for as long as a GPU or
 * a forked child may still use it. After that its memory is *idle*, and is kept for later blocks.
 *
 * Link with `-lpinned`, or take the flags from `pkg-config --cflags --libs libpinned`. The CUDA
 * driver is opened at run time. Without it a host pool still works, and ignores stream arguments.
 *
 * @code
 * #include <pinned.h>
 * #include <stdio.h>
 * #include <string.h>
 *
 * int main(void)
 * {
 *     struct pinned_pool *pool;
 *     void *block;
 *
 *     if (pinned_default_pool(PINNED_HOST, &pool) ||
 *         pinned_alloc(pool, 1 << 20, &block)) {
 *         puts(pinned_last_error());
 *         return 1;
 *     }
 *     memset(block, 1, 1 << 20);
 *     return pinned_free(pool, block) != 0;
 * }
 * @endcode
 *
 * @par Return values
 * A call that returns `int` gives 0 on success, and a negative error number on failure.
 * pinned_last_error() then explains the failure. Each call lists its own errors, and any call may
 * also give one of these:
 * - `-EINVAL`: A required pointer is NULL, a flag is unknown, or a struct's `size` field is under
 *   8 or over 4096. Or CUDA rejected a stream or a context.
 * - `-E2BIG`: An options struct sets a field that this version of the library does not know.
 * - `-EPERM`: The object was inherited through fork().
 * - `-ENOMEM`: The process is out of ordinary memory, or the driver is out of its own.
 * - `-ENODEV`: CUDA is needed, but is absent or has shut down.
 * - `-EOPNOTSUPP`: The driver or the GPU lacks a feature that is needed.
 * - `-EIO`: CUDA failed in some other way, for example after a kernel's illegal access.
 * - The error of a system call that the library cannot do without, such as `-EMFILE`.
 *
 * @par Threads and streams
 * Every call is thread-safe, but do not destroy an object while another thread uses it. No call
 * changes the caller's CUDA context. Pass a `cudaStream_t` or a `CUstream` wherever a call takes a
 * `struct CUstream_st *`. You may destroy the stream as soon as the call has returned.
 *
 * @par Structs
 * Structs of options and of results start with a `size` field. Set it to the `sizeof` of the struct
 * before the call. Later versions only add fields at the end, so a program runs with any later
 * library. An option that is left zero takes its default, and a NULL pointer to options means all
 * the defaults.
 *
 * @par Fork
 * A child shares inherited blocks with its parent, as it does those of cudaHostAlloc(). It sees the
 * parent's later writes. A block that the parent frees stays pending until each child that
 * inherited it has exited or called exec. On an inherited pool, the calls that free, record, trim
 * or destroy do nothing, and the others fail with `-EPERM`. The child may create pools of its own,
 * but if the parent had used CUDA, their memory is not registered. Shared regions stay usable.
 *
 * @par Exit and reset
 * You need not destroy pools before exit. Once CUDA is shutting down, the library makes no more
 * calls to it and frees succeed, so destructors of static objects may free blocks.
 *
 * The default pools go on working after cudaDeviceReset(). Other pools and shared regions end with
 * the context, as CUDA's own do, but you may still destroy or close them.
 *
 * @par Environment
 * `PINNED_CONF` holds default settings, in the form that pinned_pool_set() takes. It is read each
 * time a pool is created, except in set-user-ID and set-group-ID programs.
 */
#ifndef PINNED_H
#define PINNED_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

/**
 * The version of this header. pinned_version() gives that of the library.
 * @ingroup libpinned-messages
 */
#define PINNED_VERSION "0.2.0"

struct CUstream_st; /* a CUDA stream */
struct pinned_io; /* a batch of file transfers */
struct pinned_pool; /* a host pool or a device pool */
struct pinned_private; /* a private pool */
struct pinned_shared; /* a shared region */

/**
 * @defgroup libpinned-messages error messages, logging and the version
 *
 * A call that fails leaves an error message for its thread. What does not fail a call, but is worth
 * knowing, goes to the log.
 * @{
 */

/**
 * Get the version of the library that is running.
 *
 * @return A static string such as "0.2.0".
 */
const char *pinned_version(void);

/**
 * Explain the calling thread's last failed call.
 *
 * The text is a sentence, with a remedy if there is one. Its wording may change between versions,
 * so a program should act on the error number instead.
 *
 * @return A string that is valid until this thread's next failure, or until the thread ends. It is
 * never NULL, and is empty before the first failure.
 */
const char *pinned_last_error(void);

/** How much a log message matters. */
enum pinned_log_level {
	/** A pool had to settle for less than it wanted, or a background reserve failed. */
	PINNED_LOG_WARNING = 1,
	/** Something usual, such as that the kernel module is not loaded. */
	PINNED_LOG_INFO = 2,
};

/**
 * A function that receives log messages.
 *
 * `message` has no final newline, and is valid only during the call. The function may run on any
 * thread, including the library's own, and on several at once. It must not reserve, trim or destroy
 * a pool.
 */
typedef void (*pinned_log_fn)(enum pinned_log_level level, const char *message, void *arg);

/**
 * Send the log messages of the whole process to a function.
 *
 * `fn` is called with `arg` for each message. A NULL `fn` restores the default, which prints each
 * distinct warning once to standard error, and prints nothing else. Another thread may still be
 * inside the previous function when this call returns.
 */
void pinned_set_log(pinned_log_fn fn, void *arg);

/** @} */

/**
 * @defgroup libpinned-pools create, configure and destroy pools
 *
 * Most programs need only the default pools. Create a pool to give it settings or a lifetime of its
 * own.
 * @{
 */

/** Options for a new host pool. */
struct pinned_host_opts {
	size_t size; /**< The size of this struct. */
	/** NULL, or text as for pinned_pool_set(). It overrides `PINNED_CONF`, key by key. */
	const char *settings;
};

/** Options for a new device pool. */
struct pinned_device_opts {
	size_t size; /**< The size of this struct. */
	const char *settings; /**< As for a host pool. */
};

/**
 * Create an empty pool of pinned host memory.
 *
 * Stores the new pool in `*pool`, or NULL on failure. `opts` may be NULL. The pool opens the CUDA
 * driver when it first needs it, or at once if the settings say `cuda:require`.
 *
 * @retval -EINVAL A setting is unknown, is out of range or conflicts with another.
 * @retval -E2BIG The settings are longer than 4096 bytes.
 * @retval -ENODEV The settings say `cuda:require`, and there is no driver or no such device.
 * @retval -EMFILE The process has 256 pools already.
 */
int pinned_host_pool_create(const struct pinned_host_opts *opts, struct pinned_pool **pool);

/**
 * Create an empty pool of the memory of one GPU.
 *
 * `device` is the GPU's CUDA device number, and the pool works in that device's primary context.
 * `opts`, `pool` and the errors are as for pinned_host_pool_create().
 *
 * @retval -ENODEV There is no driver or no such device, or the settings say `cuda:off`.
 */
int pinned_device_pool_create(int device, const struct pinned_device_opts *opts,
			      struct pinned_pool **pool);

/**
 * Destroy a pool and release all its memory.
 *
 * First waits for the GPU, if any of the memory may be in use. Live blocks and private pools go
 * with the pool, but forked children keep what they inherited. A NULL `pool` does nothing.
 *
 * After either error below, the pool is still usable. If CUDA fails while the memory is being
 * released, that error is returned, but the pool is gone.
 *
 * @retval -EBUSY The pool has shared regions or file batches open, or the wait failed.
 * @retval -EINVAL It is a default pool.
 */
int pinned_pool_destroy(struct pinned_pool *pool);

/** Stands for the host in pinned_default_pool(). */
#define PINNED_HOST (-1)

/**
 * Get the process's default pool for the host or for a GPU.
 *
 * `device` is a CUDA device number or `PINNED_HOST`. Stores the pool in `*pool`. It is created at
 * first use, which can fail as creating any pool can, and is never destroyed. A forked child gets
 * new default pools.
 */
int pinned_default_pool(int device, struct pinned_pool **pool);

/**
 * Change the settings of a pool.
 *
 * `settings` is a list of `key:value` pairs with commas between them, such as `host_max:8G,node:1`.
 * Letter case and spaces do not matter. Write a size like 512M, 0.5G or 2GiB; all are powers of
 * 1024. On an error, no setting changes.
 *
 * These are the keys. The first value of each is its default, and Documentation/settings.md in the
 * source has the details.
 * - `backend`: Where host pages come from: `auto`, `kmod`, `hugetlb`, `thp`, `pages` or `driver`.
 *   pinned_backend_name() describes them.
 * - `copy`: Whether large copies of ordinary memory use several threads: `on` (where cores are
 *   idle), `always` or `off`. It is for the whole process, and counts only in `PINNED_CONF`.
 * - `cuda`: Whether host memory is registered with CUDA: `auto` (if there is a driver), `require`
 *   or `off`.
 * - `device`: The GPU that a host pool registers its memory with: `auto`, or 0 to 63.
 * - `huge`: Whether to use huge pages: `prefer`, `require` or `off`.
 * - `numa`: Whether to place pages on one NUMA node: `prefer`, `require` or `off`.
 * - `node`: Which node that is: `auto` (the GPU's), or a number.
 * - `threads`: How many threads fault pages in and move file data: `auto`, or 1 to 256.
 * - `host_max`, `device_max`: The pool's *cap*, the most that it may hold: `none`, or a size.
 * - `max_wait_ms`: How long an allocation that is out of memory waits for pending blocks: 10000, or
 *   0 to 86400000.
 * - `device_backend`: Where device memory comes from: `auto`, `vmm` or `malloc`. Legacy CUDA IPC
 *   needs `malloc`.
 * - `reuse`: Which streams may get the device memory that a stream has freed. With `any`, all may,
 *   once that stream's work is done. With `stream`, only that stream may, until the pool has waited
 *   for all work in the context.
 * - `region_dir`: Where named regions are kept: `auto`, or the full path of a folder on tmpfs or
 *   hugetlbfs.
 *
 * After a change of `backend`, `huge`, `numa` or `node`, later blocks come from new memory.
 * A change of `threads` applies from the next growth.
 * Lowering the cap trims the pool, but live blocks may keep it above the cap until they are freed.
 *
 * @retval -EINVAL A key is unknown, a value is out of range, two settings conflict, or the node has
 * no memory.
 * @retval -E2BIG The text is longer than 4096 bytes.
 * @retval -EBUSY The pool has been used, and the change is to a host pool's `cuda` or `device`, or
 * to a device pool's `device_backend`.
 * @retval -ENODEV The settings say `cuda:require`, and there is no driver or no such device.
 */
int pinned_pool_set(struct pinned_pool *pool, const char *settings);

/**
 * Read one setting of a pool.
 *
 * Writes the value of `key` to the buffer `value`, which has `size` bytes, as text that
 * pinned_pool_set() accepts. This is what was asked for; pinned_pool_stats() tells what the pool
 * really got.
 *
 * @retval -EINVAL The key is unknown.
 * @retval -ERANGE The buffer is too short.
 */
int pinned_pool_get(struct pinned_pool *pool, const char *key, char *value, size_t size);

/**
 * Let another GPU read and write a device pool's memory.
 *
 * `peer` is that GPU's CUDA device number. The grant covers all the pool's memory, present and
 * future, and cannot be withdrawn. It is harmless to repeat it, or to name the pool's own device.
 * When a stream of the peer uses a block, call pinned_record_stream() as for any other stream.
 *
 * @retval -EINVAL `pool` is a host pool.
 * @retval -ENODEV There is no such device.
 * @retval -EOPNOTSUPP The peer cannot reach the pool's device.
 */
int pinned_pool_grant(struct pinned_pool *pool, int peer);

/**
 * A function that frees memory when a pool has run out.
 *
 * It is the last thing tried before an allocation of `size` bytes fails with `-ENOMEM`. It runs on
 * the allocating thread with no lock held, so it may free blocks and trim pools. It runs at most
 * three times for one allocation, and never for an allocation on a stream that is being captured.
 *
 * @return Nonzero to have the allocation tried again, or 0 to let it fail.
 */
typedef int (*pinned_oom_fn)(struct pinned_pool *pool, size_t size, void *arg);

/**
 * Set the function that a pool calls when it runs out of memory.
 *
 * `fn` is called with `arg`. A NULL `fn` removes the function.
 */
int pinned_pool_set_oom(struct pinned_pool *pool, pinned_oom_fn fn, void *arg);

/**
 * A function that is told when a pool maps or unmaps addresses.
 *
 * It is called with `mapped` set to 1 just after the pool has mapped `size` bytes at `ptr`, and
 * with 0 just before the pool unmaps them. It may run on any thread. No lock is held, but it must
 * not call the pool.
 */
typedef void (*pinned_map_fn)(struct pinned_pool *pool, void *ptr, size_t size, int mapped,
			      void *arg);

/**
 * Follow the ranges of addresses that a pool maps and unmaps.
 *
 * `fn` is called with `arg` for each range from now on. Memory that the pool already holds is not
 * reported, and neither are shared regions. All other blocks lie in reported ranges. One page can
 * be mapped in several ranges. Unmapping need not mirror mapping: one call can cover ranges that
 * adjoin, or only a part of a range.
 *
 * A NULL `fn` removes the function, but another thread may still be inside it when this call
 * returns.
 */
int pinned_pool_set_map_hook(struct pinned_pool *pool, pinned_map_fn fn, void *arg);

/** @} */

/**
 * @defgroup libpinned-blocks allocate and free blocks, and use them on streams
 *
 * pinned_alloc() and pinned_free() stand in for cudaHostAlloc() and cudaFreeHost(), or for
 * cudaMalloc() and cudaFree(). You may free a block straight after queueing a copy from it.
 *
 * For a free that never waits, name the streams that use the block, with pinned_alloc_async(),
 * pinned_free_async(), pinned_record_stream() or pinned_record_work(). If you name one, name them
 * all. The pool then does not reuse the block until the work that was queued on those streams
 * before the free is done.
 *
 * There is one exception: the stream that frees device memory may get it again at once, since that
 * stream's work runs in order.
 *
 * If you name a stream while it is being captured into a CUDA graph, the block is kept until the
 * graph and the executable graphs made from it are destroyed.
 * @{
 */

/**
 * Allocate a block.
 *
 * Stores the address of `size` bytes in `*ptr`, or NULL if `size` is 0 or the call fails. The
 * block's contents are unspecified. Host blocks are aligned to 256 bytes, or to 4096 if they are at
 * least that large. Device blocks are aligned to 512 bytes.
 *
 * When memory is short, the call first takes over idle memory, then waits up to the setting
 * `max_wait_ms` for pending blocks, and last calls the function given to pinned_pool_set_oom().
 *
 * @retval -ENOMEM The block would exceed the pool's cap, a cgroup's limit or the available memory,
 * or `size` is 64 TiB or more. Or `huge:require` or `numa:require` could not be met.
 * @retval -EINVAL The settings say `numa:require`, and the node is outside the process's cpuset.
 * @retval -ENOENT The settings say `backend:kmod`, and the kernel module is not loaded.
 * @retval -EACCES The settings say `backend:kmod`, and this user may not use the module.
 * @retval -ENODEV The settings say `backend:driver`, and no driver can allocate host memory.
 */
int pinned_alloc(struct pinned_pool *pool, size_t size, void **ptr);

/**
 * Return a block to its pool.
 *
 * If no stream has been named for the block, it is not reused until all the GPU work queued so far
 * is done. The pool holds such blocks back, and the call that makes them 32 MiB or 256 blocks waits
 * for that work, as cudaFreeHost() and cudaFree() always do. Under a cap, 1/64 of the cap is
 * enough. Work in a context from cuCtxCreate() is covered only if that context is current, and each
 * such call then waits.
 *
 * Any thread may free a block, with any of the three calls, however it was allocated. A NULL `ptr`
 * does nothing. If the call fails, the block stays live.
 *
 * @retval -EINVAL `ptr` is not the start of a live block of `pool`. This catches a second free of a
 * block, unless its address has been handed out again.
 */
int pinned_free(struct pinned_pool *pool, void *ptr);

/**
 * Free a block that nothing uses any more.
 *
 * You promise that no forked child uses the block, and no GPU work but that of the streams which
 * you have named for it. The call never waits, and the memory can be reused as soon as those
 * streams allow. `ptr` and the errors are as for pinned_free().
 */
int pinned_free_idle(struct pinned_pool *pool, void *ptr);

/**
 * Allocate a block that a stream will use.
 *
 * `stream` may use the block until it is freed. `size`, `ptr` and the errors are as for
 * pinned_alloc().
 *
 * The CPU may use a host block at once. A device block is ready only for work queued on `stream`,
 * because earlier work on that stream may still be using the memory. Before another stream uses the
 * block, make it wait for an event recorded on `stream`.
 */
int pinned_alloc_async(struct pinned_pool *pool, size_t size, struct CUstream_st *stream,
		       void **ptr);

/**
 * Free a block that a stream may still be using.
 *
 * The work queued on `stream` so far may go on using the block, and the call does not wait for it.
 * `ptr` and the errors are as for pinned_free().
 */
int pinned_free_async(struct pinned_pool *pool, void *ptr, struct CUstream_st *stream);

/**
 * Say that a stream uses a block, now or at any time until it is freed.
 *
 * `ptr` is any address inside a live block or a shared region of `pool`; NULL does nothing. The
 * block is not reused before the work queued on `stream` up to the free is done.
 *
 * The pool touches a stream only during a call that passes it. If no call passes `stream` after the
 * free, the block stays pending until the pool next waits for the whole GPU. pinned_record_work()
 * avoids that.
 *
 * @retval -EINVAL `ptr` is not inside a live block or a shared region of `pool`.
 */
int pinned_record_stream(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream);

/**
 * Say that the work queued on a stream so far uses a block, and later work does not.
 *
 * Call it after queueing the work. It records an event on `stream` at once, so the block can be
 * reused sooner than after pinned_record_stream(). `ptr` and the errors are as for that call.
 */
int pinned_record_work(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream);

/**
 * Say that the work queued on a stream so far uses a block that someone else will free.
 *
 * This is pinned_record_work() for a framework that sees only some of a block's uses. It does not
 * count as naming `stream`, so it can only add to what the free waits for. `ptr` and the errors are
 * as for pinned_record_stream().
 */
int pinned_record_borrowed(struct pinned_pool *pool, const void *ptr, struct CUstream_st *stream);

/**
 * Wait for the work that pinned_record_work() or pinned_record_borrowed() noted for a block.
 *
 * Afterwards the CPU may read or refill the block. `ptr` is as for pinned_record_stream(). The call
 * waits up to `timeout_ms` milliseconds: 0 only checks, and a negative value waits without limit.
 * Work that was noted during a graph capture counts as running until the graph and its executable
 * graphs are destroyed.
 *
 * @retval -ETIMEDOUT The work is not done yet.
 * @retval -EIO The work failed.
 * @retval -EINVAL `ptr` is not inside a live block or a shared region of `pool`.
 */
int pinned_wait(struct pinned_pool *pool, const void *ptr, int timeout_ms);

/** @} */

/**
 * @defgroup libpinned-lookup find, describe and list blocks
 *
 * With these calls, a framework's allocator can answer questions about its memory without keeping a
 * table of its own.
 * @{
 */

/**
 * Find the block that holds an address.
 *
 * `ptr` is any address inside a live block or a shared region of `pool`. Stores the block's start
 * in `*base`, and the size that was asked for in `*size`. Either pointer may be NULL.
 *
 * @retval -EINVAL `ptr` is not inside a live block or a shared region of `pool`.
 */
int pinned_find(struct pinned_pool *pool, const void *ptr, void **base, size_t *size);

/** The description of one block. */
struct pinned_block_info {
	size_t size; /**< The size of this struct. */
	void *ptr; /**< The start of the block. */
	size_t requested_bytes; /**< The size that was asked for. Use no more than this. */
	/** The size with rounding and with any room to grow, which the pool may take back. */
	size_t allocated_bytes;
	/** The stream that a device block was allocated on, or NULL. NULL for a host block. */
	struct CUstream_st *stream;
	void *data; /**< The value given to pinned_block_set_data(), or NULL. */
	uint8_t pending; /**< 1 if the block is freed, but a GPU or a child may still use it. */
	uint8_t inherited; /**< 1 if the process has forked since the block was allocated. */
};

/**
 * Describe the live block that starts at an address.
 *
 * Fills in `info` for the block at `ptr`. No other thread may free that block during the call. The
 * call usually takes no lock: it needs one only if freeing the block would.
 *
 * @retval -ENOENT No live block of `pool` starts at `ptr`.
 */
int pinned_block_query(struct pinned_pool *pool, const void *ptr, struct pinned_block_info *info);

/**
 * Keep a pointer of your own with a block.
 *
 * `ptr` is any address inside a live block. `data` stays with the block until it is freed, and
 * pinned_block_query() gives it back. Every new block starts with NULL. Freeing a block that was
 * given data is slower, because it takes the pool's lock.
 *
 * @retval -EINVAL `ptr` is not inside a live block of `pool`.
 */
int pinned_block_set_data(struct pinned_pool *pool, const void *ptr, void *data);

/**
 * A function that is shown one block.
 *
 * `info` is valid only during the call. The pool's lock is held, so the function must not call the
 * pool.
 */
typedef void (*pinned_block_fn)(const struct pinned_block_info *info, void *arg);

/**
 * List the blocks of a pool.
 *
 * Calls `fn` with `arg` for every live block, pending block and shared region, in no fixed order.
 */
int pinned_pool_walk(struct pinned_pool *pool, pinned_block_fn fn, void *arg);

/** @} */

/**
 * @defgroup libpinned-torch hooks for PyTorch's pluggable allocator
 *
 * These calls have the signatures that `torch.cuda.memory.CUDAPluggableAllocator` expects. That
 * interface does not pass on `Tensor.record_stream`, so a freed block waits for all streams, and
 * a free may wait as cudaFree() does. `pinned.torch.install(device=True)` in Python is faster.
 * @{
 */

/**
 * Allocate a block from a GPU's default pool.
 *
 * This is pinned_alloc() of `size` bytes in the default pool of `device`. If `stream` is being
 * captured, the block is kept for as long as the graph.
 *
 * @return The block, or NULL if `size` is 0 or the call fails. After a failure, pinned_last_error()
 * has the cause.
 */
void *pinned_torch_alloc(size_t size, int device, struct CUstream_st *stream);

/**
 * Free a block from pinned_torch_alloc().
 *
 * This is pinned_free() of `ptr` in the default pool of `device`. `stream` is as above, and `size`
 * is ignored.
 */
void pinned_torch_free(void *ptr, size_t size, int device, struct CUstream_st *stream);

/** @} */

/**
 * @defgroup libpinned-reserve get memory ready ahead of need, and give it back
 *
 * A pool grows when an allocation needs it to, and keeps the memory of freed blocks. Growing is the
 * slow part, so these calls let you choose when it happens.
 * @{
 */

/** Makes pinned_reserve() or pinned_shared_open() return early, and finish on other threads. */
#define PINNED_BACKGROUND (1U << 0)

/**
 * Grow a pool ahead of need.
 *
 * Grows the pool until it holds `size` bytes in all, live blocks included. `flags` is 0 or
 * `PINNED_BACKGROUND`.
 *
 * With 0, the call blocks. If a reserve is already in progress, the call helps with it and waits
 * for it. If the call started the reserve itself and fails, it gives back what it had gained.
 *
 * With `PINNED_BACKGROUND`, the call returns as soon as it has checked the request, and the pool
 * serves allocations while it grows. In pinned_pool_stats(), `reserving_bytes` shows the progress
 * and `reserve_error` the outcome. A failure is also logged as a warning.
 *
 * The errors are those of pinned_alloc(), and these:
 *
 * @retval -ENOMEM `size` exceeds the pool's cap, a cgroup's limit or the available memory, or is
 * 64 TiB or more.
 * @retval -ECANCELED The process began to exit during a blocking reserve.
 * @retval -EAGAIN No thread could be started for a background reserve.
 */
int pinned_reserve(struct pinned_pool *pool, size_t size, unsigned int flags);

/**
 * Give a pool's idle memory back to the system.
 *
 * Stops a background reserve, then releases idle memory until the pool holds `keep` bytes. The pool
 * may be left with more, which is not an error: live and pending blocks stay, and so does the whole
 * of any host mapping that holds one.
 *
 * The call waits for the GPU if pinned_free() has held blocks back. The driver also waits for
 * running kernels when host memory is unregistered.
 */
int pinned_trim(struct pinned_pool *pool, size_t keep);

/**
 * Make memory that you mapped yourself quick to register with CUDA.
 *
 * On a fresh mapping, cudaHostRegister() spends most of its time faulting the pages in, one by one.
 * This call does that beforehand, on many threads, for the pages that hold the `size` bytes at
 * `ptr`. It registers nothing, and its threads end before it returns.
 *
 * It acts on writable memory that is anonymous, or is a file of tmpfs, hugetlbfs or memfd_create().
 * It skips files on disks, devices and read-only mappings. It changes no byte, even while others
 * write to the memory, and no file's timestamps.
 *
 * Pages that exist stay where they are. From Linux 6.1, each 2 MiB that has no page yet becomes a
 * huge page, unless the mapping has `MADV_NOHUGEPAGE` or is interleaved across NUMA nodes. A
 * private mapping that the range covers whole is given `MADV_HUGEPAGE` for this, and keeps it.
 *
 * New pages follow the memory policy of the mapping or of the calling thread. If there is none,
 * they go to the GPU's node, and no policy is left behind. On a machine with several nodes, the
 * call starts the driver to find that node, but creates no context.
 *
 * `opts` is NULL, or as for pinned_host_pool_create(). The settings that have an effect are
 * `threads`, `node`, `device`, `numa:off`, `huge:off`, `backend:pages` and `cuda:off`. The call
 * never fails for lack of huge pages or of the node.
 *
 * After a failure some pages may have been faulted in, and you can still register the memory.
 *
 * @retval -EINVAL A part of the range is not mapped, or the settings are wrong.
 * @retval -ENOMEM The new pages would exceed a cgroup's limit or the available memory, the file
 * system is full, or the file is shorter than its mapping.
 * @retval -EOPNOTSUPP The kernel is older than Linux 5.14.
 */
int pinned_prefault(void *ptr, size_t size, const struct pinned_host_opts *opts);

/** @} */

/**
 * @defgroup libpinned-stats see what a pool holds and does
 *
 * These calls tell how much memory a pool has, what kind it got, and why it got no better.
 * @{
 */

/** Where a pool's memory comes from. Each description starts with the name that settings use. */
enum pinned_backend {
	PINNED_BACKEND_NONE = 0, /**< `none`: The pool has not got any memory yet. */
	PINNED_BACKEND_KMOD = 1, /**< `kmod`: The zeroed pages that the kernel module keeps. */
	PINNED_BACKEND_HUGETLB = 2, /**< `hugetlb`: The system's reserved huge pages. */
	PINNED_BACKEND_THP = 3, /**< `thp`: Transparent huge pages. */
	PINNED_BACKEND_PAGES = 4, /**< `pages`: Ordinary small pages. */
	PINNED_BACKEND_DRIVER = 5, /**< `driver`: Host memory that CUDA allocates. */
	PINNED_BACKEND_DEVICE_VMM = 6, /**< `vmm`: GPU memory from CUDA's virtual memory calls. */
	PINNED_BACKEND_DEVICE_MALLOC = 7, /**< `malloc`: GPU memory from cuMemAlloc(). */
};

/**
 * Get the name of a backend, as settings spell it.
 *
 * @return A static string, or NULL if `backend` is unknown.
 */
const char *pinned_backend_name(enum pinned_backend backend);

/**
 * What a pool wanted and had to do without.
 *
 * A pool that cannot have what it prefers carries on with the next best thing. This is called a
 * *fallback*. The pool logs it once, and sets its bit in the `fallbacks` of pinned_pool_stats().
 */
enum pinned_fallback {
	/** There is no CUDA driver, so the memory is not registered. */
	PINNED_FALLBACK_CUDA = 1 << 0,
	/** The kernel module is not loaded, this user may not use it, or it is out of pages. */
	PINNED_FALLBACK_KMOD = 1 << 1,
	/** The system has hugetlb pages, but they could not be used. */
	PINNED_FALLBACK_HUGETLB = 1 << 2,
	/** Some pages are small. */
	PINNED_FALLBACK_HUGE = 1 << 3,
	/** Memory could not be bound to the wanted NUMA node, or does not lie on it. */
	PINNED_FALLBACK_NUMA = 1 << 4,
	/** Memory that is not registered could not be locked, so it may be swapped out. */
	PINNED_FALLBACK_LOCK = 1 << 5,
	/** The driver refused to register memory. */
	PINNED_FALLBACK_REGISTER = 1 << 6,
	/** Worker threads could not be started. */
	PINNED_FALLBACK_THREADS = 1 << 7,
	/** The GPU lacks CUDA's virtual memory calls, so cuMemAlloc() is used. */
	PINNED_FALLBACK_VMM = 1 << 8,
	/**
	 * The kernel kept pages that a trim released, as gVisor does. They still count in
	 * `reserved_bytes`, and are used when the pool next grows.
	 */
	PINNED_FALLBACK_RELEASE = 1 << 9,
};

/**
 * Get the cause of one fallback, and its remedy.
 *
 * @return A string that is valid as long as the pool. NULL if the pool has not taken `fallback`, if
 * that is not a single bit, or if `pool` is NULL or was inherited through fork().
 */
const char *pinned_fallback_reason(struct pinned_pool *pool, enum pinned_fallback fallback);

/**
 * The statistics of a pool.
 *
 * `page_size`, `backend`, `node`, `registered` and `locked` describe the memory that the pool got
 * when it last grew.
 */
struct pinned_stats {
	size_t size; /**< The size of this struct. */

	uint64_t requested_bytes; /**< Live blocks, at the sizes that were asked for. */
	uint64_t allocated_bytes; /**< Live blocks, at the sizes that they were given. */
	uint64_t pending_bytes; /**< Freed blocks that a GPU or a forked child may still use. */
	uint64_t reserved_bytes; /**< All the memory that the pool holds. */
	uint64_t peak_requested_bytes; /**< The highest `requested_bytes` so far. */
	uint64_t peak_allocated_bytes; /**< The highest `allocated_bytes` so far. */
	uint64_t peak_pending_bytes; /**< The highest `pending_bytes` so far. */
	uint64_t peak_reserved_bytes; /**< The highest `reserved_bytes` so far. */
	uint64_t reserving_bytes; /**< What a reserve in progress has still to get. */
	uint64_t huge_bytes; /**< How much of a host pool's memory is in huge pages. */

	uint64_t allocs; /**< How many blocks have been allocated. */
	uint64_t frees; /**< How many blocks have been freed. */
	uint64_t failures; /**< How many allocations have failed with `-ENOMEM`. */
	uint64_t remaps; /**< How often idle pages were mapped at a new address to form a block. */
	uint64_t driver_calls; /**< CUDA calls to create, map, register or release memory. */
	uint64_t fault_ns; /**< Wall time spent faulting host pages in or creating device memory. */
	uint64_t register_ns; /**< Wall time spent registering or mapping memory. */

	uint64_t page_size; /**< The size of a page, in bytes. */
	uint32_t backend; /**< Where the memory came from: an `enum pinned_backend`. */
	int32_t node; /**< The memory's NUMA node, or -1 if it is unknown or there are several. */
	int32_t device; /**< The CUDA device that the pool uses, or -1 if none. */
	uint32_t threads; /**< How many threads have been started to fault pages in. */
	uint8_t registered; /**< 1 if CUDA knows the memory. */
	uint8_t locked; /**< 1 if the memory cannot be swapped out. */
	uint16_t fallbacks; /**< The bits of every `enum pinned_fallback` taken so far. */
	int32_t reserve_error; /**< 0, or the negative error number that ended the last reserve. */
	uint64_t in_graph; /**< 1 if a CUDA graph that may use the memory still exists. */
};

/**
 * Get the statistics of a pool.
 *
 * Fills in `stats`, and never waits for a stream. The current figures are exact if no other call on
 * the pool is running. The peaks are approximate if several threads allocate.
 */
int pinned_pool_stats(struct pinned_pool *pool, struct pinned_stats *stats);

/** Lower each peak in a pool's statistics to the current figure. */
int pinned_pool_reset_peaks(struct pinned_pool *pool);

/**
 * Ask how much more memory a pool could get.
 *
 * Stores in `*free_bytes` what the machine or the GPU could still give, and in `*total_bytes` what
 * it has in all. Both are limited by the pool's cap. Either pointer may be NULL.
 */
int pinned_pool_memory(struct pinned_pool *pool, size_t *free_bytes, size_t *total_bytes);

/**
 * Log a pool's allocations and frees to a file.
 *
 * Writes a header line to a duplicate of `fd`, and from then on a row for each allocation, failed
 * allocation and free. Another call replaces the descriptor, and an `fd` of -1 stops the log. The
 * format is the CSV of RMM, the RAPIDS Memory Manager, with times in UTC. `pinned replay` reads it.
 *
 * @verbatim
   Thread,Time,Action,Pointer,Size,Stream
   4711,09:30:00.000125,allocate,0x7f2a40000000,1048576,0x0
   @endverbatim
 *
 * Each row takes a system call. That slows the pool, but a crash loses no row.
 *
 * If the header cannot be written, this call returns the error of write(), such as `-ENOSPC` or
 * `-EPIPE`. If a row cannot be written, no more rows are, and the call that stops the log returns
 * the error. No allocation fails because of it, and no signal is raised.
 *
 * @retval -EBADF `fd` is not open for writing.
 * @retval -EMFILE The process is out of descriptors.
 */
int pinned_pool_trace(struct pinned_pool *pool, int fd);

/** @} */

/**
 * @defgroup libpinned-graphs private pools and CUDA graph capture
 *
 * A *private pool* takes memory from a parent pool, and keeps the blocks that are freed in it for
 * its own later allocations. Free its blocks through the parent, with pinned_free() or
 * pinned_free_async(). Its idle memory goes back to the parent when the parent is trimmed or runs
 * out.
 *
 * That changes once a graph capture has allocated in the private pool. From then on none of its
 * memory is lent, trimmed or mapped elsewhere, until the private pool is released and its graphs
 * are destroyed. Later captures on the same stream reuse the device blocks that earlier ones freed,
 * so graphs that share a private pool must not run at the same time.
 *
 * @code
 * struct pinned_private *priv;
 * struct pinned_pool *gpu;
 * cudaStream_t stream;
 * cudaGraph_t graph;
 * void *scratch;
 *
 * if (cudaStreamCreate(&stream) || pinned_default_pool(0, &gpu) ||
 *     pinned_private_create(gpu, 0, &priv))
 *     return 1;
 *
 * cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
 * if (pinned_private_alloc(priv, 4096, stream, &scratch))
 *     return 1;
 * cudaMemsetAsync(scratch, 0, 4096, stream);
 * pinned_free_async(gpu, scratch, stream);
 * if (cudaStreamEndCapture(stream, &graph))
 *     return 1;
 *
 * // Instantiate and launch the graph here.
 * cudaGraphDestroy(graph);
 * pinned_private_release(priv);
 * @endcode
 * @{
 */

/** Lets other allocations borrow a private pool's idle memory when they run out. */
#define PINNED_LEND (1U << 0)

/**
 * Create a private pool.
 *
 * `pool` is the parent, and `flags` is 0 or `PINNED_LEND`. Stores the private pool in `*priv`, with
 * one reference, which pinned_private_release() drops.
 */
int pinned_private_create(struct pinned_pool *pool, unsigned int flags,
			  struct pinned_private **priv);

/** Add a reference to a private pool. */
int pinned_private_retain(struct pinned_private *priv);

/**
 * Drop a reference to a private pool.
 *
 * Dropping the last one undoes every pinned_private_route(), and `priv` must not be used again. Its
 * live blocks stay valid. A NULL `priv` does nothing.
 */
int pinned_private_release(struct pinned_private *priv);

/**
 * Replace the flags of a private pool.
 *
 * `flags` is 0 or `PINNED_LEND`.
 */
int pinned_private_set_flags(struct pinned_private *priv, unsigned int flags);

/**
 * Allocate a block in a private pool.
 *
 * `size`, `stream`, `ptr` and the errors are as for pinned_alloc_async().
 */
int pinned_private_alloc(struct pinned_private *priv, size_t size, struct CUstream_st *stream,
			 void **ptr);

/**
 * Send a stream's allocations to a private pool.
 *
 * From now on, pinned_alloc_async() on the parent pool and `stream` allocates in `priv`. If
 * `stream` is already being captured, the same goes for every stream that joins the capture.
 *
 * @retval -EBUSY The stream is routed to another private pool of the same parent.
 */
int pinned_private_route(struct pinned_private *priv, struct CUstream_st *stream);

/**
 * Stop sending a stream's allocations to a private pool.
 *
 * @retval -EINVAL `stream` is not routed to `priv`.
 */
int pinned_private_unroute(struct pinned_private *priv, struct CUstream_st *stream);

/**
 * Ask how much memory a private pool holds.
 *
 * Stores the bytes in its live blocks in `*allocated`, and those plus its idle bytes in
 * `*reserved`. Either pointer may be NULL.
 */
int pinned_private_usage(struct pinned_private *priv, size_t *allocated, size_t *reserved);

/**
 * Do nothing.
 *
 * No call of the library disturbs a graph capture, so it need not be told when one begins.
 */
void pinned_capture_begin(void);

/** Do nothing, as pinned_capture_begin() does. */
void pinned_capture_end(void);

/** @} */

/**
 * @defgroup libpinned-regions share pinned memory between processes
 *
 * A *shared region* is pinned memory that several processes can map. There are two ways to share
 * one:
 * - By descriptor: one process calls pinned_shared_create() and pinned_shared_export(), and another
 *   calls pinned_shared_import(). A forked child needs no descriptor, and uses an inherited region
 *   as it is.
 * - By name: every process calls pinned_shared_open(). A *named region* keeps its contents after
 *   they have all exited, until it is unlinked or the host restarts.
 *
 * The argument `host` is a host pool. The region counts towards that pool's cap and statistics, and
 * is registered if the pool uses CUDA. A device pool gives `-EINVAL`.
 *
 * @code
 * struct pinned_shared_opts opts = { .size = sizeof(opts), .record_bytes = 3 << 20,
 *                                    .flags = PINNED_BACKGROUND };
 * struct pinned_shared_info info = { .size = sizeof(info) };
 * struct pinned_shared *region;
 * struct pinned_pool *host;
 *
 * if (pinned_default_pool(PINNED_HOST, &host) ||
 *     pinned_shared_open(host, "example-c", 24 << 20, &opts, &region) ||
 *     pinned_shared_query(region, &info))
 *     return 1;
 * if (strcmp(info.label, "model-x") != 0) {
 *     strcpy(pinned_shared_data(region), "the first record");
 *     pinned_shared_set_label(region, "model-x");
 * }
 * return pinned_shared_wait(region, 0, 3 << 20, -1) || pinned_shared_close(region) ||
 *        pinned_shared_unlink(host, "example-c");
 * @endcode
 * @{
 */

/**
 * Create a region to share by descriptor.
 *
 * The region is zeroed, and has `size` bytes rounded up to whole pages, normally of 2 MiB. It lies
 * in a file of its own, which is sealed against resizing. Stores the region in `*shared`, or NULL
 * on failure.
 *
 * @retval -EINVAL `size` is 0.
 * @retval -ENOMEM The region would exceed the pool's cap or the available memory, or `size` is
 * 64 TiB or more.
 * @retval -EOPNOTSUPP The settings say `backend:driver`, whose memory cannot be shared.
 * @retval -EMFILE The process is out of descriptors.
 */
int pinned_shared_create(struct pinned_pool *host, size_t size, struct pinned_shared **shared);

/**
 * Get a descriptor with which another process can import a region.
 *
 * Stores a new close-on-exec descriptor in `*fd`. Send it to the other process, for example with
 * `SCM_RIGHTS` (see unix(7)), and close it. Whoever holds it can read and change every byte of the
 * region, but nothing else of the pool.
 *
 * @retval -EOPNOTSUPP The region has a name. Open it by that name instead.
 * @retval -EMFILE The process is out of descriptors.
 */
int pinned_shared_export(struct pinned_shared *shared, int *fd);

/**
 * Map a region that another process has exported.
 *
 * Stores the region in `*shared`, or NULL on failure. `fd` is still yours to close. `host` may be
 * NULL: the region is then only mapped, and CUDA is not touched.
 *
 * @retval -EBADF `fd` is not open.
 * @retval -EINVAL `fd` did not come from pinned_shared_export().
 * @retval -ENOMEM The region would exceed the pool's cap or the available memory.
 * @retval -EMFILE The process is out of descriptors.
 */
int pinned_shared_import(struct pinned_pool *host, int fd, struct pinned_shared **shared);

/** Spreads a new region over the allowed NUMA nodes, a huge page at a time. */
#define PINNED_INTERLEAVE (1U << 1)

/**
 * The most characters in a region's name.
 *
 * A name is not empty. It consists of ASCII letters, digits, underscores, hyphens and dots, and
 * does not start with a hyphen or a dot.
 */
#define PINNED_NAME_MAX 63

/** The most bytes in a region's label, which is UTF-8 with no control characters. */
#define PINNED_LABEL_MAX 255

/** Options for pinned_shared_open(). */
struct pinned_shared_opts {
	size_t size; /**< The size of this struct. */
	/**
	 * The size of a *record*: you promise that no copy to or from a GPU crosses a multiple of
	 * it. The region is then registered in pieces of about 64 MiB that hold whole records.
	 * 0 takes the value that the region's creator gave. If that was 0 too, the region is
	 * registered in one piece.
	 */
	size_t record_bytes;
	uint32_t flags; /**< 0, or any of `PINNED_BACKGROUND` and `PINNED_INTERLEAVE`. */
	/**
	 * Who may open a new region: 0600 for its owner alone, or 0660 for the creator's group too.
	 * 0 means 0600. To open another user's region, a member of the group must give 0660 here or
	 * ask for a size of 0, unless the region is root's.
	 */
	uint32_t mode;
};

/**
 * Open a named region, and create it if there is none.
 *
 * Maps the region called `name`, and stores it in `*shared`, or NULL on failure. If there is no
 * such region, one of `size` zeroed bytes is created. With a `size` of 0, the call opens an
 * existing region of any size, and creates none. `opts` may be NULL. A NULL `name` creates a region
 * with these options but no name, which lasts as long as some process holds it.
 *
 * The settings of `host` say on which NUMA node a new region lies, and where named regions are
 * kept. By default that is in the kernel module, or in `/dev/shm` if there is no module.
 *
 * With `PINNED_BACKGROUND`, the call returns before the region is pinned. You can copy records at
 * once, though more slowly until they are pinned. Call pinned_shared_wait() for a range before a
 * kernel or a graph uses it.
 *
 * @retval -ENOENT There is no such region, and `size` is 0.
 * @retval -EEXIST The region exists with another size.
 * @retval -EACCES The region belongs to another user.
 * @retval -EBADMSG The name leads to a link, to some other file or to a damaged region.
 * @retval -EPROTONOSUPPORT The region is stored in the format of a later version.
 * @retval -ENOMEM The region would exceed the pool's cap, the available memory, the room in its
 * folder, or the module's reserve or quota. If memory runs out during pinning in the background,
 * pinned_shared_wait() reports it. A named region that could not be pinned still exists.
 * @retval -EINVAL The name or an option is bad, or the folder is not on tmpfs or hugetlbfs.
 * @retval -ENOTDIR The folder does not exist.
 * @retval -ENODEV The settings say `backend:kmod`, and the module is not loaded.
 * @retval -EOPNOTSUPP The settings say `backend:driver`, whose memory cannot be shared.
 */
int pinned_shared_open(struct pinned_pool *host, const char *name, size_t size,
		       const struct pinned_shared_opts *opts, struct pinned_shared **shared);

/**
 * Remove a named region.
 *
 * Removes `name` from the place where the settings of `host` keep regions. Processes that have the
 * region open can go on using it, and its pages are freed when the last one closes it. A bad name
 * or folder gives the same errors as in pinned_shared_open().
 *
 * @retval -ENOENT There is no such region.
 * @retval -EACCES The region belongs to another user.
 */
int pinned_shared_unlink(struct pinned_pool *host, const char *name);

/**
 * Wait until a part of a region is pinned.
 *
 * The `size` bytes at `offset` are pinned ahead of the rest of the region. The call waits up to
 * `timeout_ms` milliseconds: 0 does not wait, and a negative value waits without limit.
 *
 * @retval -ETIMEDOUT The range is not pinned yet.
 * @retval -EINVAL The range goes past the end of the region.
 * @retval -ENOMEM Memory ran out while the region was being pinned.
 * @retval -EPERM The region was opened by the parent of this forked process.
 */
int pinned_shared_wait(struct pinned_shared *shared, size_t offset, size_t size, int timeout_ms);

/** The description of a shared region. */
struct pinned_shared_info {
	size_t size; /**< The size of this struct. */
	size_t ready_bytes; /**< How much of the region this process has pinned so far. */
	size_t record_bytes; /**< The size of a record, or 0 if the region has none. */
	/** The size of each registered piece. A GPU copy fails if it crosses a multiple of this. */
	size_t piece_bytes;
	char label[PINNED_LABEL_MAX + 1]; /**< The label, which is empty until someone sets it. */
	uint8_t created; /**< 1 if the call that gave you this handle created the region. */
};

/**
 * Describe a region.
 *
 * Fills in `info`. The region need not have a name.
 */
int pinned_shared_query(struct pinned_shared *shared, struct pinned_shared_info *info);

/**
 * Set the label of a named region.
 *
 * The label is a short text that every process can read with pinned_shared_query(), for example to
 * learn what the region holds. A NULL or empty `label` clears it. Readers see either the old label
 * or the new one, even if the writer is killed.
 *
 * @retval -EINVAL The label is longer than `PINNED_LABEL_MAX`, is not UTF-8, or has a control
 * character.
 * @retval -EOPNOTSUPP The region has no name.
 * @retval -EBUSY Another process was stopped while it was setting the label.
 */
int pinned_shared_set_label(struct pinned_shared *shared, const char *label);

/**
 * Get the address of a region.
 *
 * @return Its address in this process, or NULL if `shared` is NULL.
 */
void *pinned_shared_data(const struct pinned_shared *shared);

/**
 * Get the size of a region.
 *
 * @return Its size in bytes, or 0 if `shared` is NULL. After pinned_shared_open() this is the size
 * that the creator asked for. After pinned_shared_create() or pinned_shared_import() it is rounded
 * up to whole pages.
 */
size_t pinned_shared_size(const struct pinned_shared *shared);

/**
 * Close a region in this process.
 *
 * Waits for the work noted with pinned_record_work() and the calls like it, then unregisters
 * and unmaps the region. The pages are freed once no process has a mapping or a descriptor of it,
 * and it has no name. A NULL `shared` does nothing.
 *
 * @retval -EBUSY A graph still uses the region, which stays open. After any other result, it is
 * closed.
 */
int pinned_shared_close(struct pinned_shared *shared);

/** @} */

/**
 * @defgroup libpinned-copies copy between ordinary memory and a GPU at the link's speed
 * @{
 */

/**
 * Copy `size` bytes from `src` to `dst`, as cudaMemcpyAsync() does with `cudaMemcpyDefault`.
 *
 * A large copy between ordinary memory and a GPU is made by several threads, through a ring of
 * pinned memory that the library keeps. Every other copy goes to the driver. No pool is needed.
 *
 * The copy takes its place in the order of `stream`. Ordinary memory is yours again on return: a
 * source has been read, and a destination has been filled. For pinned and device memory, wait for
 * the stream. A NULL `stream` is the legacy default stream of the thread's context or, if it has
 * none, of the GPU that holds the memory.
 *
 * @retval -EINVAL A pointer is NULL, or the driver refuses the copy. Nothing has been written.
 * @retval -ENODEV There is no GPU.
 * @retval -EIO The driver reports another error, which may be one of earlier work.
 */
int pinned_copy(void *dst, const void *src, size_t size, struct CUstream_st *stream);

/** @} */

/**
 * @defgroup libpinned-files move bytes between files and memory
 *
 * pinned_read() and pinned_write() move one range of a file, and block until it is done. For device
 * memory they first wait, as cudaMemcpy() does, for the default stream and the blocking streams.
 * pinned_io_read() and pinned_io_write() move a *batch* of ranges in the background.
 *
 * The memory is device memory or any host memory, at any alignment. Nothing else may use it during
 * the transfer. The bytes arrive in any order, so after a transfer has failed or been cancelled,
 * the contents of its whole destination are unspecified. Descriptors keep their position and flags.
 *
 * The argument `host` is a host pool. It supplies the worker threads, and the *staging* buffers for
 * bytes that cannot go straight between the file and the memory.
 *
 * @code
 * static char header[100], record[16384];
 * int fd = open("data.bin", O_RDONLY);
 * struct pinned_io_range ranges[] = {
 *     { .fd = fd, .offset = 0, .size = sizeof(header), .data = header },
 *     { .fd = fd, .offset = 70001, .size = sizeof(record), .data = record },
 * };
 * struct pinned_pool *host;
 * struct pinned_io *io;
 * int err;
 *
 * if (pinned_default_pool(PINNED_HOST, &host) || pinned_io_read(host, ranges, 2, NULL, &io))
 *     return 1;
 * // Other work goes here.
 * err = pinned_io_wait(io, -1);
 * pinned_io_destroy(io);
 * return err != 0;
 * @endcode
 * @{
 */

/** Use `O_DIRECT` where it is allowed, even if the file is in the page cache. */
#define PINNED_IO_DIRECT (1U << 0)

/** Go through the page cache. With neither this nor `PINNED_IO_DIRECT`, the library chooses. */
#define PINNED_IO_BUFFERED (1U << 1)

/** Use pread() and pwrite() instead of io_uring. */
#define PINNED_IO_NO_URING (1U << 2)

/** End a write with fdatasync(), so that it is done only once it is on stable storage. */
#define PINNED_IO_DURABLE (1U << 3)

/**
 * Run a batch after the earlier work of a stream, and before its later work.
 *
 * Starting such a batch can block, as launching a kernel can. It is done only once the stream has
 * got past it, even if it was cancelled. The stream also goes on after a batch that failed, so
 * check the batch's result before you trust the results of later kernels.
 */
#define PINNED_IO_STREAM (1U << 4)

/**
 * Read a range of a file into memory.
 *
 * Copies the `size` bytes at `offset` in the file `fd` to `dst`. It returns 0 only once every byte
 * has arrived. An error of the system, such as `-EIO`, is passed on, and pinned_last_error() then
 * has the offset at which it happened.
 *
 * @retval -ENODATA The range goes past the end of the file, or the file was truncated.
 * @retval -EBADF `fd` is not open for reading.
 * @retval -EISDIR `fd` is a directory.
 * @retval -ESPIPE `fd` is a pipe or a socket.
 * @retval -EINVAL The range overflows, or goes past the end of its device allocation. Or `host` is
 * a device pool.
 * @retval -E2BIG `size` is over 64 TiB.
 * @retval -ENOMEM The pool has no room for a staging buffer.
 */
int pinned_read(struct pinned_pool *host, int fd, uint64_t offset, size_t size, void *dst);

/**
 * Write memory to a range of a file.
 *
 * Copies `size` bytes from `src` to `offset` in the file `fd`. It returns 0 only once every byte is
 * written. `flags` is 0, or any of `PINNED_IO_DIRECT`, `PINNED_IO_BUFFERED`, `PINNED_IO_NO_URING`
 * and `PINNED_IO_DURABLE`. It fails as pinned_read() does, with errors of the system such as
 * `-ENOSPC`, and with these:
 *
 * @retval -EBADF `fd` is not open for writing.
 * @retval -EINVAL `fd` has `O_APPEND`. Or `flags` has `PINNED_IO_STREAM`, or both
 * `PINNED_IO_DIRECT` and `PINNED_IO_BUFFERED`.
 */
int pinned_write(struct pinned_pool *host, int fd, uint64_t offset, size_t size, const void *src,
		 unsigned int flags);

/**
 * In place of a descriptor: host memory stands in for the file, and an offset is an address.
 *
 * This is for a file that is held in a buffer. The addresses must be valid, as for memcpy().
 */
#define PINNED_IO_MEMORY (-0x4d454d)

/** One transfer of a batch. */
struct pinned_io_range {
	int fd; /**< The file. */
	uint64_t offset; /**< Where in the file the range starts. */
	size_t size; /**< How many bytes to move. */
	void *data; /**< The memory to read into, or to write from. */
};

/** Options for a batch. */
struct pinned_io_opts {
	size_t size; /**< The size of this struct. */
	struct CUstream_st *stream; /**< The stream for `PINNED_IO_STREAM`, and otherwise NULL. */
	uint64_t flags; /**< 0, or any of the flags of pinned_write() and `PINNED_IO_STREAM`. */
	/**
	 * NULL, or an array with an element for each range, which must stay valid until the batch
	 * is done. After a success it holds the ranges' CRC-32, as zlib and zip compute it.
	 */
	uint32_t *crc32;
};

/**
 * Start reading a batch of ranges in the background.
 *
 * Checks the `count` entries of `ranges`, and starts them all, or none if one is bad. Stores the
 * batch in `*io`, or NULL on failure. `opts` may be NULL. Get the result with pinned_io_wait(), and
 * free the batch with pinned_io_destroy().
 *
 * The array is copied, but the descriptors and the memory must stay valid until the batch is done.
 * The ranges run in any order, so their destinations must not overlap.
 *
 * Each range can fail as pinned_read() does. This call returns the errors that it can foresee, and
 * pinned_io_wait() returns the others.
 *
 * @retval -E2BIG The batch has more than 16,777,216 ranges, or more than 64 TiB.
 * @retval -EINVAL The options have a stream without `PINNED_IO_STREAM`, both `PINNED_IO_DIRECT` and
 * `PINNED_IO_BUFFERED`, or `PINNED_IO_DURABLE` for a read.
 * @retval -EOPNOTSUPP The stream is being captured, and a batch cannot be part of a graph.
 * @retval -ELIBACC The options ask for checksums, and zlib is not installed.
 */
int pinned_io_read(struct pinned_pool *host, const struct pinned_io_range *ranges, size_t count,
		   const struct pinned_io_opts *opts, struct pinned_io **io);

/**
 * Start writing a batch of ranges in the background.
 *
 * `ranges`, `count`, `opts`, `io` and the errors are as for pinned_io_read(), but each range is
 * written as by pinned_write().
 */
int pinned_io_write(struct pinned_pool *host, const struct pinned_io_range *ranges, size_t count,
		    const struct pinned_io_opts *opts, struct pinned_io **io);

/**
 * Wait for a batch, and get its result.
 *
 * Waits up to `timeout_ms` milliseconds: 0 only checks, and a negative value waits without limit.
 * Once no transfer of the batch is running any more, returns 0 or the error that ended the batch.
 *
 * @retval -ETIMEDOUT The batch is still running.
 * @retval -ECANCELED The batch was cancelled before it had finished.
 */
int pinned_io_wait(struct pinned_io *io, int timeout_ms);

/**
 * Ask a batch to stop, without waiting for it.
 *
 * Its result is then `-ECANCELED`, unless it had finished already.
 */
int pinned_io_cancel(struct pinned_io *io);

/** The ways in which a batch can move bytes. */
enum pinned_io_path {
	PINNED_IO_PATH_URING = 1 << 0, /**< With io_uring. */
	PINNED_IO_PATH_SYSCALL = 1 << 1, /**< With pread() or pwrite(). */
	PINNED_IO_PATH_DIRECT = 1 << 2, /**< With `O_DIRECT`. */
	PINNED_IO_PATH_BUFFERED = 1 << 3, /**< Through the page cache. */
	PINNED_IO_PATH_FIXED = 1 << 4, /**< With buffers that are registered with io_uring. */
	PINNED_IO_PATH_STAGED = 1 << 5, /**< Copied through a staging buffer. */
	PINNED_IO_PATH_MAPPED = 1 << 6, /**< Written through a mapping of the file. */
};

/** The progress of a batch. */
struct pinned_io_status {
	size_t size; /**< The size of this struct. */
	uint64_t done_bytes; /**< How much has been moved so far. */
	uint64_t total_bytes; /**< The size of all the ranges together. */
	/** Why the batch took these paths, and any fallback. Valid as long as the batch. */
	const char *reason;
	uint32_t paths; /**< The bits of every `enum pinned_io_path` taken so far. */
	uint32_t finished; /**< 1 once the batch has ended, whether or not it succeeded. */
};

/**
 * Get the progress of a batch.
 *
 * Fills in `status`, without waiting.
 */
int pinned_io_query(struct pinned_io *io, struct pinned_io_status *status);

/**
 * Free a batch.
 *
 * If the batch is still running, first cancels it and waits for it. Every batch must be freed
 * before its pool can be destroyed. A NULL `io` does nothing.
 */
int pinned_io_destroy(struct pinned_io *io);

/** @} */

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif /* PINNED_H */
