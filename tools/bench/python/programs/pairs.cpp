// SPDX-License-Identifier: MIT
// Times an allocation and its free through PyTorch's allocator interface, whoever is behind it.
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace
{

using Clock = std::chrono::steady_clock;

constexpr size_t SIZE = 1 << 20;
constexpr int BATCH = 128; // enough pairs to make reading the clock negligible
constexpr std::chrono::milliseconds SAMPLE(20);

// Spins, so that all threads leave together.
void meet(std::atomic<int> &missing)
{
	missing--;
	while (missing)
		std::this_thread::yield();
}

} // namespace

// Nanoseconds a pair, as each thread sees it. On the device, each has a stream of its own.
extern "C" double pair_ns(bool device, int thread_count)
{
	const auto *cuda = c10::impl::getDeviceGuardImpl(c10::kCUDA);
	c10::Device gpu = cuda->getDevice();
	c10::Allocator *allocator =
		device ? c10::GetAllocator(c10::kCUDA) : at::getHostAllocator(c10::kCUDA);
	std::atomic<int> not_holding = thread_count, not_ready = thread_count;
	std::atomic<int64_t> pairs = 0, ns = 0;
	std::vector<std::thread> threads;

	auto run = [&] {
		cuda->setDevice(gpu);
		cuda->exchangeStream(cuda->getStreamFromGlobalPool(gpu));
		// This gives the thread its CUDA context, as its first kernel would.
		cuda->synchronizeStream(cuda->getStream(gpu));

		// All hold a block at once, so that nothing has to grow while it is timed.
		c10::DataPtr block = allocator->allocate(SIZE);

		meet(not_holding);
		block.clear();
		meet(not_ready);

		auto start = Clock::now();
		int64_t done = 0;

		for (; Clock::now() - start < SAMPLE; done += BATCH)
			for (int i = 0; i < BATCH; i++)
				allocator->allocate(SIZE);
		ns += std::chrono::nanoseconds(Clock::now() - start).count();
		pairs += done;
	};

	for (int i = 0; i < thread_count; i++)
		threads.emplace_back(run);
	for (std::thread &thread : threads)
		thread.join();
	return double(ns) / double(pairs);
}
