/* SPDX-License-Identifier: MIT */
/*
 * What PyTorch expects its device allocator to remember, beyond what the pools
 * do: each block's device and streams, private pools by id, and its counters.
 */
#ifndef PINNED_SHIM_LEDGER_H
#define PINNED_SHIM_LEDGER_H

#include <algorithm>
#include <map>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include <c10/core/CachingDeviceAllocator.h>

#include "common.h"

namespace pinned_shim
{

using c10::MempoolId_t;
using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;
using c10::CachingDeviceAllocator::DeviceStats;
using StreamFilter = std::function<bool(CUstream_st *)>;
using PrivateRef = std::shared_ptr<pinned_private>;
/* With its device, since every GPU's default stream has the same null handle. */
using DeviceStream = std::pair<int, CUstream_st *>;

struct Block {
	void *ptr = nullptr;
	size_t size = 0;
	int device = 0;
	CUstream_st *stream = nullptr;
	MempoolId_t owner{ 0, 0 };
	std::vector<DeviceStream> other_streams;
	bool live = true;
	int checkpoints = 0; /* these keep it from the pool even when it is not live */

	size_t rounded() const
	{
		return (size + 511) & ~size_t(511);
	}
};

class Ledger
{
      public:
	void init(int device_count)
	{
		std::lock_guard guard(mutex);

		if (devices.size() < size_t(device_count))
			devices.resize(device_count);
	}

	/* ---- Blocks ---- */

	void add(Block block)
	{
		std::lock_guard guard(mutex);

		count(block, &c10::CachingAllocator::Stat::increase);
		blocks.emplace(block.ptr, std::move(block));
	}

	/* Ends a block's life and returns it. It is the caller's unless checkpoints hold it. */
	Block remove(void *ptr)
	{
		std::lock_guard guard(mutex);
		Block &block = live_block(ptr);

		set_live(block, false);
		if (block.checkpoints)
			return block;
		return std::move(blocks.extract(ptr).mapped());
	}

	void add_stream(void *ptr, DeviceStream stream)
	{
		std::lock_guard guard(mutex);
		Block &block = live_block(ptr);
		auto &others = block.other_streams;

		if (stream != DeviceStream{ block.device, block.stream } &&
		    !std::count(others.begin(), others.end(), stream))
			others.push_back(stream);
	}

	size_t size_of(void *ptr)
	{
		std::lock_guard guard(mutex);

		return live_block(ptr).rounded();
	}

	/* Runs @fn on the device's counters, under the lock. */
	template <typename Fn> auto with_stats(int device, Fn fn)
	{
		std::lock_guard guard(mutex);

		return fn(device_at(device).stats);
	}

	/* ---- Private pools ---- */

	void pool_retain(int device, MempoolId_t id)
	{
		pinned_pool *parent = pool_of(device);
		std::lock_guard guard(mutex);
		auto &pools = device_at(device).pools;

		if (!pools.count(id)) {
			pinned_private *created;

			check(pinned_private_create(parent, 0, &created));
			pools[id].handle = PrivateRef(created, pinned_private_release);
		}
		pools[id].uses++;
	}

	void pool_release(int device, MempoolId_t id)
	{
		PrivateRef last; /* dropped after the lock */
		std::lock_guard guard(mutex);
		Private &pool = private_at(device, id);

		if (--pool.uses)
			return;
		last = std::move(pool.handle);
		device_at(device).pools.erase(id);
	}

	int pool_uses(int device, MempoolId_t id)
	{
		std::lock_guard guard(mutex);

		return private_at(device, id).uses;
	}

	PrivateRef pool_handle(int device, MempoolId_t id)
	{
		std::lock_guard guard(mutex);

		return private_at(device, id).handle;
	}

	void route_begin(int device, MempoolId_t id, StreamFilter filter)
	{
		std::lock_guard guard(mutex);
		Device &state = device_at(device);

		TORCH_CHECK(state.route_find(id) == state.routes.end(),
			    "libpinned: allocations are already being sent to this memory pool");
		state.routes.push_back({ id, std::move(filter), private_at(device, id).handle });
		route_count++;
	}

	void route_end(int device, MempoolId_t id)
	{
		std::lock_guard guard(mutex);
		Device &state = device_at(device);
		auto route = state.route_find(id);

		TORCH_CHECK(route != state.routes.end(),
			    "libpinned: no allocations are being sent to this memory pool");
		state.routes.erase(route);
		route_count--;
	}

	/* A graph is being captured, or a MemPool is in use. */
	bool routing() const
	{
		return route_count;
	}

	/* The private pool that an allocation belongs in, if any. The innermost route wins. */
	PrivateRef route(Block &block)
	{
		if (!routing())
			return nullptr;

		std::lock_guard guard(mutex);
		auto &routes = device_at(block.device).routes;

		for (auto route = routes.rbegin(); route != routes.rend(); ++route) {
			if (route->filter(block.stream)) {
				block.owner = route->id;
				return route->handle;
			}
		}
		return nullptr;
	}

	/*
	 * ---- Checkpoints ----
	 *
	 * torch.compile's graph trees save a private pool's set of live blocks and
	 * later bring it back. A pool cannot allocate at a given address, so a
	 * checkpoint holds on to its blocks, and restoring only changes the ledger.
	 */

	std::unordered_set<void *> live_in(int device, MempoolId_t id)
	{
		std::lock_guard guard(mutex);

		return live_set(device, id);
	}

	std::unordered_set<void *> checkpoint_take(int device, MempoolId_t id)
	{
		std::lock_guard guard(mutex);
		auto held = live_set(device, id);

		for (void *ptr : held)
			blocks.at(ptr).checkpoints++;
		return held;
	}

	void checkpoint_revive(const std::unordered_set<void *> &held)
	{
		std::lock_guard guard(mutex);

		for (void *ptr : held)
			set_live(blocks.at(ptr), true);
	}

	/* Returns the blocks that nothing holds any more. */
	std::vector<Block> checkpoint_drop(const std::unordered_set<void *> &held)
	{
		std::lock_guard guard(mutex);
		std::vector<Block> unheld;

		for (void *ptr : held) {
			Block &block = blocks.at(ptr);

			if (!--block.checkpoints && !block.live)
				unheld.push_back(std::move(blocks.extract(ptr).mapped()));
		}
		return unheld;
	}

	/* Never held while a pool grows, waits or frees. */
	std::mutex mutex;

      private:
	struct Private {
		PrivateRef handle;
		int uses = 0;
	};

	struct Route {
		MempoolId_t id;
		StreamFilter filter;
		PrivateRef handle;
	};

	struct Device {
		DeviceStats stats;
		std::map<MempoolId_t, Private> pools;
		std::vector<Route> routes;

		std::vector<Route>::iterator route_find(MempoolId_t id)
		{
			return std::find_if(routes.begin(), routes.end(),
					    [&](const Route &route) { return route.id == id; });
		}
	};

	Device &device_at(int device)
	{
		TORCH_CHECK(size_t(device) < devices.size(), "Invalid device argument ", device,
			    ": it does not exist, or CUDA has not been initialised");
		return devices[device];
	}

	Private &private_at(int device, MempoolId_t id)
	{
		auto &pools = device_at(device).pools;
		auto found = pools.find(id);

		TORCH_CHECK(found != pools.end(), "libpinned: device ", device,
			    " has no memory pool (", id.first, ", ", id.second, ")");
		return found->second;
	}

	Block &live_block(void *ptr)
	{
		auto found = blocks.find(ptr);

		TORCH_CHECK(found != blocks.end() && found->second.live,
			    "libpinned: invalid device pointer: ", ptr);
		return found->second;
	}

	std::unordered_set<void *> live_set(int device, MempoolId_t id)
	{
		std::unordered_set<void *> live;

		for (auto &[ptr, block] : blocks)
			if (block.live && block.device == device && block.owner == id)
				live.insert(ptr);
		return live;
	}

	void set_live(Block &block, bool live)
	{
		using c10::CachingAllocator::Stat;

		if (block.live != live)
			count(block, live ? &Stat::increase : &Stat::decrease);
		block.live = live;
	}

	void count(const Block &block, void (c10::CachingAllocator::Stat::*change)(size_t))
	{
		constexpr size_t small_limit = 1 << 20; /* where PyTorch draws the line */
		DeviceStats &stats = device_at(block.device).stats;
		auto kind = block.size <= small_limit ? StatType::SMALL_POOL : StatType::LARGE_POOL;

		for (size_t i : { size_t(StatType::AGGREGATE), size_t(kind) }) {
			(stats.allocation[i].*change)(1);
			(stats.allocated_bytes[i].*change)(block.rounded());
			(stats.requested_bytes[i].*change)(block.size);
		}
	}

	std::unordered_map<void *, Block> blocks;
	std::vector<Device> devices;
	std::atomic<int> route_count{};
};

} // namespace pinned_shim

#endif
