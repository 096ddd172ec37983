/* SPDX-License-Identifier: MIT */
/* The driver behind the preload: the one that the program has loaded, if it has. */
#ifndef PINNED_PRELOAD_DRIVER_H
#define PINNED_PRELOAD_DRIVER_H

#include <stdatomic.h>
#include <stdbool.h>

#include "gpu/cuda_abi.h"

#define EXPORTED __attribute__((visibility("default")))

/* clang-format off */

/*
 * The calls that the preload stands in for, as
 * X(member, exported symbol, cuGetProcAddress()'s name, its version, parameters, arguments).
 */
#define MEMORY_CALLS(X) \
	X(host_alloc, cuMemHostAlloc, cuMemHostAlloc, 2020, \
	  (void **ptr, size_t size, unsigned int flags), (ptr, size, flags)) \
	X(alloc_host, cuMemAllocHost_v2, cuMemAllocHost, 3020, \
	  (void **ptr, size_t size), (ptr, size)) \
	X(free_host, cuMemFreeHost, cuMemFreeHost, 2000, (void *ptr), (ptr)) \
	X(host_flags, cuMemHostGetFlags, cuMemHostGetFlags, 2030, \
	  (unsigned int *flags, void *ptr), (flags, ptr)) \
	X(pointer_attribute, cuPointerGetAttribute, cuPointerGetAttribute, 4000, \
	  (void *value, CUpointer_attribute attribute, CUdeviceptr ptr), (value, attribute, ptr)) \
	X(pointer_attributes, cuPointerGetAttributes, cuPointerGetAttributes, 7000, \
	  (unsigned int count, CUpointer_attribute *attributes, void **values, CUdeviceptr ptr), \
	  (count, attributes, values, ptr)) \
	X(host_register, cuMemHostRegister_v2, cuMemHostRegister, 6050, \
	  (void *ptr, size_t size, unsigned int flags), (ptr, size, flags)) \
	X(host_unregister, cuMemHostUnregister, cuMemHostUnregister, 4000, (void *ptr), (ptr))

/* Each of these may destroy a context, which frees the pinned memory that was allocated in it. */
#define CONTEXT_CALLS(X) \
	X(ctx_destroy_v1, cuCtxDestroy, cuCtxDestroy, 2000, (CUcontext ctx), (ctx)) \
	X(ctx_destroy, cuCtxDestroy_v2, cuCtxDestroy, 4000, (CUcontext ctx), (ctx)) \
	X(ctx_detach, cuCtxDetach, cuCtxDetach, 2000, (CUcontext ctx), (ctx)) \
	X(primary_release_v1, cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease, 7000, \
	  (CUdevice device), (device)) \
	X(primary_release, cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, 11000, \
	  (CUdevice device), (device)) \
	X(primary_reset_v1, cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset, 7000, \
	  (CUdevice device), (device)) \
	X(primary_reset, cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 11000, \
	  (CUdevice device), (device))

/* How the runtimes from CUDA 11.3 and from CUDA 12 find all other calls. */
#define LOOKUP_CALLS(X) \
	X(lookup_v1, cuGetProcAddress, cuGetProcAddress, 11030, \
	  (const char *name, void **address, int version, cuuint64_t flags), \
	  (name, address, version, flags)) \
	X(lookup, cuGetProcAddress_v2, cuGetProcAddress, 12000, \
	  (const char *name, void **address, int version, cuuint64_t flags, void *status), \
	  (name, address, version, flags, status))

#define INTERCEPTED_CALLS(X) MEMORY_CALLS(X) CONTEXT_CALLS(X) LOOKUP_CALLS(X)

/* The calls that the preload makes but does not replace, in the same form. */
#define HELPER_CALLS(X) \
	X(ctx_device, cuCtxGetDevice, , , (CUdevice *), ) \
	X(device_attribute, cuDeviceGetAttribute, , , (int *, CUdevice_attribute, CUdevice), )

/* clang-format on */

/* Members are atomic because threads that find the driver at the same time all fill them in. */
#define DRIVER_MEMBER(member, symbol, name, version, parameters, arguments) \
	CUresult(*_Atomic member) parameters;

struct driver_calls {
	INTERCEPTED_CALLS(DRIVER_MEMBER)
	HELPER_CALLS(DRIVER_MEMBER)
};

/* Valid once driver_find() has succeeded. A call that this driver lacks is NULL. */
extern struct driver_calls driver;

/*
 * Set once the program may be able to call the driver without going through us. It could not free
 * one of our blocks that way, so we make no more of them.
 */
extern atomic_bool driver_is_bypassed;

/* Whether the program has loaded the driver. This never loads it. */
bool driver_find(void);

/* The same, but loads it if need be. */
bool driver_load(void);

/* Whether either has ever succeeded. */
bool driver_was_found(void);

typedef void *(*dlsym_fn)(void *handle, const char *symbol);

/* The dlsym() that the program would have called without the preload. */
dlsym_fn dlsym_next(void);

/* The definition of @symbol that follows the preload's own in the global scope, or NULL. */
void *symbol_next(const char *symbol);

#endif
