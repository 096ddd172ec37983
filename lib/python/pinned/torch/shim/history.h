/* SPDX-License-Identifier: MIT */
/* What _record_memory_history() keeps of the pools' blocks, and what trackers are told of them. */
#ifndef PINNED_SHIM_HISTORY_H
#define PINNED_SHIM_HISTORY_H

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "stock.h"

namespace pinned_shim
{

using cca::RecordContext;
using cca::TraceEntry;

class History
{
      public:
	/* Nothing else here needs to be called while this is false. */
	bool wanted() const
	{
		return on.load(std::memory_order_relaxed);
	}

	void configure(bool enabled, cca::CreateContextFn context_recorder, size_t most_entries,
		       RecordContext when, bool clear, uint32_t skipped_actions)
	{
		std::lock_guard guard(mutex);

		recording = enabled;
		recorder = context_recorder;
		level = enabled ? when : RecordContext::NEVER;
		most = std::max<size_t>(1, most_entries);
		skipped = skipped_actions;
		if (clear || !enabled)
			traces.clear();
		on = recording || !trackers.empty();
	}

	void attach(cca::AllocatorTraceTracker tracker)
	{
		std::lock_guard guard(mutex);

		trackers.push_back(std::move(tracker));
		on = true;
	}

	/*
	 * Returns the caller's stack, if stacks are being recorded at the level @least or above. It
	 * takes the GIL, so hold no lock.
	 */
	Context context(RecordContext least) const
	{
		cca::CreateContextFn gather = recorder;

		return gather && level >= least ? gather() : nullptr;
	}

	void add(TraceEntry::Action action, int device, const void *ptr, size_t size,
		 cudaStream_t stream, Context context, [[maybe_unused]] std::string note = "")
	{
		TraceEntry entry(action, DeviceIndex(device), size_t(ptr), size, stream, { 0, 0 },
				 c10::getApproximateTime(),
				 level >= RecordContext::ALLOC ? std::move(context) : nullptr,
				 compiling ? compiling->name : "N/A");
#if SINCE(10)
		entry.user_metadata_ =
			note.empty() ? cca::get()->getUserMetadata() : std::move(note);
#endif
		std::unique_lock guard(mutex);
		auto to_tell = trackers;

		if (recording && !(skipped >> action & 1))
			keep(entry);
		guard.unlock();
		for (auto &tracker : to_tell)
			tracker(entry);
	}

	/* Weaves our entries into those of PyTorch's allocator, which are by device. */
	void merge_into(std::vector<std::vector<TraceEntry>> &theirs)
	{
		std::lock_guard guard(mutex);

		for (size_t device = 0; device < theirs.size(); device++) {
			auto &ours = traces[int(device)];
			auto &stock = theirs[device];
			std::vector<TraceEntry> both;

			/* We report every failure ourselves, once the retries have failed too. */
			stock.erase(std::remove_if(stock.begin(), stock.end(), is_failure),
				    stock.end());
			std::merge(ours.begin(), ours.end(), stock.begin(), stock.end(),
				   std::back_inserter(both),
				   [](auto &a, auto &b) { return a.time_.t_ < b.time_.t_; });
			both.erase(both.begin(), both.end() - std::min(most, both.size()));
			stock = std::move(both);
		}
	}

	/* Entries name what torch.compile is running on their thread. */
	static void compile_context_push(const std::string &name)
	{
		compiling = new CompileContext{ name, compiling };
	}

	static void compile_context_pop()
	{
		if (compiling)
			delete std::exchange(compiling, compiling->outer);
	}

      private:
	static bool is_failure(const TraceEntry &entry)
	{
		return entry.action_ == TraceEntry::OOM;
	}

	/* Snapshots give times in microseconds since 1970. They must not step back. */
	void keep(const TraceEntry &entry)
	{
		auto &trace = traces[entry.device_];

		latest = std::max<time_t>(latest, c10::getTime() / 1000);
		trace.emplace_back(entry).time_.t_ = latest;
		while (trace.size() > most)
			trace.pop_front();
	}

	/* A plain pointer, as a thread may free tensors after its own objects are destroyed. */
	struct CompileContext {
		std::string name;
		CompileContext *outer;
	};
	static inline thread_local CompileContext *compiling;

	std::atomic<bool> on{};
	std::atomic<cca::CreateContextFn> recorder{};
	std::atomic<RecordContext> level{};

	std::mutex mutex; /* guards the rest */
	bool recording = false;
	size_t most = 1;
	uint32_t skipped = 0; /* a bit for each action */
	time_t latest = 0;
	std::map<int, std::deque<TraceEntry>> traces;
	std::vector<cca::AllocatorTraceTracker> trackers;
};

/* Never deleted: tensors outlive static destructors. */
inline History &history = *new History;

} // namespace pinned_shim

#endif
