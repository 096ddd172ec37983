// SPDX-License-Identifier: MIT
// A program that copies ordinary memory to and from a GPU, and knows nothing of libpinned.
// Usage: copies JOB. Once it is ready, it waits for a line and then prints its rates.
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <string>

#include "timing.h"

static constexpr size_t MIB = 1 << 20, GIB = 1 << 30;
static char *host, *device;
static size_t room;

static void buffers_make(size_t size, bool pinned)
{
	room = size;
	if (pinned)
		check(cudaMallocHost(&host, size));
	else
		host = static_cast<char *>(malloc(size));
	memset(host, 1, size);
	check(cudaMalloc(&device, size));
	check(cudaMemcpy(device, host, size, cudaMemcpyHostToDevice));
}

// Each copy takes the next part of the buffer, so that its bytes are in no cache.
static void copy_next(size_t size, bool down)
{
	static size_t at;

	at = at + 2 * size > room ? 0 : at + size;
	check(down ? cudaMemcpy(host + at, device, size, cudaMemcpyDeviceToHost) :
		     cudaMemcpy(device, host + at, size, cudaMemcpyHostToDevice));
}

// The mean over a tenth of a second, so that rare stalls count too.
template <class Work> static double bytes_per_second(size_t size, Work work)
{
	double start = seconds_now();
	size_t bytes = 0;

	for (; seconds_now() - start < 0.1; bytes += size)
		work();
	check(cudaDeviceSynchronize());
	return bytes / (seconds_now() - start);
}

static void rate_print(const char *name, size_t size, bool down)
{
	printf("sample %s %g\n", name, bytes_per_second(size, [=] { copy_next(size, down); }));
}

static void sizes_time()
{
	rate_print("up", GIB, false);
	rate_print("down", GIB, true);
	rate_print("up1", MIB, false);
	rate_print("up4", 4 * MIB, false);
	rate_print("up16", 16 * MIB, false);
	rate_print("down1", MIB, true);
	rate_print("down4", 4 * MIB, true);
	rate_print("down16", 16 * MIB, true);
}

static void few_cpus_time()
{
	rate_print("large_up", 64 * MIB, false);
	rate_print("large_down", 64 * MIB, true);
	rate_print("small_up", 2 * MIB, false);
	rate_print("small_down", 2 * MIB, true);
}

static void tiny_time()
{
	printf("sample tiny %g\n", median_seconds(2001, [] { copy_next(4096, false); }));
}

static void openmp_time(const char *name, size_t size, bool down)
{
	auto *numbers = reinterpret_cast<float *>(host);
	double steps = bytes_per_second(1, [=] {
#pragma omp parallel for
		for (int i = 0; i < 1 << 22; i++)
			numbers[i] = numbers[i] * 0.5f + 1;
		check(down ? cudaMemcpy(host, device, size, cudaMemcpyDeviceToHost) :
			     cudaMemcpy(device, host, size, cudaMemcpyHostToDevice));
	});

	printf("sample %s %g\n", name, 1 / steps);
}

static void cpus_keep(int count)
{
	cpu_set_t cpus;

	sched_getaffinity(0, sizeof(cpus), &cpus);
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &cpus) && count-- <= 0)
			CPU_CLR(cpu, &cpus);
	sched_setaffinity(0, sizeof(cpus), &cpus);
}

static int ranks_time()
{
	constexpr int ranks = 8, phases = 6;
	const size_t sizes[phases / 2] = { 32, 8, 2 };
	struct Shared {
		pthread_barrier_t barrier;
		std::atomic<uint64_t> rates[phases];
	} *shared = static_cast<Shared *>(mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE,
					       MAP_SHARED | MAP_ANONYMOUS, -1, 0));
	pthread_barrierattr_t between_processes;
	int status, failed = 0;

	pthread_barrierattr_init(&between_processes);
	pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(&shared->barrier, &between_processes, ranks);
	for (int rank = 0; rank < ranks; rank++) {
		if (fork())
			continue;
		buffers_make(256 * MIB, false);
		if (pthread_barrier_wait(&shared->barrier))
			turn_await();
		for (int round = 0; round < 3 * phases; round++) {
			int phase = round % phases;
			size_t size = sizes[phase / 2] * MIB;

			pthread_barrier_wait(&shared->barrier);
			shared->rates[phase] +=
				bytes_per_second(size, [=] { copy_next(size, phase % 2); }) / 3;
		}
		exit(0);
	}
	while (wait(&status) > 0)
		failed |= status;
	for (int phase = 0; phase < phases; phase++)
		printf("sample %s%zu %g\n", phase % 2 ? "down" : "up", sizes[phase / 2],
		       double(shared->rates[phase]));
	return failed != 0;
}

int main(int argc, char **argv)
{
	std::string job = argc == 2 ? argv[1] : "";
	bool is_sizes = job == "sizes" || job == "pinned";

	if (job == "ranks")
		return ranks_time();
	if (job == "1" || job == "2")
		cpus_keep(std::stoi(job));
	else if (!is_sizes && job != "openmp")
		return 2;
	buffers_make(is_sizes ? GIB : 256 * MIB, job == "pinned");
	turn_await();
	if (is_sizes) {
		sizes_time();
		tiny_time();
	} else if (job == "openmp") {
		openmp_time("up2", 2 * MIB, false);
		openmp_time("down2", 2 * MIB, true);
		openmp_time("up8", 8 * MIB, false);
		openmp_time("down8", 8 * MIB, true);
	} else {
		few_cpus_time();
	}
	return 0;
}
