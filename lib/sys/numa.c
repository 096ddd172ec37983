// SPDX-License-Identifier: MIT
/*
 * Topology comes from sysfs rather than from libnuma, which reads it once at
 * load, and prints or exits when a container hides a part of it.
 */
#include "sys/numa.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if __has_include(<numaif.h>)
#include <numaif.h>
#else
/* pip builds from source on hosts where libnuma cannot be installed. */
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#define mbind(...) syscall(SYS_mbind, __VA_ARGS__)
#define get_mempolicy(...) syscall(SYS_get_mempolicy, __VA_ARGS__)
#endif

#include "base/error.h"
#include "sys/sysfile.h"

#define NODE_DIR "/sys/devices/system/node"
#define MASK_BITS (CHAR_BIT * sizeof(unsigned long))

void topology_parse_list(const char *text, cpu_set_t *set)
{
	CPU_ZERO(set);
	for (text += strspn(text, " \t"); *text >= '0' && *text <= '9';) {
		char *end;
		unsigned long first = strtoul(text, &end, 10), last = first;

		if (*end == '-')
			last = strtoul(end + 1, &end, 10);
		for (; first <= last && first < CPU_SETSIZE; first++)
			CPU_SET(first, set);
		text = end + (*end == ',');
	}
}

void topology_read(struct topology *topology)
{
	static const char field[] = "Mems_allowed_list:";
	const char *allowed;
	char text[8192];
	cpu_set_t cpus;

	sysfile_read(text, sizeof(text), NODE_DIR "/has_memory");
	topology_parse_list(text, &topology->nodes);
	if (!CPU_COUNT(&topology->nodes))
		CPU_SET(0, &topology->nodes);

	topology->allowed_nodes = topology->nodes;
	if (CPU_COUNT(&topology->nodes) > 1 &&
	    sysfile_read(text, sizeof(text), "/proc/self/status") &&
	    (allowed = strstr(text, field))) {
		cpu_set_t nodes;

		topology_parse_list(allowed + strlen(field), &nodes);
		CPU_AND(&nodes, &nodes, &topology->nodes);
		if (CPU_COUNT(&nodes))
			topology->allowed_nodes = nodes;
	}

	/* A caller tied to one core still wants the whole process's cores to fault for it. */
	if (sched_getaffinity(0, sizeof(cpu_set_t), &topology->allowed_cpus))
		CPU_ZERO(&topology->allowed_cpus);
	if (!sched_getaffinity(getpid(), sizeof(cpus), &cpus))
		CPU_OR(&topology->allowed_cpus, &topology->allowed_cpus, &cpus);
}

int topology_nearest(const struct topology *topology, int node)
{
	unsigned long best_distance = ULONG_MAX;
	char text[4096], *at = text;
	unsigned int cpu, here;
	cpu_set_t online;
	int best = 0;

	if (node < 0)
		node = getcpu(&cpu, &here) ? 0 : (int)here;
	if (CPU_ISSET(node, &topology->allowed_nodes))
		return node;

	sysfile_read(text, sizeof(text), NODE_DIR "/online");
	topology_parse_list(text, &online);
	sysfile_read(text, sizeof(text), NODE_DIR "/node%d/distance", node);
	for (int other = 0; other < CPU_SETSIZE; other++) {
		unsigned long distance = CPU_ISSET(other, &online) ? strtoul(at, &at, 10) : 0;

		if (CPU_ISSET(other, &topology->allowed_nodes) && distance < best_distance) {
			best = other;
			best_distance = distance;
		}
	}
	return best;
}

void topology_cpus(const struct topology *topology, int node, cpu_set_t *cpus)
{
	char text[4096] = "";

	if (node >= 0 && CPU_COUNT(&topology->nodes) > 1)
		sysfile_read(text, sizeof(text), NODE_DIR "/node%d/cpulist", node);
	topology_parse_list(text, cpus);
	CPU_AND(cpus, cpus, &topology->allowed_cpus);
	if (!CPU_COUNT(cpus))
		*cpus = topology->allowed_cpus;
}

int placement_bind(void *addr, size_t size, int node)
{
	unsigned long mask[CPU_SETSIZE / MASK_BITS] = { 0 };

	mask[node / MASK_BITS] = 1UL << (node % MASK_BITS);
	/* The kernel reads one bit fewer than the count that it is given, hence the + 1. */
	if (mbind(addr, size, MPOL_PREFERRED, mask, CPU_SETSIZE + 1UL, 0))
		return error_errno("mbind");
	return 0;
}

int placement_interleave(void *addr, size_t size, const cpu_set_t *nodes)
{
	if (mbind(addr, size, MPOL_INTERLEAVE, (const unsigned long *)nodes, CPU_SETSIZE + 1UL, 0))
		return error_errno("mbind");
	return 0;
}

/* Used if seccomp refuses the system call. Lines end in "N0=512 N1=3 kernelpagesize_kB=4". */
static int placement_from_maps(const void *addr)
{
	FILE *maps = fopen("/proc/self/numa_maps", "re");
	size_t capacity = 0;
	char *line = NULL;
	int node = -1;

	if (!maps)
		return -1;
	while (getline(&line, &capacity, maps) > 0) {
		uintptr_t start = strtoull(line, NULL, 16);
		const char *field = strstr(line, " N");

		if (start == (uintptr_t)addr && field && !strstr(field + 1, " N"))
			node = (int)strtol(field + 2, NULL, 10);
		if (start >= (uintptr_t)addr)
			break;
	}
	free(line);
	fclose(maps);
	return node;
}

int placement_node(const void *addr, size_t size, size_t stride)
{
	int first = -1;

	for (size_t offset = 0; offset < size; offset += stride) {
		int node = -1;

		if (get_mempolicy(&node, NULL, 0UL, (char *)addr + offset,
				  (unsigned long)(MPOL_F_NODE | MPOL_F_ADDR)))
			return placement_from_maps(addr);
		if (offset && node != first)
			return -1;
		first = node;
	}
	return first;
}
