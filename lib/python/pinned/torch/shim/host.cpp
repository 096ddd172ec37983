// SPDX-License-Identifier: MIT
/* PyTorch's pinned allocator, on the default host pool. */
#include <pthread.h>

#include <atomic>
#include <set>

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "common.h"

namespace pinned_shim
{
namespace
{

/* Has no lock, which a forked worker that drops an inherited tensor could find held. */
class AtomicStat
{
      public:
	void increase(int64_t amount)
	{
		int64_t now = current += amount;
		int64_t seen = peak;

		allocated += amount;
		while (now > seen && !peak.compare_exchange_weak(seen, now))
			;
	}

	void decrease(int64_t amount)
	{
		current -= amount;
		freed += amount;
	}

	void reset_accumulated()
	{
		allocated = freed = 0;
	}

	void reset_peak()
	{
		peak = current.load();
	}

	at::Stat read() const
	{
		return { current, peak, allocated, freed };
	}

      private:
	std::atomic<int64_t> current{}, peak{}, allocated{}, freed{};
};

AtomicStat active_requests, active_bytes;

/* The host pools that Python has made. None is destroyed while the lock is held. */
struct OwnPools {
	std::mutex mutex;
	std::set<pinned_pool *> all;
};

OwnPools *own_pools;

/* Runs again in a forked child, which cannot use those pools and could find the lock held. */
void own_pools_start()
{
	own_pools = new OwnPools;
}

CUstream_st *handle_of(c10::Stream stream)
{
	return static_cast<CUstream_st *>(stream.native_handle());
}

/* Returns false if @ptr is not the pool's. */
bool work_record(pinned_pool *pool, void *ptr, c10::Stream stream)
{
	if (pinned_find(pool, ptr, nullptr, nullptr))
		return false;
	check(pinned_record_work(pool, ptr, handle_of(stream)));
	return true;
}

/* In a forked child, the block is the parent's and stays untouched. */
void block_free(void *ptr)
{
	pinned_pool *pool;
	size_t size;

	if (pinned_default_pool(PINNED_HOST, &pool) || pinned_find(pool, ptr, nullptr, &size))
		return;
	active_requests.decrease(1);
	active_bytes.decrease(size);
	pinned_free(pool, ptr);
}

class HostAllocator final : public at::HostAllocator
{
      public:
	explicit HostAllocator(at::HostAllocator *replaced) : previous(replaced)
	{
	}

	at::DataPtr allocate(size_t size) override
	{
		pinned_pool *pool = pool_of(PINNED_HOST);
		void *ptr;

		/* Naming the capturing stream keeps the block for as long as the graph. */
		if (CUstream_st *stream = capturing_stream())
			check(pinned_alloc_async(pool, size, stream, &ptr));
		else
			check(pinned_alloc(pool, size, &ptr));
		if (ptr) {
			active_requests.increase(1);
			active_bytes.increase(size);
		}
		return { ptr, ptr, block_free, at::kCPU };
	}

	c10::DeleterFnPtr raw_deleter() const override
	{
		return block_free;
	}

	void copy_data(void *dest, const void *src, size_t count) const override
	{
		default_copy_data(dest, src, count);
	}

	/*
	 * Comes after a copy has been queued. Going by address also covers views,
	 * NumPy arrays of any pool and the DataLoader's shared regions.
	 */
	bool record_event(void *ptr, void *ctx, c10::Stream stream) override
	{
		if (work_record(pool_of(PINNED_HOST), ptr, stream) ||
		    previous->record_event(ptr, ctx, stream))
			return true;

		std::lock_guard guard(own_pools->mutex);

		for (pinned_pool *pool : own_pools->all)
			if (work_record(pool, ptr, stream))
				return true;
		return false;
	}

	void empty_cache() override
	{
		pinned_pool *pool = pool_of(PINNED_HOST);

		get_stats(); /* so that what is released counts as freed */
		check(pinned_trim(pool, 0));
		get_stats();
		previous->empty_cache();
	}

	at::HostStats get_stats() override
	{
		pinned_stats now = stats_of(pool_of(PINNED_HOST));
		std::lock_guard guard(mutex);
		at::HostStats stats;

		stat_follow(reserved, now.reserved_bytes, now.peak_reserved_bytes);
		stats.allocated_bytes = reserved;
		stats.active_bytes = active_bytes.read();
		stats.allocations = stats.active_requests = active_requests.read();
		stats.num_host_alloc = stats.allocations.allocated;
		stats.num_host_free = stats.allocations.freed;
		stats.host_alloc_time.total = (now.fault_ns + now.register_ns - reset_ns) / 1000;
		stats.host_alloc_time.count = stats.num_host_alloc;
		return stats;
	}

	void reset_accumulated_stats() override
	{
		pinned_stats now = stats_of(pool_of(PINNED_HOST));
		std::lock_guard guard(mutex);

		stat_follow(reserved, now.reserved_bytes, now.peak_reserved_bytes);
		reserved.reset_accumulated();
		active_requests.reset_accumulated();
		active_bytes.reset_accumulated();
		reset_ns = now.fault_ns + now.register_ns;
	}

	void reset_peak_stats() override
	{
		check(pinned_pool_reset_peaks(pool_of(PINNED_HOST)));
		active_requests.reset_peak();
		active_bytes.reset_peak();
	}

	/* Only graphs call these, so the captures of both allocators are announced here. */
	void begin_allocate_to_pool(c10::MempoolId_t id,
				    std::function<bool(c10::Stream)> filter) override
	{
		previous->begin_allocate_to_pool(id, filter);

		std::lock_guard guard(mutex);

		captures.emplace_back(id, std::move(filter));
		capturing = true;
		pinned_capture_begin();
	}

	void end_allocate_to_pool(c10::MempoolId_t id) override
	{
		previous->end_allocate_to_pool(id);

		std::lock_guard guard(mutex);
		auto found = std::find_if(captures.begin(), captures.end(),
					  [&](auto &capture) { return capture.first == id; });

		if (found == captures.end())
			return;
		captures.erase(found);
		capturing = !captures.empty();
		pinned_capture_end();
	}

	void release_pool(c10::MempoolId_t id) override
	{
		previous->release_pool(id);
	}

      private:
	CUstream_st *capturing_stream()
	{
		if (!capturing)
			return nullptr;

		const auto *cuda = c10::impl::getDeviceGuardImpl(at::kCUDA);
		c10::Stream stream = cuda->getStream(cuda->getDevice());
		std::lock_guard guard(mutex);

		for (auto &capture : captures)
			if (capture.second(stream))
				return handle_of(stream);
		return nullptr;
	}

	/* Still owns the tensors that were pinned before the switch. */
	at::HostAllocator *const previous;
	std::atomic<bool> capturing{};

	std::mutex mutex; /* guards the rest */
	std::vector<std::pair<c10::MempoolId_t, std::function<bool(c10::Stream)>>> captures;
	at::Stat reserved;
	uint64_t reset_ns = 0;
};

} // namespace
} // namespace pinned_shim

extern "C" void pinned_torch_install_host(void)
{
	/* Never deleted: tensors outlive static destructors. */
	auto *allocator = new pinned_shim::HostAllocator(at::getHostAllocator(at::kCUDA));

	pinned_shim::own_pools_start();
	pthread_atfork(nullptr, nullptr, pinned_shim::own_pools_start);
	at::setHostAllocator(at::kCUDA, allocator, 1);
}

/* Starts or stops tracking the copies from a host pool other than the default one. */
extern "C" void pinned_torch_watch_pool(pinned_pool *pool, bool alive)
{
	std::lock_guard guard(pinned_shim::own_pools->mutex);

	if (alive)
		pinned_shim::own_pools->all.insert(pool);
	else
		pinned_shim::own_pools->all.erase(pool);
}
