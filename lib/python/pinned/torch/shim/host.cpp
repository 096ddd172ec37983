// SPDX-License-Identifier: MIT
/* PyTorch's pinned allocator, on the default host pool. */
#include <pthread.h>

#include <atomic>
#include <map>
#include <set>

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "copy.h"
#include "tally.h"

namespace pinned_shim
{
namespace
{

/* This is c10::MempoolId_t, which PyTorch 2.8 declares only among its CUDA headers. */
using PoolId = std::pair<unsigned long long, unsigned long long>;

enum Counter {
	TENSORS,
	BYTES,
	COUNTERS
};

Tally<COUNTERS> &tally = *new Tally<COUNTERS>;

CUstream_st *const legacy = reinterpret_cast<CUstream_st *>(1);

/* For the self-check. */
std::atomic<bool> copy_reported;

/* The host pools that Python has made. None is destroyed while the lock is held. */
struct OwnPools {
	std::mutex mutex;
	std::set<pinned_pool *> all;
};

OwnPools *own_pools = new OwnPools;

/* The pool lasts as long as its block at @ptr. */
pinned_pool *own_pool_find(const void *ptr)
{
	std::lock_guard guard(own_pools->mutex);

	for (pinned_pool *pool : own_pools->all)
		if (!pinned_find(pool, ptr, nullptr, nullptr))
			return pool;
	return nullptr;
}

/* The streams on which a block has been copied, by its start. */
using Streams = std::map<void *, std::vector<c10::Stream>>;

struct Copies {
	std::mutex mutex;
	Streams owned; /* by a tensor, but for the stream in the block's data */
	Streams borrowed; /* An entry may outlast its block, so no tensor's free may use these. */
};

Copies *copies = new Copies;

/*
 * PyTorch also counts a copy as the owning tensor's if it starts at the block's first byte, as one
 * of from_numpy(tensor.numpy()) does. We cannot tell whether a tensor owns a borrowed block. So
 * after such a copy, every allocation forgets its address in copies->owned, and every free looks.
 */
std::atomic<bool> owner_may_be_unknown;

/* Releases pinned memory that is cached above the pool. */
std::atomic<void (*)(void)> trim_callback;

bool trim_callback_run()
{
	void (*callback)(void) = trim_callback;

	if (callback)
		callback();
	return callback;
}

void fork_prepare()
{
	tally.mutex.lock();
}

void fork_parent()
{
	tally.mutex.unlock();
}

/* A child cannot use its parent's pools, and could find their lock held. */
void fork_child()
{
	tally.mutex.unlock();
	own_pools = new OwnPools;
	copies = new Copies;
}

/* Call it with the mutex of the copies held. */
void copy_note(Streams &noted, void *base, c10::Stream stream)
{
	auto &streams = noted[base];

	if (!std::count(streams.begin(), streams.end(), stream))
		streams.push_back(stream);
}

/* A DeviceGuard leaves a new thread without a context if the device is the first one. */
bool context_bind(int device)
{
	static auto get = driver_call<int(void **)>("cuCtxGetCurrent");
	static auto set = driver_call<int(void *)>("cuCtxSetCurrent");
	static auto retain = driver_call<int(void **, int)>("cuDevicePrimaryCtxRetain");
	void *context;

	return !get(&context) && (context || (!retain(&context, device) && !set(context)));
}

/* Records all that is queued now on the block's noted streams, and forgets them. */
int copies_fence(Streams &noted, pinned_pool *pool, void *base)
{
	std::vector<c10::Stream> streams;
	int result = 0;

	if (std::lock_guard guard(copies->mutex); auto found = noted.extract(base))
		streams = std::move(found.mapped());
	try {
		for (c10::Stream stream : streams) {
			/* A default stream's handle does not tell its device. */
			c10::DeviceGuard guard(stream.device());

			if (!context_bind(stream.device_index()))
				return -EIO;
			result = pinned_record_work(pool, base, handle_of(stream)) ?: result;
		}
	} catch (const c10::Error &) {
		return -EIO;
	}
	return result;
}

/* A tensor's block has as its data the first stream that copied it, plus this if others did. */
constexpr uintptr_t OTHER_STREAMS = 4;

CUstream_st *first_stream(const pinned_block_info &block)
{
	return reinterpret_cast<CUstream_st *>(uintptr_t(block.data) & ~OTHER_STREAMS);
}

/*
 * As with PyTorch's allocator, a tensor's memory waits for all that a stream has queued by the time
 * of the free, since a kernel may read it after the copy. So the free passes each such stream to
 * the pool; PyTorch destroys none. Returns false if @ptr is not the start of a block in the pool.
 */
bool tensor_record(pinned_pool *pool, void *ptr, c10::Stream stream)
{
	CUstream_st *handle = handle_of(stream) ?: legacy;
	pinned_block_info block;
	std::unique_lock guard(copies->mutex);

	if (!ptr || !block_query(pool, ptr, block))
		return false;

	const bool first = !block.data || first_stream(block) == handle;
	uintptr_t data = uintptr_t(block.data ?: handle) | (first ? 0 : OTHER_STREAMS);

	if (!first)
		copy_note(copies->owned, ptr, stream);
	if (data != uintptr_t(block.data))
		check(pinned_block_set_data(pool, ptr, reinterpret_cast<void *>(data)));
	/* Recording an event waits for as long as the stream's queue is full. */
	guard.unlock();
	check((first ? pinned_record_stream : pinned_record_work)(pool, ptr, handle));
	return true;
}

/*
 * Records a copy from memory that the tensor only borrows. Returns false if @ptr is not the pool's.
 *
 * A block with its pool as its data is Python's, and so is neither a tensor's nor a region.
 */
bool borrowed_record(pinned_pool *pool, void *ptr, c10::Stream stream)
{
	pinned_block_info block;
	void *base;

	if (pinned_find(pool, ptr, &base, nullptr) || !block_query(pool, base, block))
		return false;
	check(pinned_record_borrowed(pool, ptr, handle_of(stream)));
	if (block.data == pool)
		return true;

	std::lock_guard guard(copies->mutex);

	copy_note(copies->borrowed, base, stream);
	if (ptr == base) {
		owner_may_be_unknown = true;
		copy_note(copies->owned, base, stream);
	}
	return true;
}

/* In a forked child, the block is the parent's and stays untouched. */
void block_free(void *ptr)
{
	pinned_pool *pool;
	pinned_block_info block;

	if (pinned_default_pool(PINNED_HOST, &pool) || !block_query(pool, ptr, block))
		return;

	auto &share = tally.share();

	share.remove(TENSORS, 1);
	share.remove(BYTES, block.requested_bytes);

	CUstream_st *stream = first_stream(block);

	/* If a fence fails, the block is leaked rather than reused too soon. */
	if (C10_UNLIKELY(stream != block.data || owner_may_be_unknown) &&
	    copies_fence(copies->owned, pool, ptr))
		return;
	/* With a stream named, pinned_free() keeps the block for children but never waits. */
	if (C10_UNLIKELY(block.inherited) && !pinned_record_stream(pool, ptr, stream ?: legacy))
		pinned_free(pool, ptr);
	else if (!stream || pinned_free_async(pool, ptr, stream))
		pinned_free_idle(pool, ptr);
}

class HostAllocator final : public at::HostAllocator
{
      public:
	explicit HostAllocator(at::HostAllocator *replaced) : previous(replaced)
	{
	}

	at::DataPtr allocate(size_t size) override
	{
		if (C10_UNLIKELY(left_to_previous()))
			return previous->allocate(size);

		pinned_pool *pool = pool_of(PINNED_HOST);
		/* Naming the capturing stream keeps the block for as long as the graph. */
		CUstream_st *stream = capturing_stream();
		void *ptr;
		auto take = [&] {
			return stream ? pinned_alloc_async(pool, size, stream, &ptr) :
					pinned_alloc(pool, size, &ptr);
		};
		int result = take();

		if (C10_UNLIKELY(result))
			check(result == -ENOMEM && trim_callback_run() ? take() : result);
		if (ptr) {
			auto &share = tally.share();

			share.add(TENSORS, 1);
			share.add(BYTES, size);
		}
		if (C10_UNLIKELY(owner_may_be_unknown)) {
			std::lock_guard guard(copies->mutex);

			copies->owned.erase(ptr);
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
	 * PyTorch calls this after it has queued a copy. Finding the block by its address also
	 * covers views, NumPy arrays of any pool and the DataLoader's shared regions.
	 */
	bool record_event(void *ptr, void *ctx, c10::Stream stream) override
	{
		if (!copy_reported)
			copy_reported = true;

		pinned_pool *const host = pool_of(PINNED_HOST);

		if (tensor_record(host, ctx, stream) || borrowed_record(host, ptr, stream) ||
		    previous->record_event(ptr, ctx, stream))
			return true;

		pinned_pool *own = own_pool_find(ptr);

		return own && borrowed_record(own, ptr, stream);
	}

	void empty_cache() override
	{
		pinned_pool *pool = pool_of(PINNED_HOST);

		trim_callback_run();
		get_stats(); /* so that what is released counts as freed */
		check(pinned_trim(pool, 0));
		get_stats();
		previous->empty_cache();
	}

	at::HostStats get_stats() override
	{
		pinned_stats now = stats_of(pool_of(PINNED_HOST));
		std::lock_guard guard(mutex);
		Stat tensors = tally.read(TENSORS);
		at::HostStats stats;

		stat_follow(reserved, now.reserved_bytes);
		reserved.peak = now.peak_reserved_bytes;
#if SINCE(10)
		stats.allocated_bytes = reserved;
		stats.active_bytes = tally.read(BYTES);
		stats.allocations = stats.active_requests = tensors;
#else
		stats.reserved_bytes = reserved;
		stats.allocated_bytes = tally.read(BYTES);
		stats.segment = stats.allocation = tensors;
#endif
		stats.num_host_alloc = tensors.allocated;
		stats.num_host_free = tensors.freed;
		stats.host_alloc_time.total = (now.fault_ns + now.register_ns - reset_ns) / 1000;
		stats.host_alloc_time.count = stats.num_host_alloc;
		return stats;
	}

	void reset_accumulated_stats() override
	{
		pinned_stats now = stats_of(pool_of(PINNED_HOST));
		std::lock_guard guard(mutex);

		stat_follow(reserved, now.reserved_bytes);
		reserved.reset_accumulated();
		tally.reset_accumulated();
		reset_ns = now.fault_ns + now.register_ns;
	}

	void reset_peak_stats() override
	{
		check(pinned_pool_reset_peaks(pool_of(PINNED_HOST)));
		tally.reset_peaks();
	}

#if SINCE(11)
	/* Only graphs call these. */
	void begin_allocate_to_pool(c10::MempoolId_t id,
				    std::function<bool(c10::Stream)> filter) override
	{
		previous->begin_allocate_to_pool(id, filter);

		std::lock_guard guard(mutex);

		captures.emplace_back(id, std::move(filter));
		capturing = true;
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
	}

	void release_pool(c10::MempoolId_t id) override
	{
		previous->release_pool(id);
	}
#endif

#if SINCE(14)
	/* While the history of pinned memory is recorded, PyTorch's allocator serves it. */
	void record_history(bool enabled, c10::CachingDeviceAllocator::CreateContextFn recorder,
			    size_t most, c10::CachingDeviceAllocator::RecordContext when,
			    bool clear) override
	{
		previous->record_history(enabled, recorder, most, when, clear);
		recording = enabled;
	}

	bool is_history_enabled() const override
	{
		return previous->is_history_enabled();
	}

	std::vector<c10::CachingDeviceAllocator::HostSegmentInfo> get_segments() override
	{
		return previous->get_segments();
	}

	std::vector<c10::CachingDeviceAllocator::TraceEntry> get_traces() override
	{
		return previous->get_traces();
	}

	void record_external_register(void *ptr, size_t size) override
	{
		previous->record_external_register(ptr, size);
	}

	void record_external_unregister(void *ptr) override
	{
		previous->record_external_unregister(ptr);
	}
#endif

#if SINCE(16)
	/* A HostMemPool is PyTorch's own as well. */
	void create_pool(c10::MempoolId_t id) override
	{
		previous->create_pool(id);
	}

	void begin_allocate_current_thread_to_pool(c10::MempoolId_t id) override
	{
		previous->begin_allocate_current_thread_to_pool(id);
		mem_pools_in_use++;
	}

	void end_allocate_current_thread_to_pool(c10::MempoolId_t id) override
	{
		previous->end_allocate_current_thread_to_pool(id);
		mem_pools_in_use--;
	}

	int get_pool_use_count(c10::MempoolId_t id) override
	{
		return previous->get_pool_use_count(id);
	}

	bool retain_pool(c10::MempoolId_t id) override
	{
		return previous->retain_pool(id);
	}

	bool is_host_mem_pool(c10::MempoolId_t id) override
	{
		return previous->is_host_mem_pool(id);
	}
#endif

      private:
	bool left_to_previous() const
	{
		return recording || (SINCE(16) && mem_pools_in_use);
	}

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
	std::atomic<bool> capturing{}, recording{};
	static inline thread_local int mem_pools_in_use;

	std::mutex mutex; /* guards the rest */
	std::vector<std::pair<PoolId, std::function<bool(c10::Stream)>>> captures;
	Stat reserved;
	uint64_t reset_ns = 0;
};

} // namespace
} // namespace pinned_shim

extern "C" void pinned_torch_install_host(void)
{
	/* Never deleted: tensors outlive static destructors. */
	auto *allocator = new pinned_shim::HostAllocator(at::getHostAllocator(at::kCUDA));

	pthread_atfork(pinned_shim::fork_prepare, pinned_shim::fork_parent,
		       pinned_shim::fork_child);
	at::setHostAllocator(at::kCUDA, allocator, 1);
}

/* @kernels is the only member of PyTorch's stub for copy_(). Returns 0 if it has none for CUDA. */
extern "C" int pinned_torch_install_copies(at::native::DispatchStubImpl *kernels)
{
	return pinned_shim::copies_take_over(*kernels);
}

extern "C" int pinned_torch_copy_reported(void)
{
	return pinned_shim::copy_reported;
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

/*
 * Does for a shared region of the default pool what a free does for a tensor: pinned_wait() then
 * covers all the work that is queued now on the streams that have copied it. Returns 0 or -errno.
 */
extern "C" int pinned_torch_fence(void *ptr)
{
	using namespace pinned_shim;
	pinned_pool *pool;
	void *base;
	int result =
		pinned_default_pool(PINNED_HOST, &pool) ?: pinned_find(pool, ptr, &base, nullptr);

	return result ?: copies_fence(copies->borrowed, pool, base);
}

/* @callback runs, with no lock held, in empty_cache() and before an allocation runs out. */
extern "C" void pinned_torch_on_trim(void (*callback)(void))
{
	pinned_shim::trim_callback = callback;
}
