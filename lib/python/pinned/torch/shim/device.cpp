// SPDX-License-Identifier: MIT
/* PyTorch's CUDA allocator, on the default device pools. */
#include <pthread.h>

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "ledger.h"

namespace pinned_shim
{
namespace
{

namespace cca = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;

constexpr size_t ALL = size_t(StatType::AGGREGATE);

/* Never deleted: tensors outlive static destructors. */
Ledger &ledger = *new Ledger;

[[noreturn]] void unsupported(const char *what)
{
	C10_THROW_ERROR(NotImplementedError,
			c10::str(what, " is not supported with pinned.torch.install(device=True). ",
				 "Leave out device=True to keep PyTorch's own CUDA allocator."));
}

c10::Device cuda_device(int device)
{
	return { at::kCUDA, DeviceIndex(device) };
}

int64_t allocated_bytes(int device)
{
	return ledger.with_stats(device,
				 [](DeviceStats &s) { return s.allocated_bytes[ALL].current; });
}

/* Tells the profiler and the stream sanitizer; @change is negative for a free. */
void block_report(const Block &block, int64_t change)
{
	if (const auto *tracer = c10::impl::GPUTrace::get_trace()) {
		if (change > 0)
			(*tracer)->trace_gpu_memory_allocation(at::kCUDA, uintptr_t(block.ptr));
		else
			(*tracer)->trace_gpu_memory_deallocation(at::kCUDA, uintptr_t(block.ptr));
	}
	if (c10::memoryProfilingEnabled())
		c10::reportMemoryUsageToProfiler(block.ptr, change, allocated_bytes(block.device),
						 stats_of(pool_of(block.device)).reserved_bytes,
						 cuda_device(block.device));
}

/* A pool takes the null handle for its own GPU's, so another's default stream needs a relay. */
bool block_fence(pinned_pool *pool, const Block &block, DeviceStream stream)
{
	if (stream.second || stream.first == block.device)
		return !pinned_record_work(pool, block.ptr, stream.second);

	c10::cuda::CUDAGuard guard(DeviceIndex(stream.first));
	cudaStream_t relay = nullptr;
	cudaEvent_t event = nullptr;
	bool fenced = !cudaStreamCreateWithFlags(&relay, cudaStreamNonBlocking) &&
		      !cudaEventCreateWithFlags(&event, cudaEventDisableTiming) &&
		      !cudaEventRecord(event, nullptr) && !cudaStreamWaitEvent(relay, event, 0) &&
		      !pinned_record_work(pool, block.ptr, relay);

	if (event)
		cudaEventDestroy(event);
	if (relay)
		cudaStreamDestroy(relay);
	if (!fenced)
		(void)cudaGetLastError();
	return fenced;
}

/*
 * PyTorch's streams are never destroyed, so they can be fenced here, one by one,
 * which spares the pool a fence of the whole context. A block that cannot be
 * fenced is kept rather than reused.
 */
void block_release(const Block &block)
{
	pinned_pool *pool;

	if (pinned_default_pool(block.device, &pool))
		return;
	for (DeviceStream stream : block.other_streams)
		if (!block_fence(pool, block, stream))
			return;
	if (block.owner == MempoolId_t{ 0, 0 }) {
		pinned_free(pool, block.ptr);
	} else if (ledger.routing()) {
		/* A graph may use its pool's older blocks too: naming the stream says so. */
		pinned_free_async(pool, block.ptr, block.stream);
	} else {
		/*
		 * A graph's outputs are used on the caller's stream, and nobody records that,
		 * since in PyTorch a private pool's memory leaves it only through cudaFree.
		 */
		cudaStream_t current = c10::cuda::getCurrentCUDAStream(block.device);

		if (!pinned_record_work(pool, block.ptr, current))
			pinned_free(pool, block.ptr);
	}
}

void block_free(void *ptr)
{
	if (!ptr)
		return;

	Block block = ledger.remove(ptr);

	block_report(block, -int64_t(block.rounded()));
	if (!block.checkpoints)
		block_release(block);
}

struct Checkpoint final : cca::AllocatorState {
	Checkpoint(int device, MempoolId_t id) : pool(id), held(ledger.checkpoint_take(device, id))
	{
	}

	~Checkpoint() override
	{
		for (const Block &block : ledger.checkpoint_drop(held))
			block_release(block);
	}

	const MempoolId_t pool;
	const std::unordered_set<void *> held;
};

class DeviceAllocator final : public cca::CUDAAllocator
{
      public:
	std::string name() override
	{
		return "pinned";
	}

	void init(int count) override
	{
		ledger.init(count);
		device_count = count;
	}

	bool initialized() override
	{
		return device_count > 0;
	}

	/* ---- Blocks ---- */

	at::DataPtr allocate(size_t size) override
	{
		DeviceIndex device = c10::cuda::current_device();
		void *ptr = block_alloc(device, size, c10::cuda::getCurrentCUDAStream(device));

		return { ptr, ptr, block_free, cuda_device(device) };
	}

	void *raw_alloc(size_t size) override
	{
		return allocate(size).release_context();
	}

	void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override
	{
		return block_alloc(c10::cuda::current_device(), size, stream);
	}

	void raw_delete(void *ptr) override
	{
		block_free(ptr);
	}

	c10::DeleterFnPtr raw_deleter() const override
	{
		return block_free;
	}

	void recordStream(const at::DataPtr &data, c10::cuda::CUDAStream stream) override
	{
		if (data.get() && data.get_deleter() == block_free)
			ledger.add_stream(data.get(), { stream.device_index(), stream.stream() });
	}

	void *getBaseAllocation(void *ptr, size_t *size) override
	{
		size_t rounded = ledger.size_of(ptr);

		if (size)
			*size = rounded;
		return ptr;
	}

	void copy_data(void *dest, const void *src, size_t count) const override
	{
		C10_CUDA_CHECK(cudaMemcpy(dest, src, count, cudaMemcpyDeviceToDevice));
	}

	/* ---- Several GPUs ---- */

	void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override
	{
		c10::cuda::CUDAGuard guard(device);
		cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);

		if (error == cudaErrorPeerAccessAlreadyEnabled)
			(void)cudaGetLastError();
		else
			C10_CUDA_CHECK(error);
		check(pinned_pool_grant(pool_of(owner), device));
	}

	cudaError_t memcpyAsync(void *dst, int dst_device, const void *src, int src_device,
				size_t count, cudaStream_t stream, bool peer_access) override
	{
		if (peer_access || dst_device == src_device)
			return cudaMemcpyAsync(dst, src, count, cudaMemcpyDeviceToDevice, stream);
		return cudaMemcpyPeerAsync(dst, dst_device, src, src_device, count, stream);
	}

	/* ---- The cache and its limits ---- */

	/*
	 * Programs rely on PyTorch's cudaFree to wait even for streams that were never
	 * recorded. A capture forbids waiting, so then, as in PyTorch, the cache stays.
	 */
	void emptyCache(MempoolId_t) override
	{
		if (ledger.routing())
			return;

		for (DeviceIndex device = 0; device < device_count; device++) {
			if (!c10::cuda::hasPrimaryContext(device))
				continue;

			DeviceStats stats = getDeviceStats(device);

			if (stats.reserved_bytes[ALL].current == stats.allocated_bytes[ALL].current)
				continue;

			c10::cuda::CUDAGuard guard(device);

			c10::cuda::device_synchronize();
			check(pinned_trim(pool_of(device), 0));
			getDeviceStats(device); /* so that what was released counts as freed */
		}
	}

	/* cuDNN sizes its trial workspaces by this. */
	void cacheInfo(DeviceIndex device, size_t *largest) override
	{
		pinned_pool *pool = pool_of(device);
		pinned_stats stats = stats_of(pool);
		size_t free_bytes;
		size_t total_bytes;

		check(pinned_pool_memory(pool, &free_bytes, &total_bytes));
		*largest = std::max<size_t>(
			{ *largest, free_bytes,
			  stats.reserved_bytes - stats.allocated_bytes - stats.pending_bytes });
	}

	void setMemoryFraction(double fraction, DeviceIndex device) override
	{
		TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
			    "; it must be from 0 to 1");

		auto cap = std::max<size_t>(1, fraction * getMemoryInfo(device).second);
		std::string setting = "device_max:" + (fraction < 1 ? std::to_string(cap) : "none");

		check(pinned_pool_set(pool_of(device), setting.c_str()));
	}

	double getMemoryFraction(DeviceIndex device) override
	{
		size_t free_bytes;
		size_t cap;

		check(pinned_pool_memory(pool_of(device), &free_bytes, &cap));
		return double(cap) / getMemoryInfo(device).second;
	}

	void attachOutOfMemoryObserver(cca::OutOfMemoryObserver observer) override
	{
		std::lock_guard guard(observers_mutex);

		observers.push_back(std::move(observer));
	}

	/* ---- Statistics ---- */

	DeviceStats getDeviceStats(DeviceIndex device) override
	{
		pinned_stats now = used(device) ? stats_of(pool_of(device)) : pinned_stats{};
		DeviceStats stats = ledger.with_stats(device, [&](DeviceStats &kept) {
			stat_follow(kept.reserved_bytes[ALL], now.reserved_bytes,
				    now.peak_reserved_bytes);
			return kept;
		});
		auto &active = stats.active_bytes[ALL];

		stats.reserved_bytes[size_t(StatType::LARGE_POOL)] = stats.reserved_bytes[ALL];
		stats.active = stats.allocation;
		stats.active_bytes = stats.allocated_bytes;
		active.current += now.pending_bytes;
		active.peak = std::max(active.peak, active.current);
		stats.max_split_size = -1;
		return stats;
	}

	void resetAccumulatedStats(DeviceIndex device) override
	{
		getDeviceStats(device);
		stats_reset(device, &c10::CachingAllocator::Stat::reset_accumulated);
		ledger.with_stats(device, [](DeviceStats &stats) { stats.num_ooms = 0; });
	}

	void resetPeakStats(DeviceIndex device) override
	{
		stats_reset(device, &c10::CachingAllocator::Stat::reset_peak);
		if (used(device))
			check(pinned_pool_reset_peaks(pool_of(device)));
	}

	/* ---- Graphs and MemPool ---- */

	void createOrIncrefPool(DeviceIndex device, MempoolId_t id,
				std::shared_ptr<cca::CUDAAllocator> source) override
	{
		if (source)
			unsupported("A MemPool with an allocator of its own");
		ledger.pool_retain(device, id);
	}

	void beginAllocateToPool(DeviceIndex device, MempoolId_t id, StreamFilter filter) override
	{
		ledger.pool_retain(device, id);
		try {
			ledger.route_begin(device, id, std::move(filter));
		} catch (...) {
			ledger.pool_release(device, id);
			throw;
		}
	}

	void endAllocateToPool(DeviceIndex device, MempoolId_t id) override
	{
		ledger.route_end(device, id);
	}

	void releasePool(DeviceIndex device, MempoolId_t id) override
	{
		ledger.pool_release(device, id);
	}

	int getPoolUseCount(DeviceIndex device, MempoolId_t id) override
	{
		return ledger.pool_uses(device, id);
	}

	void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool lend) override
	{
		check(pinned_private_set_flags(ledger.pool_handle(device, id).get(),
					       lend ? PINNED_LEND : 0));
	}

	bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
				      const std::unordered_set<void *> &expected) override
	{
		return ledger.live_in(device, id) == expected;
	}

	std::shared_ptr<cca::AllocatorState> getCheckpointState(DeviceIndex device,
								MempoolId_t id) override
	{
		return std::make_shared<Checkpoint>(device, id);
	}

	cca::CheckpointDelta
	setCheckpointPoolState(DeviceIndex device,
			       std::shared_ptr<cca::AllocatorState> state) override
	{
		auto &checkpoint = dynamic_cast<Checkpoint &>(*state);
		cca::CheckpointDelta delta;

		for (void *ptr : ledger.live_in(device, checkpoint.pool)) {
			delta.ptrs_freed.push_back(ptr);
			block_free(ptr);
		}
		ledger.checkpoint_revive(checkpoint.held);
		for (void *ptr : checkpoint.held)
			delta.dataptrs_allocd.emplace_back(ptr, ptr, block_free,
							   cuda_device(device));
		return delta;
	}

	/* ---- What has no counterpart here ---- */

	bool isEnabled() const override
	{
		return true;
	}

	void enable(bool caching) override
	{
		if (!caching)
			unsupported("Turning the cache off");
	}

	bool isHistoryEnabled() override
	{
		return false;
	}

	void recordHistory(bool enabled, cca::CreateContextFn, size_t, cca::RecordContext, bool,
			   const std::vector<std::string> &) override
	{
		if (enabled)
			unsupported("Recording memory history");
	}

	cca::SnapshotInfo snapshot(MempoolId_t, bool) override
	{
		unsupported("A memory snapshot");
	}

	void attachAllocatorTraceTracker(cca::AllocatorTraceTracker) override
	{
		unsupported("Tracking the allocator's segments");
	}

	void setNoSplit(DeviceIndex device, MempoolId_t id) override
	{
		/* The MemPool's constructor is about to fail, so its destructor will not run. */
		ledger.pool_release(device, id);
		unsupported("MemPool(no_split=True)");
	}

	cca::ShareableHandle shareIpcHandle(void *) override
	{
		unsupported("Sending a CUDA tensor to another process");
	}

	std::shared_ptr<void> getIpcDevPtr(std::string) override
	{
		unsupported("Receiving a CUDA tensor from another process");
	}

	std::vector<cca::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override
	{
		return {};
	}

      private:
	/* Asking about an unused GPU must not create a context on it. */
	bool used(DeviceIndex device)
	{
		return device >= 0 && device < device_count && c10::cuda::hasPrimaryContext(device);
	}

	void *block_alloc(DeviceIndex device, size_t size, cudaStream_t stream)
	{
		if (!size)
			return nullptr;

		Block block;
		int result;

		block.size = size;
		block.device = device;
		block.stream = stream;
		if (PrivateRef pool = ledger.route(block))
			result = pinned_private_alloc(pool.get(), size, stream, &block.ptr);
		else
			result = pinned_alloc_async(pool_of(device), size, stream, &block.ptr);
		if (result == -ENOMEM)
			out_of_memory(device, size);
		check(result);
		ledger.add(block);
		block_report(block, block.rounded());
		return block.ptr;
	}

	[[noreturn]] void out_of_memory(DeviceIndex device, size_t size)
	{
		std::string reason = pinned_last_error();
		pinned_pool *pool = pool_of(device);
		size_t free_bytes = 0;
		size_t total_bytes = 0;

		pinned_pool_memory(pool, &free_bytes, &total_bytes);
		ledger.with_stats(device, [](DeviceStats &stats) { stats.num_ooms++; });
		c10::reportOutOfMemoryToProfiler(size, allocated_bytes(device),
						 stats_of(pool).reserved_bytes,
						 cuda_device(device));

		std::unique_lock guard(observers_mutex);
		auto to_call = observers;

		guard.unlock();
		for (auto &observer : to_call)
			observer(device, size, total_bytes, free_bytes);
		/* Training frameworks look for these first words. */
		C10_THROW_ERROR(OutOfMemoryError,
				c10::str("CUDA out of memory. Tried to allocate ",
					 c10::CachingAllocator::format_size(size), " on GPU ",
					 int(device), ". libpinned: ", reason));
	}

	static void stats_reset(DeviceIndex device, void (c10::CachingAllocator::Stat::*reset)())
	{
		ledger.with_stats(device, [&](DeviceStats &stats) {
			for (StatArray *array : { &stats.allocation, &stats.allocated_bytes,
						  &stats.requested_bytes, &stats.reserved_bytes })
				for (auto &stat : *array)
					(stat.*reset)();
		});
	}

	std::atomic<int> device_count{};
	std::mutex observers_mutex;
	std::vector<cca::OutOfMemoryObserver> observers;
};

void fork_prepare()
{
	ledger.mutex.lock();
}

void fork_finish()
{
	ledger.mutex.unlock();
}

} // namespace
} // namespace pinned_shim

/* Returns 0 if PyTorch has already started the allocator that it has. */
extern "C" int pinned_torch_install_device(void)
{
	using namespace pinned_shim;

	if (cca::get()->initialized())
		return 0;

	auto *allocator = new DeviceAllocator;

	/* A forked worker may drop CUDA tensors that it has inherited. */
	pthread_atfork(fork_prepare, fork_finish, fork_finish);
	cca::allocator.store(allocator);
	c10::SetAllocator(at::kCUDA, allocator, 1);
	return 1;
}
