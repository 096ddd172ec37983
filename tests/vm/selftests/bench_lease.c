// SPDX-License-Identifier: MIT
/* Times getting 1 GiB that is ready to register, from the module and from hugetlb. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "guest.h"

#define SIZE (1024 * MB)
#define ROUNDS 5
#define NODE 0

static double clock_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static void require(bool condition, const char *what)
{
	if (condition)
		return;
	fprintf(stderr, "bench_lease: could not %s\n", what);
	exit(1);
}

static int module_open(void)
{
	return lease_create(SIZE, NODE);
}

static int hugetlb_open(void)
{
	int fd = memfd_create("bench", MFD_HUGETLB);

	return fd < 0 || ftruncate(fd, SIZE) ? -1 : fd;
}

static double round_time(int (*source_open)(void))
{
	double start, elapsed;
	char *data;
	int fd;

	/* Let the last round's scrub finish, so that it slows neither side. */
	require(eventually(node_is_idle(NODE, SIZE)), "get an idle reserve");
	start = clock_ms();
	fd = source_open();
	data = lease_map(fd, 0, SIZE);
	require(data && !madvise(data, SIZE, MADV_POPULATE_WRITE), "map and populate");
	elapsed = clock_ms() - start;

	require(memory_is(data, SIZE, 0), "read zeros");
	memory_mark(data, SIZE, 1);
	munmap(data, SIZE);
	close(fd);
	return elapsed;
}

static int time_compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

static double median_print(const char *name, double *times)
{
	qsort(times, ROUNDS, sizeof(*times), time_compare);
	printf("note: %-8s %7.1f ms (%.1f to %.1f)\n", name, times[ROUNDS / 2], times[0],
	       times[ROUNDS - 1]);
	return times[ROUNDS / 2];
}

int main(void)
{
	double module[ROUNDS], hugetlb[ROUNDS], ratio;

	require(!cpu_bind_to_node(NODE) && !node_resize(NODE, SIZE), "reserve 1 GiB");
	require(!text_write(
			"/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages",
			"%ld", SIZE / HUGE),
		"reserve hugetlb pages");

	/* The first round has the emulator translate the code and fault in its own memory. */
	round_time(module_open);
	round_time(hugetlb_open);
	for (int i = 0; i < ROUNDS; i++) {
		module[i] = round_time(module_open);
		hugetlb[i] = round_time(hugetlb_open);
	}

	printf("note: open, map and populate 1 GiB on one thread, emulated; median of %d\n",
	       ROUNDS);
	ratio = median_print("hugetlb", hugetlb);
	ratio /= median_print("module", module);
	printf("note: the module is %.1f times as fast\n", ratio);
	return 0;
}
