/* SPDX-License-Identifier: MIT */
/*
 * Sends PyTorch's large copies between ordinary memory and a GPU through pinned_copy(). It replaces
 * the last step of copy_(), which comes after all the checks, broadcasting and autograd. A copy
 * that converts or reorders makes a plain one as a part of its work, and that comes here too.
 */
#ifndef PINNED_SHIM_COPY_H
#define PINNED_SHIM_COPY_H

#include <dlfcn.h>

#include <ATen/TensorIterator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/DispatchStub.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "common.h"

#if !SINCE(11)
#include <c10/cuda/CUDAStream.h>
#endif

namespace pinned_shim
{

inline CUstream_st *handle_of(c10::Stream stream)
{
#if SINCE(11)
	return static_cast<CUstream_st *>(stream.native_handle());
#else
	return c10::cuda::CUDAStream(stream).stream();
#endif
}

inline void (*stock_copy)(at::TensorIterator &, bool);

inline bool is_plain_and_large(const at::TensorIterator &iter)
{
	constexpr int64_t least_bytes = 1 << 20;
	const at::TensorBase &dst = iter.tensor_base(0), &src = iter.tensor_base(1);

	return iter.numel() * iter.element_size(0) >= least_bytes &&
	       ((dst.is_cpu() && src.is_cuda()) || (dst.is_cuda() && src.is_cpu())) &&
	       iter.dtype(0) == iter.dtype(1) && iter.is_contiguous() &&
	       dst.is_conj() == src.is_conj() && dst.is_neg() == src.is_neg();
}

template <typename Call> Call *driver_call(const char *name)
{
	static void *driver = dlopen("libcuda.so.1", RTLD_NOW);

	return reinterpret_cast<Call *>(driver ? dlsym(driver, name) : nullptr);
}

/* PyTorch has its own errors for a capture. A thread that has no context yet has begun none. */
inline bool is_eager(CUstream_st *stream)
{
	static auto is_capturing = driver_call<int(CUstream_st *, int *)>("cuStreamIsCapturing");
	constexpr int no_context = 201;
	int status, result = is_capturing ? is_capturing(stream, &status) : -1;

	return result ? result == no_context : !status;
}

/* After a failure PyTorch makes the copy, and so raises its own error. */
inline bool copy_try(const at::TensorIterator &iter, bool non_blocking)
{
	int host = iter.device_type(0) == at::kCPU ? 0 : 1;
	c10::Device gpu = iter.device(1 - host);
	c10::DeviceGuard guard(gpu);
	c10::Stream stream = c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(gpu);
	CUstream_st *handle = handle_of(stream);
	static auto stream_wait = driver_call<int(CUstream_st *)>("cuStreamSynchronize");

	if (!is_eager(handle) || at::detail::getCUDAHooks().isPinnedPtr(iter.data_ptr(host)))
		return false;
	/* PyTorch's own wait comes first: its debug mode may refuse one, before anything is
	 * written. */
	if (!non_blocking)
		stream.synchronize();
	return !pinned_copy(iter.data_ptr(0), iter.data_ptr(1), iter.numel() * iter.element_size(0),
			    handle) &&
	       (non_blocking || !stream_wait(handle));
}

inline void copy_kernel(at::TensorIterator &iter, bool non_blocking)
{
	if (!is_plain_and_large(iter) || !copy_try(iter, non_blocking))
		stock_copy(iter, non_blocking);
}

inline bool copies_take_over(at::native::DispatchStubImpl &kernels)
{
	stock_copy = reinterpret_cast<decltype(stock_copy)>(kernels.cuda_dispatch_ptr);
	if (stock_copy)
		kernels.cuda_dispatch_ptr = reinterpret_cast<void *>(copy_kernel);
	return stock_copy;
}

} // namespace pinned_shim

#endif
