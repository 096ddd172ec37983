// SPDX-License-Identifier: MIT
// Calls PyTorch's allocators the way its tensors do, with no Python in between.
#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/version.h>

#include "torch_peer.h"

namespace
{

thread_local std::string last_error;
c10::DeviceIndex device_index;

// Exceptions must not reach the C caller.
template <typename Work> int guarded(Work work) noexcept
{
	try {
		work();
		return 0;
	} catch (const std::exception &error) {
		last_error = error.what();
		last_error.resize(std::min(last_error.find('\n'), last_error.size()));
		return -1;
	}
}

const char *error_text()
{
	return last_error.c_str();
}

// A DataPtr is a context and a deleter. The deleter is the same for every block.
struct state {
	c10::Allocator *allocator;
	c10::DeleterFnPtr deleter;
} current;

void torch_start(int device, const char *settings)
{
	device_index = static_cast<c10::DeviceIndex>(device);
	at::globalContext().lazyInitDevice(c10::kCUDA);
	c10::impl::getDeviceGuardImpl(c10::kCUDA)->setDevice({ c10::kCUDA, device_index });
	c10::CachingAllocator::setAllocatorSettings(settings);
}

state *state_for(c10::Allocator *allocator)
{
	TORCH_CHECK(allocator, "this PyTorch was built without CUDA");
	current = { allocator, allocator->allocate(1).get_deleter() };
	return &current;
}

int block_alloc(void *opaque, size_t size, CUstream_st *, void **block)
{
	return guarded([&] {
		*block = static_cast<state *>(opaque)->allocator->allocate(size).release_context();
	});
}

int block_free(void *opaque, void *block, CUstream_st *)
{
	return guarded([&] { static_cast<state *>(opaque)->deleter(block); });
}

void host_close(void *)
{
	guarded([] { at::getHostAllocator(c10::kCUDA)->empty_cache(); });
}

template <bool with_register> int host_open(int device, void **opaque)
{
	return guarded([&] {
		torch_start(
			device,
			with_register ?
				"pinned_use_cuda_host_register:True,pinned_num_register_threads:8" :
				"pinned_use_cuda_host_register:False");
		*opaque = state_for(at::getHostAllocator(c10::kCUDA));
		at::getHostAllocator(c10::kCUDA)->reset_peak_stats();
	});
}

uint64_t host_peak_reserved(void *)
{
	uint64_t peak = 0;

	guarded([&] { peak = at::getHostAllocator(c10::kCUDA)->get_stats().allocated_bytes.peak; });
	return peak;
}

// The type of stream does not matter here: the address comes before the streams in a block.
void *host_address(void *block)
{
	return static_cast<at::HostBlock<c10::Stream> *>(block)->ptr_;
}

// PyTorch allocates on the thread's current stream, and an outside stream's id is its handle.
void stream_select(CUstream_st *stream)
{
	thread_local CUstream_st *selected;

	if (stream == selected)
		return;
	c10::impl::getDeviceGuardImpl(c10::kCUDA)
		->exchangeStream(c10::Stream(c10::Stream::UNSAFE, { c10::kCUDA, device_index },
					     reinterpret_cast<c10::StreamId>(stream)));
	selected = stream;
}

template <bool expandable> int device_open(int device, void **opaque)
{
	return guarded([&] {
		torch_start(device,
			    expandable ? "expandable_segments:True" : "expandable_segments:False");
		c10::DeviceAllocator *allocator = c10::getDeviceAllocator(c10::kCUDA);

		*opaque = state_for(allocator);
		allocator->emptyCache();
		allocator->resetPeakStats(device_index);
	});
}

void device_close(void *)
{
	guarded([] {
		c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
		stream_select(nullptr);
	});
}

int device_alloc(void *opaque, size_t size, CUstream_st *stream, void **block)
{
	if (guarded([&] { stream_select(stream); }))
		return -1;
	return block_alloc(opaque, size, stream, block);
}

uint64_t device_peak_reserved(void *)
{
	uint64_t peak = 0;

	guarded([&] {
		auto stats = c10::getDeviceAllocator(c10::kCUDA)->getDeviceStats(device_index);

		peak = stats.reserved_bytes[size_t(c10::CachingAllocator::StatType::AGGREGATE)]
			       .peak;
	});
	return peak;
}

template <bool with_register>
constexpr allocator host_allocator = {
	host_open<with_register>, host_close, block_alloc,  block_free,
	host_peak_reserved,	  error_text, host_address,
};

template <bool expandable>
constexpr allocator device_allocator = {
	device_open<expandable>, device_close, device_alloc, block_free,
	device_peak_reserved,	 error_text,   nullptr,
};

} // namespace

extern "C" const torch_peer pinned_torch_peer = {
	TORCH_VERSION,		 host_allocator<false>,	 host_allocator<true>,
	device_allocator<false>, device_allocator<true>,
};
