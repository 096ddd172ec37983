/* SPDX-License-Identifier: MIT */
#ifndef PINNED_SHIM_COMMON_H
#define PINNED_SHIM_COMMON_H

#include <cerrno>

#include <c10/core/Allocator.h>
#include <pinned.h>
#include <torch/version.h>

/* Whether the shim is being compiled for PyTorch 2.@minor or a later release. */
#define SINCE(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace pinned_shim
{

using c10::CachingAllocator::Stat;

/* Turns the library's failure into the exception that PyTorch's users catch. */
inline void check(int result)
{
	TORCH_CHECK_WITH(OutOfMemoryError, result != -ENOMEM, "libpinned: ", pinned_last_error());
	TORCH_CHECK(result >= 0, "libpinned: ", pinned_last_error());
}

inline pinned_pool *pool_of(int device)
{
	pinned_pool *pool;

	check(pinned_default_pool(device, &pool));
	return pool;
}

inline pinned_stats stats_of(pinned_pool *pool)
{
	pinned_stats stats{};

	stats.size = sizeof(stats);
	check(pinned_pool_stats(pool, &stats));
	return stats;
}

/* Brings a PyTorch counter up to a figure that is kept elsewhere. */
inline void stat_follow(Stat &stat, int64_t current)
{
	if (current > stat.current)
		stat.increase(current - stat.current);
	else
		stat.decrease(stat.current - current);
}

/* Describes the live block that starts at @ptr, if @pool has one. It takes no lock. */
inline bool block_query(pinned_pool *pool, const void *ptr, pinned_block_info &block)
{
	block.size = sizeof(block);
	return !pinned_block_query(pool, ptr, &block);
}

} // namespace pinned_shim

/* Shows which copy of the library the dynamic linker has bound this shim to. */
extern "C" const char *pinned_torch_library(void)
{
	return pinned_version();
}

#endif
