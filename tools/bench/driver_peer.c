// SPDX-License-Identifier: MIT
#include "driver_peer.h"

#include <errno.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"

#define LAUNCH_GAP_NS (100 * NS_PER_US)

enum {
	CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,
	CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH = 6,
};

/* clang-format off */
#define PEER_SYMBOLS(X) \
	X(host_alloc, cuMemHostAlloc, (void **, size_t, unsigned int)) \
	X(host_free, cuMemFreeHost, (void *)) \
	X(alloc_async, cuMemAllocAsync, (CUdeviceptr *, size_t, CUstream)) \
	X(free_async, cuMemFreeAsync, (CUdeviceptr, CUstream)) \
	X(pool_default, cuDeviceGetDefaultMemPool, (void **, CUdevice)) \
	X(pool_set, cuMemPoolSetAttribute, (void *, int, void *)) \
	X(pool_get, cuMemPoolGetAttribute, (void *, int, void *)) \
	X(pool_trim, cuMemPoolTrimTo, (void *, size_t)) \
	X(module_load, cuModuleLoadData, (void **, const void *)) \
	X(module_unload, cuModuleUnload, (void *)) \
	X(module_function, cuModuleGetFunction, (void **, void *, const char *)) \
	X(launch, cuLaunchKernel, (void *, unsigned int, unsigned int, unsigned int, \
		unsigned int, unsigned int, unsigned int, unsigned int, CUstream, void **, void **))
/* clang-format on */

static struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are declarators */
#define PEER_MEMBER(member, symbol, params) CUresult(*member) params;
	PEER_SYMBOLS(PEER_MEMBER)
#undef PEER_MEMBER
} driver;

static int symbol_load(const char *name, void *member)
{
	void *address = gpu_symbol(name);

	memcpy(member, &address, sizeof(address));
	return address ? 0 : error_set(ENODEV, "the driver lacks %s", name);
}

int driver_peer_load(void)
{
	int err = 0;

#define PEER_LOAD(member, symbol, params) err = err ? err : symbol_load(#symbol, &driver.member);
	PEER_SYMBOLS(PEER_LOAD)
#undef PEER_LOAD
	return err;
}

static int host_open(int device, void **state)
{
	*state = NULL;
	return 0;
}

static void host_close(void *state)
{
}

static int host_alloc(void *state, size_t size, CUstream stream, void **block)
{
	return cuda_check(driver.host_alloc(block, size, 0), "cuMemHostAlloc");
}

static int host_free(void *state, void *block, CUstream stream)
{
	return cuda_check(driver.host_free(block), "cuMemFreeHost");
}

const struct allocator allocator_host_alloc = {
	.open = host_open,
	.close = host_close,
	.alloc = host_alloc,
	.free = host_free,
	.error = pinned_last_error,
};

static int mempool_set(void *pool, int attribute, cuuint64_t value)
{
	return cuda_check(driver.pool_set(pool, attribute, &value), "cuMemPoolSetAttribute");
}

static int mempool_open(int device, void **state)
{
	int err = cuda_check(driver.pool_default(state, device), "cuDeviceGetDefaultMemPool");

	if (!err)
		err = mempool_set(*state, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, UINT64_MAX);
	return err ? err : mempool_set(*state, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0);
}

static void mempool_close(void *state)
{
	cuda.ctx_sync();
	driver.pool_trim(state, 0);
}

static int mempool_alloc(void *state, size_t size, CUstream stream, void **block)
{
	CUdeviceptr address = 0;
	CUresult result = driver.alloc_async(&address, size, stream);

	*block = (void *)(uintptr_t)address;
	return result ? cuda_check(result, "cuMemAllocAsync") : 0;
}

static int mempool_free(void *state, void *block, CUstream stream)
{
	CUresult result = driver.free_async((uintptr_t)block, stream);

	return result ? cuda_check(result, "cuMemFreeAsync") : 0;
}

static uint64_t mempool_peak_reserved(void *state)
{
	cuuint64_t bytes = 0;

	driver.pool_get(state, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &bytes);
	return bytes;
}

const struct allocator allocator_malloc_async = {
	.open = mempool_open,
	.close = mempool_close,
	.alloc = mempool_alloc,
	.free = mempool_free,
	.peak_reserved = mempool_peak_reserved,
	.error = pinned_last_error,
};

static CUresult kernel_launch(const struct launcher *launcher)
{
	return driver.launch(launcher->kernel, 1, 1, 1, 1, 1, 1, 0, launcher->stream, NULL, NULL);
}

int launcher_open(struct launcher *launcher, const struct gpu *gpu)
{
	static const char ptx[] = ".version 7.0\n.target sm_52\n.address_size 64\n"
				  ".visible .entry nothing()\n{\nret;\n}\n";
	int err;

	*launcher = (struct launcher){ .gpu = gpu };
	err = cuda_check(driver.module_load(&launcher->module, ptx), "cuModuleLoadData");
	if (err)
		return err;
	err = cuda_check(driver.module_function(&launcher->kernel, launcher->module, "nothing"),
			 "cuModuleGetFunction");
	if (!err)
		err = gpu_streams_create(gpu, &launcher->stream, 1);
	if (err)
		launcher_close(launcher);
	return err;
}

void launcher_close(struct launcher *launcher)
{
	gpu_streams_destroy(&launcher->stream, 1);
	driver.module_unload(launcher->module);
}

static void *launcher_run(void *arg)
{
	struct launcher *launcher = arg;
	CUresult result = cuda.ctx_push(launcher->gpu->ctx);

	/* A thread's first launch is slow of itself. */
	if (!result)
		result = kernel_launch(launcher);
	atomic_store(&launcher->running, true);
	while (!result && !atomic_load(&launcher->stopping)) {
		uint64_t start = clock_ns(), took;

		result = kernel_launch(launcher);
		took = clock_ns() - start;
		launcher->longest_ns = MAX(launcher->longest_ns, took);
		sleep_ns(LAUNCH_GAP_NS);
	}
	launcher->result = result ? result : cuda.stream_sync(launcher->stream);
	return NULL;
}

int launcher_start(struct launcher *launcher)
{
	int err;

	launcher->longest_ns = 0;
	atomic_store(&launcher->running, false);
	atomic_store(&launcher->stopping, false);
	err = pthread_create(&launcher->thread, NULL, launcher_run, launcher);
	if (err)
		return error_set(err, "cannot start a thread: %s", strerror(err));
	while (!atomic_load(&launcher->running))
		sleep_ns(LAUNCH_GAP_NS);
	return 0;
}

int launcher_stop(struct launcher *launcher)
{
	atomic_store(&launcher->stopping, true);
	pthread_join(launcher->thread, NULL);
	return cuda_check(launcher->result, "launching a kernel");
}
