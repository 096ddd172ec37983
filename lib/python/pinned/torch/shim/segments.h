/* SPDX-License-Identifier: MIT */
/*
 * A device pool as PyTorch's tools expect to see it: segments that are cut into blocks.
 *
 * A segment is a run of mapped addresses, which grows and splits as PyTorch's
 * expandable ones do, or else one range from cuMemAlloc.
 */
#ifndef PINNED_SHIM_SEGMENTS_H
#define PINNED_SHIM_SEGMENTS_H

#include <map>
#include <vector>

#include "stock.h"

namespace pinned_shim
{

/* PyTorch counts a block as this long, whatever slack the pool has given it. */
inline size_t rounded(size_t size)
{
	return (size + 511) & ~size_t(511);
}

using BlocksByAddress = std::map<uintptr_t, cca::BlockInfo>;

class Segments
{
      public:
	size_t count() const
	{
		return all.size();
	}

	void add(uintptr_t start, size_t size, bool expandable)
	{
		auto added = all.insert_or_assign(start, Segment{ start + size, expandable }).first;

		join_next(added);
		if (added != all.begin())
			join_next(std::prev(added));
	}

	void remove(uintptr_t start, size_t size)
	{
		uintptr_t end = start + size;
		auto next = all.lower_bound(end);

		while (next != all.begin() && std::prev(next)->second.end > start) {
			auto [cut_start, cut] = *std::prev(next);

			next = all.erase(std::prev(next));
			if (cut.end > end)
				next = all.emplace(end, cut).first;
			if (cut_start < start)
				next = all.emplace(cut_start, Segment{ start, cut.expandable })
					       .first;
		}
	}

	/* Appends the segments with @blocks in them, and idle blocks for the gaps. */
	void describe(int device, const BlocksByAddress &blocks, std::vector<cca::SegmentInfo> &out)
	{
		/* The pool may have mapped some memory before PyTorch first used it. */
		for (auto &[start, block] : blocks) {
			auto above = all.upper_bound(start);

			if (above == all.begin() ||
			    std::prev(above)->second.end < start + block.size) {
				remove(start, block.size);
				add(start, block.size, true);
			}
		}
		for (auto &[start, segment] : all) {
			cca::SegmentInfo &info = out.emplace_back();

			info.device = DeviceIndex(device);
			info.address = start;
			info.is_large = true;
			info.is_expandable = segment.expandable;
			for (auto block = blocks.lower_bound(start);
			     block != blocks.end() && block->first < segment.end; ++block) {
				pad(info, block->first);
				append(info, block->second);
			}
			pad(info, segment.end);
		}
	}

      private:
	struct Segment {
		uintptr_t end;
		bool expandable;
	};

	void join_next(std::map<uintptr_t, Segment>::iterator first)
	{
		auto second = all.find(first->second.end);

		if (second == all.end() || !first->second.expandable || !second->second.expandable)
			return;
		first->second.end = second->second.end;
		all.erase(second);
	}

	static void append(cca::SegmentInfo &info, const cca::BlockInfo &block)
	{
		info.blocks.push_back(block);
		info.total_size += block.size;
		info.allocated_size += block.allocated ? block.size : 0;
		info.active_size += block.active ? block.size : 0;
		info.requested_size += block.requested_size;
	}

	static void pad(cca::SegmentInfo &info, uintptr_t until)
	{
		cca::BlockInfo idle;

		if (until <= info.address + info.total_size)
			return;
		idle.size = until - info.address - info.total_size;
		append(info, idle);
	}

	std::map<uintptr_t, Segment> all; /* by their first address */
};

} // namespace pinned_shim

#endif
