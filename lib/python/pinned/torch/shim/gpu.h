/* SPDX-License-Identifier: MIT */
/*
 * Two allocators hold a GPU's memory. Our default pool has the ordinary tensors, and PyTorch's own
 * allocator has those of CUDA graphs and MemPools. This class gives the two one set of statistics
 * and one limit.
 */
#ifndef PINNED_SHIM_GPU_H
#define PINNED_SHIM_GPU_H

#include <c10/cuda/CUDAGuard.h>

#include "driver.h"
#include "history.h"
#include "segments.h"
#include "tally.h"

namespace pinned_shim
{

using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;

constexpr size_t ALL = size_t(StatType::AGGREGATE);
constexpr size_t SMALL = size_t(StatType::SMALL_POOL);
constexpr size_t LARGE = size_t(StatType::LARGE_POOL);
constexpr size_t CLASSES = size_t(StatType::NUM_TYPES);

class Gpu
{
      public:
	Gpu(DeviceIndex device, cca::CUDAAllocator *replaced) : index(device), stock(replaced)
	{
	}

	const DeviceIndex index;
	std::atomic<int64_t> retries{}, failures{};

	/* The stack of the allocation that this thread is making, for the segments that it maps. */
	static inline thread_local const Context *allocating;

	/* NULL until it is needed, since asking about an unused GPU must not create a context. */
	pinned_pool *pool_if_started() const
	{
		return started.load(std::memory_order_acquire);
	}

	pinned_pool *pool()
	{
		pinned_pool *pool = pool_if_started();

		return C10_LIKELY(pool) ? pool : pool_start();
	}

	/* ---- Statistics ---- */

	void count_alloc(size_t size)
	{
		auto &share = tally.share();

		for (size_t type : { ALL, class_of(size) }) {
			share.add(TENSORS + type, 1);
			share.add(ALLOCATED + type, rounded(size));
			share.add(REQUESTED + type, size);
		}
		if (C10_UNLIKELY(remapped.load(std::memory_order_relaxed)))
			pool_follow();
	}

	void count_free(size_t size)
	{
		auto &share = tally.share();

		for (size_t type : { ALL, class_of(size) }) {
			share.remove(TENSORS + type, 1);
			share.remove(ALLOCATED + type, rounded(size));
			share.remove(REQUESTED + type, size);
		}
	}

	int64_t allocated_bytes()
	{
		return tally.read(ALLOCATED + ALL).current;
	}

	int64_t reserved_bytes()
	{
		std::lock_guard guard(mutex);

		return reserved[ALL].current;
	}

	/* Catches up with the pool's figures, and returns them. */
	pinned_stats pool_follow()
	{
		remapped = false;

		pinned_stats now = pool_if_started() ? stats_of(pool()) : pinned_stats{};
		std::lock_guard guard(mutex);

		pool_reserved = now.reserved_bytes;
		totals_update();
		return now;
	}

	/* The same for PyTorch's allocator. Call it after every change, or peaks are missed. */
	DeviceStats stock_follow()
	{
		DeviceStats now = stock->getDeviceStats(index);
		auto &share = tally.share();
		std::unique_lock guard(mutex);
		bool resized = now.reserved_bytes[ALL].current != seen.reserved_bytes[ALL].current;

		for (auto [counter, figures] : tallied) {
			for (size_t type = 0; type < CLASSES; type++) {
				const Stat &latest = (now.*figures)[type];
				Stat &counted = (seen.*figures)[type];

				/* Another thread may have counted newer figures already. */
				share.remove(counter + type, advance(counted.freed, latest.freed));
				share.add(counter + type,
					  advance(counted.allocated, latest.allocated));
			}
		}
		seen.reserved_bytes = now.reserved_bytes;
		seen.segment = now.segment;
		totals_update();
		guard.unlock();
		if (resized && limit)
			pool_limit();
		return now;
	}

	DeviceStats stats()
	{
		int64_t pending = pool_follow().pending_bytes;
		DeviceStats stats = stock_follow();

		for (size_t type = 0; type < CLASSES; type++) {
			int64_t waiting = stats.active_bytes[type].current -
					  stats.allocated_bytes[type].current +
					  (type == SMALL ? 0 : pending);

			for (auto [counter, figures] : tallied)
				(stats.*figures)[type] = tally.read(counter + type);
			stats.active[type] = stats.allocation[type];

			Stat &active = stats.active_bytes[type] = stats.allocated_bytes[type];

			active.current += waiting;
			active.freed -= std::min(waiting, active.freed);
			active.peak = std::max(active.peak, active.current);
		}

		std::lock_guard guard(mutex);

		stats.reserved_bytes = reserved;
		stats.segment = segment_count;
		stats.num_device_alloc += maps;
		stats.num_device_free += unmaps;
		stats.num_alloc_retries += retries;
		stats.num_ooms = failures;
		return stats;
	}

	void reset_accumulated()
	{
		stats();
		stock->resetAccumulatedStats(index);
		tally.reset_accumulated();

		std::lock_guard guard(mutex);

		for (StatArray *figures : { &reserved, &segment_count, &seen.allocation,
					    &seen.allocated_bytes, &seen.requested_bytes })
			for (Stat &stat : *figures)
				stat.reset_accumulated();
		maps = unmaps = retries = failures = 0;
	}

	void reset_peaks()
	{
		stats();
		stock->resetPeakStats(index);
		tally.reset_peaks();
		if (pool_if_started())
			check(pinned_pool_reset_peaks(pool()));

		std::lock_guard guard(mutex);

		for (StatArray *figures : { &reserved, &segment_count })
			for (Stat &stat : *figures)
				stat.reset_peak();
	}

	Segments segments_now()
	{
		std::lock_guard guard(mutex);

		return segments;
	}

	/* ---- The limit: each allocator may have what the other leaves of it ---- */

	/* The GPU's free and total bytes. */
	std::pair<size_t, size_t> memory() const
	{
		c10::cuda::CUDAGuard guard(index);
		c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
		std::pair<size_t, size_t> bytes;

		C10_CUDA_CHECK(cudaMemGetInfo(&bytes.first, &bytes.second));
		return bytes;
	}

	/* The lower of our limit and the pool's own device_max, or else all of the GPU. */
	size_t allowed_bytes()
	{
		size_t bytes = limit;

		if (!bytes)
			check(pinned_pool_memory(pool(), nullptr, &bytes));
		return bytes;
	}

	void limit_set(double fraction)
	{
		capacity = memory().second;
		limit = fraction < 1 ? std::max<size_t>(1, fraction * capacity) : 0;
		pool_limit();
	}

	/* Call it before PyTorch's allocator allocates. */
	void stock_limit()
	{
		if (remapped)
			pool_follow();

		std::unique_lock guard(mutex);
		double fraction = limit ? double(left_by(pool_reserved)) / capacity : 1;

		if (std::exchange(stock_fraction, fraction) == fraction)
			return;
		guard.unlock();

		c10::cuda::CUDAGuard device_guard(index);
		c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);

		stock->setMemoryFraction(fraction, index);
	}

      private:
	/* Each is the first of three counters: for all tensors, the small and the large ones. */
	enum Counter : size_t {
		TENSORS = 0,
		ALLOCATED = CLASSES,
		REQUESTED = 2 * CLASSES,
		COUNTERS = 3 * CLASSES,
	};

	static constexpr std::pair<size_t, StatArray DeviceStats::*> tallied[] = {
		{ TENSORS, &DeviceStats::allocation },
		{ ALLOCATED, &DeviceStats::allocated_bytes },
		{ REQUESTED, &DeviceStats::requested_bytes },
	};

	static size_t class_of(size_t size)
	{
		return size <= 1 << 20 ? SMALL : LARGE; /* where PyTorch draws the line */
	}

	/* Raises @total to @latest, and returns by how much. */
	static int64_t advance(int64_t &total, int64_t latest)
	{
		int64_t step = std::max<int64_t>(0, latest - total);

		total += step;
		return step;
	}

	/* PyTorch registers memory with NCCL only in segments that never grow. */
	static bool nccl_registers_segments()
	{
		const char *value = getenv("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");

		if (!value)
			value = getenv("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");
		return value && *value && strchr("1yYtT", *value);
	}

	/* Every step may be repeated, so threads that race here need no lock. */
	C10_NOINLINE pinned_pool *pool_start()
	{
		pinned_pool *pool = pool_of(index);

		/* Programs written for PyTorch's allocator rely on this rule of it. */
		check(pinned_pool_set(pool, "reuse:stream"));
		if (nccl_registers_segments())
			check(pinned_pool_set(pool, "device_backend:malloc"));
		check(pinned_pool_set_map_hook(pool, map_hook, this));
		started.store(pool, std::memory_order_release);
		return pool;
	}

	static void map_hook(pinned_pool *, void *ptr, size_t size, int mapped, void *gpu) noexcept
	{
		try {
			static_cast<Gpu *>(gpu)->segments_change(ptr, size, mapped);
		} catch (const std::exception &error) {
			/* A tracker has failed, and the pool cannot pass an exception on. */
			TORCH_WARN_ONCE("libpinned: a segment could not be tracked: ",
					error.what());
		}
	}

	void segments_change(void *ptr, size_t size, bool mapped)
	{
		bool expandable = is_mapped_in_pieces(ptr);
		std::unique_lock guard(mutex);

		if (mapped)
			segments.add(uintptr_t(ptr), size, expandable);
		else
			segments.remove(uintptr_t(ptr), size);
		(mapped ? maps : unmaps)++;
		totals_update();
		remapped = true;
		guard.unlock();
		if (!history.wanted())
			return;

		auto added = expandable ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_ALLOC;
		auto removed = expandable ? TraceEntry::SEGMENT_UNMAP : TraceEntry::SEGMENT_FREE;

		history.add(mapped ? added : removed, index, ptr, size, nullptr,
			    allocating ? *allocating : nullptr);
	}

	/*
	 * Call this with the lock held. The pool has no figure for small blocks, so all of its
	 * memory counts as large.
	 */
	void totals_update()
	{
		for (size_t type = 0; type < CLASSES; type++) {
			bool ours = type != SMALL;

			stat_follow(reserved[type],
				    seen.reserved_bytes[type].current + ours * pool_reserved);
			stat_follow(segment_count[type],
				    seen.segment[type].current + ours * segments.count());
		}
	}

	size_t left_by(size_t other) const
	{
		size_t bytes = limit;

		return bytes > other ? bytes - other : 1;
	}

	/* A lower cap makes the pool unmap memory and call map_hook(), which takes the lock. */
	void pool_limit()
	{
		std::lock_guard in_turn(limiting);
		std::unique_lock guard(mutex);
		size_t room = left_by(seen.reserved_bytes[ALL].current);
		std::string setting = "device_max:" + (limit ? std::to_string(room) : "none");

		guard.unlock();
		check(pinned_pool_set(pool(), setting.c_str()));
	}

	cca::CUDAAllocator *const stock;
	std::atomic<pinned_pool *> started{};
	std::atomic<bool> remapped{}; /* since pool_reserved was read */
	std::atomic<size_t> limit{}; /* 0 for none */
	std::atomic<size_t> capacity{}; /* the GPU's, known once there is a limit */
	Tally<COUNTERS> tally;
	std::mutex limiting; /* keeps an older cap from overwriting a newer one */

	std::mutex mutex; /* guards the rest */
	Segments segments;
	size_t pool_reserved = 0;
	DeviceStats seen; /* those figures of PyTorch's allocator that have been counted */
	StatArray reserved, segment_count;
	int64_t maps = 0, unmaps = 0;
	double stock_fraction = 1;
};

} // namespace pinned_shim

#endif
