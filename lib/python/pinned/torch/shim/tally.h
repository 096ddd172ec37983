/* SPDX-License-Identifier: MIT */
/*
 * The counters behind PyTorch's statistics. We keep our own, because a pool cannot tell tensors
 * from the blocks of its other users.
 *
 * They give exact peaks, yet seldom take a lock. Each thread counts in a share of its own, which
 * has a limit, and locks only when it passes that limit. The limits add up to no more than the peak
 * so far, so a new peak always takes some thread past its limit.
 */
#ifndef PINNED_SHIM_TALLY_H
#define PINNED_SHIM_TALLY_H

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <mutex>

#include "common.h"

namespace pinned_shim
{

/* Never destroy one: threads and tensors outlive static destructors. */
template <size_t COUNTERS> class Tally
{
	struct Part {
		std::atomic<int64_t> added{}, removed{}; /* only the share's thread writes these */
		std::atomic<int64_t> limit{}; /* written under the lock */

		int64_t net() const
		{
			return added.load(std::memory_order_relaxed) -
			       removed.load(std::memory_order_relaxed);
		}

		int64_t spare() const
		{
			return limit.load(std::memory_order_relaxed) - net();
		}
	};

      public:
	class alignas(64) Share
	{
	      public:
		explicit Share(Tally &whole) : tally(whole)
		{
		}

		void add(size_t counter, int64_t amount)
		{
			Part &part = parts[counter];

			advance(part.added, amount);
			if (C10_UNLIKELY(part.spare() < 0))
				tally.limit_raise(part, counter);
		}

		void remove(size_t counter, int64_t amount)
		{
			advance(parts[counter].removed, amount);
		}

	      private:
		friend Tally;

		static void advance(std::atomic<int64_t> &total, int64_t amount)
		{
			total.store(total.load(std::memory_order_relaxed) + amount,
				    std::memory_order_relaxed);
		}

		Tally &tally;
		std::array<Part, COUNTERS> parts;
		std::atomic<bool> taken{};
	};

	Tally()
	{
		/* A share outlives its thread, with its totals, and serves the next new one. */
		pthread_key_create(&key,
				   [](void *share) { static_cast<Share *>(share)->taken = false; });
	}

	/* The calling thread's. */
	Share &share()
	{
		void *own = pthread_getspecific(key);

		return C10_LIKELY(own) ? *static_cast<Share *>(own) : share_take();
	}

	Stat read(size_t counter)
	{
		std::lock_guard guard(mutex);
		Stat stat = sum(counter);

		stat.allocated -= forgotten[counter].allocated;
		stat.freed -= forgotten[counter].freed;
		return stat;
	}

	void reset_accumulated()
	{
		std::lock_guard guard(mutex);

		for (size_t counter = 0; counter < COUNTERS; counter++)
			forgotten[counter] = sum(counter);
	}

	void reset_peaks()
	{
		std::lock_guard guard(mutex);

		for (size_t counter = 0; counter < COUNTERS; counter++) {
			peaks[counter] = 0;
			for (Share &share : shares)
				peaks[counter] += share.parts[counter].limit =
					share.parts[counter].net();
		}
	}

	/* Public so that it can be held across a fork. */
	std::mutex mutex;

      private:
	C10_NOINLINE Share &share_take()
	{
		std::lock_guard guard(mutex);
		auto unused = std::find_if(shares.begin(), shares.end(),
					   [](Share &share) { return !share.taken; });
		Share &share = unused != shares.end() ? *unused : shares.emplace_back(*this);

		share.taken = true;
		pthread_setspecific(key, &share);
		return share;
	}

	/* Also brings the peak up to date. */
	Stat sum(size_t counter)
	{
		Stat stat;

		for (Share &share : shares) {
			stat.allocated += share.parts[counter].added;
			stat.freed += share.parts[counter].removed;
		}
		stat.current = stat.allocated - stat.freed;
		stat.peak = peaks[counter] = std::max(peaks[counter], stat.current);
		return stat;
	}

	/*
	 * Raises the limit of @own to the peak less the other threads' limits. If that is too
	 * little, it lowers the limits of the threads with most to spare. It takes at least half of
	 * what they can spare, so that a thread that allocates what another frees seldom has to
	 * come here.
	 */
	C10_NOINLINE void limit_raise(Part &own, size_t counter)
	{
		std::lock_guard guard(mutex);

		for (;;) {
			int64_t left = sum(counter).peak;
			Part *richest = nullptr;
			int64_t most = 0;

			for (Share &share : shares) {
				Part &part = share.parts[counter];
				int64_t spare = part.spare();

				if (&part == &own)
					continue;
				left -= part.limit;
				if (spare > most) {
					most = spare;
					richest = &part;
				}
			}
			if (left >= own.net() || !richest) {
				own.limit = left;
				return;
			}
			richest->limit -= std::clamp(own.net() - left, most / 2, most);
		}
	}

	pthread_key_t key;
	std::deque<Share> shares;
	std::array<int64_t, COUNTERS> peaks{};
	std::array<Stat, COUNTERS> forgotten; /* the totals when they were last reset */
};

} // namespace pinned_shim

#endif
