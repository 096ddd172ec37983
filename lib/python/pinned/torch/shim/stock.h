/* SPDX-License-Identifier: MIT */
/*
 * A CUDA allocator that passes every call on to PyTorch's own. The others derive
 * from it and override only what they change, so most of the differences between
 * PyTorch's releases end here.
 */
#ifndef PINNED_SHIM_STOCK_H
#define PINNED_SHIM_STOCK_H

#include <c10/cuda/CUDACachingAllocator.h>

#include "common.h"

namespace pinned_shim
{

namespace cca = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using MempoolId_t = decltype(cca::SegmentInfo::owner_private_pool_id); /* its namespace varies */
using c10::CachingDeviceAllocator::DeviceStats;
using StreamFilter = std::function<bool(cudaStream_t)>;
using Context = std::shared_ptr<c10::GatheredContext>;

/* Adds to a list of parameters or arguments what PyTorch has had only since 2.11. */
#if SINCE(11)
#define AND_SINCE_11(...) , __VA_ARGS__
using PoolSource = std::shared_ptr<cca::CUDAAllocator>;
#else
#define AND_SINCE_11(...)
using PoolSource = cca::CUDAAllocator *;
#endif

#define PASS_ON(result, method, parameters, arguments) \
	result method parameters override              \
	{                                              \
		return stock->method arguments;        \
	}

class StockAllocator : public cca::CUDAAllocator
{
      public:
	explicit StockAllocator(cca::CUDAAllocator *replaced) : stock(replaced)
	{
	}

	/* clang-format off */
	PASS_ON(std::string, name, (), ())
	PASS_ON(void, init, (int count), (count))
	PASS_ON(bool, initialized, (), ())
	PASS_ON(void, enable, (bool caching), (caching))
	PASS_ON(bool, isEnabled, () const, ())

	PASS_ON(at::DataPtr, allocate, (size_t size), (size))
	PASS_ON(void *, raw_alloc, (size_t size), (size))
	PASS_ON(void *, raw_alloc_with_stream, (size_t size, cudaStream_t stream), (size, stream))
	PASS_ON(void, raw_delete, (void *ptr), (ptr))
	PASS_ON(c10::DeleterFnPtr, raw_deleter, () const, ())
	PASS_ON(void, recordStream, (const at::DataPtr &data, c10::cuda::CUDAStream stream),
		(data, stream))
	PASS_ON(void *, getBaseAllocation, (void *ptr, size_t *size), (ptr, size))
	PASS_ON(void, copy_data, (void *to, const void *from, size_t size) const, (to, from, size))

	PASS_ON(void, enablePeerAccess, (DeviceIndex device, DeviceIndex owner), (device, owner))
	PASS_ON(cudaError_t, memcpyAsync,
		(void *to, int to_device, const void *from, int from_device, size_t size,
		 cudaStream_t stream, bool peer_access),
		(to, to_device, from, from_device, size, stream, peer_access))
	PASS_ON(cca::ShareableHandle, shareIpcHandle, (void *ptr), (ptr))
	PASS_ON(std::shared_ptr<void>, getIpcDevPtr, (std::string handle), (handle))

	PASS_ON(void, emptyCache, (MempoolId_t id), (id))
	PASS_ON(void, cacheInfo, (DeviceIndex device, size_t *largest), (device, largest))
	PASS_ON(double, getMemoryFraction, (DeviceIndex device), (device))
	PASS_ON(void, setMemoryFraction, (double fraction, DeviceIndex device), (fraction, device))
	PASS_ON(void, attachOutOfMemoryObserver, (cca::OutOfMemoryObserver observer), (observer))

	PASS_ON(DeviceStats, getDeviceStats, (DeviceIndex device), (device))
	PASS_ON(void, resetAccumulatedStats, (DeviceIndex device), (device))
	PASS_ON(void, resetPeakStats, (DeviceIndex device), (device))

	PASS_ON(void, createOrIncrefPool, (DeviceIndex device, MempoolId_t id, PoolSource source),
		(device, id, source))
	PASS_ON(void, beginAllocateToPool, (DeviceIndex device, MempoolId_t id, StreamFilter filter),
		(device, id, filter))
	PASS_ON(void, endAllocateToPool, (DeviceIndex device, MempoolId_t id), (device, id))
	PASS_ON(void, releasePool, (DeviceIndex device, MempoolId_t id), (device, id))
	PASS_ON(int, getPoolUseCount, (DeviceIndex device, MempoolId_t id), (device, id))
	PASS_ON(void, setUseOnOOM, (DeviceIndex device, MempoolId_t id AND_SINCE_11(bool lend)),
		(device, id AND_SINCE_11(lend)))
	PASS_ON(bool, checkPoolLiveAllocations,
		(DeviceIndex device, MempoolId_t id, const std::unordered_set<void *> &expected),
		(device, id, expected))
	PASS_ON(std::shared_ptr<cca::AllocatorState>, getCheckpointState,
		(DeviceIndex device, MempoolId_t id), (device, id))
	PASS_ON(cca::CheckpointDelta, setCheckpointPoolState,
		(DeviceIndex device, std::shared_ptr<cca::AllocatorState> state), (device, state))

	PASS_ON(cca::SnapshotInfo, snapshot, (MempoolId_t id AND_SINCE_11(bool with_traces)),
		(id AND_SINCE_11(with_traces)))
	PASS_ON(bool, isHistoryEnabled, (), ())
	PASS_ON(void, recordHistory,
		(bool enabled, cca::CreateContextFn recorder, size_t most, cca::RecordContext when,
		 bool clear AND_SINCE_11(const std::vector<std::string> &skipped)),
		(enabled, recorder, most, when, clear AND_SINCE_11(skipped)))
	PASS_ON(void, attachAllocatorTraceTracker, (cca::AllocatorTraceTracker tracker), (tracker))
	PASS_ON(void, recordAnnotation,
		(const std::vector<std::pair<std::string, std::string>> &notes), (notes))
	PASS_ON(void, pushCompileContext, (std::string &context), (context))
	PASS_ON(void, popCompileContext, (), ())

#if SINCE(10)
	PASS_ON(std::vector<cca::StreamSegmentSize>, getExpandableSegmentSizes,
		(DeviceIndex device), (device))
	PASS_ON(void, setNoSplit, (DeviceIndex device, MempoolId_t id), (device, id))
	PASS_ON(void, setUserMetadata, (const std::string &text), (text))
	PASS_ON(std::string, getUserMetadata, (), ())
#endif
#if SINCE(12)
	PASS_ON(Context, getContextForPointer, (const void *ptr), (ptr))
	PASS_ON(void, attachOomRejectionObserver, (cca::OomRejectionObserver observer), (observer))
#endif
#if SINCE(13)
	PASS_ON(void, markCaptureBegin, (DeviceIndex device), (device))
	PASS_ON(void, markCaptureEnd, (DeviceIndex device), (device))
	PASS_ON(at::DataPtr, allocateWithAddress, (size_t size, void *ptr), (size, ptr))
#endif
#if SINCE(14)
	PASS_ON(bool, supportsUserMetadata, (), ())
	PASS_ON(void, annotateMemory, (const void *ptr, const std::string &text), (ptr, text))
#endif
#if SINCE(16)
	PASS_ON(bool, isCaptureContext, (DeviceIndex device), (device))
	PASS_ON(void, restoreExpandableSegment,
		(DeviceIndex device, cudaStream_t stream, MempoolId_t id, bool is_small,
		 size_t address, size_t reserved, size_t piece,
		 cca::Expandable_Segments_Handle_Type type,
		 const std::vector<std::pair<size_t, size_t>> &mapped),
		(device, stream, id, is_small, address, reserved, piece, type, mapped))
#endif
	/* clang-format on */

      protected:
	cca::CUDAAllocator *const stock;
};

#undef PASS_ON

} // namespace pinned_shim

#endif
