/* SPDX-License-Identifier: MIT */
/* The few calls of the CUDA driver that the runtime has no counterpart for. */
#ifndef PINNED_SHIM_DRIVER_H
#define PINNED_SHIM_DRIVER_H

#include <dlfcn.h>

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <cuda.h>

#include "common.h"

/* Looked up rather than linked, so that the shim builds and loads where there is no driver. */
#define DRIVER(call) pinned_shim::driver_find<decltype(&call)>(C10_STRINGIZE(call))

#define DRIVER_CHECK(call, ...) pinned_shim::driver_check(DRIVER(call)(__VA_ARGS__), #call)

namespace pinned_shim
{

template <typename Call> Call driver_find(const char *name)
{
	static void *driver = dlopen("libcuda.so.1", RTLD_NOW);
	void *call = driver ? dlsym(driver, name) : nullptr;

	TORCH_CHECK(call, "libpinned: the CUDA driver has no ", name);
	return reinterpret_cast<Call>(call);
}

inline void driver_check(CUresult result, const char *call)
{
	TORCH_CHECK(result == CUDA_SUCCESS, "libpinned: ", call, " failed with CUDA error ",
		    int(result));
}

/* False for memory from cuMemAlloc, which a pool uses with device_backend:malloc. */
inline bool is_mapped_in_pieces(void *ptr)
{
	c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
	CUmemGenericAllocationHandle piece;

	if (DRIVER(cuMemRetainAllocationHandle)(&piece, ptr))
		return false;
	DRIVER(cuMemRelease)(piece);
	return true;
}

} // namespace pinned_shim

#endif
