// SPDX-License-Identifier: MIT
#include "gpu.h"

#include <dlfcn.h>
#include <errno.h>

#include "base/error.h"

int gpu_open(struct gpu *gpu, int device)
{
	CUdevice handle;
	CUcontext ctx;
	int err = cuda_load();

	*gpu = (struct gpu){ .device = -1 };
	if (err)
		return err;
	if (device >= cuda.devices)
		return error_set(EINVAL, "there is no GPU %d: CUDA sees %d, numbered from 0",
				 device, cuda.devices);
	err = cuda_check(cuda.device_get(&handle, device), "cuDeviceGet");
	if (!err)
		err = cuda_check(cuda.device_name(gpu->name, sizeof(gpu->name), handle),
				 "cuDeviceGetName");
	if (!err)
		err = cuda_context_get(device, &ctx);
	if (err)
		return err;
	err = cuda_check(cuda.ctx_push(ctx), "cuCtxPushCurrent");
	if (err) {
		cuda_context_put(device);
		return err;
	}
	gpu->device = device;
	gpu->ctx = ctx;
	return 0;
}

void gpu_close(struct gpu *gpu)
{
	CUcontext ctx;

	if (!gpu->ctx)
		return;
	cuda.ctx_pop(&ctx);
	cuda_context_put(gpu->device);
	*gpu = (struct gpu){ .device = -1 };
}

int gpu_sync(const struct gpu *gpu)
{
	return gpu->ctx ? cuda_check(cuda.ctx_sync(), "cuCtxSynchronize") : 0;
}

int gpu_streams_create(const struct gpu *gpu, CUstream *streams, size_t count)
{
	int err = 0;

	for (size_t i = 0; gpu->ctx && !err && i < count; i++)
		err = cuda_check(cuda.stream_create(&streams[i], CU_STREAM_NON_BLOCKING),
				 "cuStreamCreate");
	return err;
}

void gpu_streams_destroy(CUstream *streams, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		if (streams[i])
			cuda.stream_destroy(streams[i]);
	}
}

void *gpu_symbol(const char *name)
{
	void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
	void *symbol = driver ? dlsym(driver, name) : NULL;

	if (driver)
		dlclose(driver);
	return symbol;
}

bool gpu_is_fake(void)
{
	return gpu_symbol("fake_cuda_reset");
}
