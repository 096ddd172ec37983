// SPDX-License-Identifier: MIT
#include "sys/mempolicy.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* MPOL_PREFERRED_MANY, which headers before Linux 5.15 lack. */
#define PREFERRED_MANY 5

/* If seccomp refuses this call, we assume that it has also kept any policy from being set. */
static int mode_get(const void *addr, unsigned long flags)
{
	int mode = MPOL_DEFAULT;

	syscall(SYS_get_mempolicy, &mode, NULL, 0UL, addr, flags);
	return mode & ~MPOL_MODE_FLAGS;
}

enum mempolicy mempolicy_at(const void *addr)
{
	int mode = mode_get(addr, MPOL_F_ADDR);

	switch (mode == MPOL_DEFAULT ? mode_get(NULL, 0) : mode) {
	case MPOL_DEFAULT:
		return MEMPOLICY_NONE;
	case MPOL_LOCAL:
		return MEMPOLICY_LOCAL;
	case MPOL_BIND:
	case MPOL_PREFERRED:
	case PREFERRED_MANY:
		return MEMPOLICY_NODES;
	default:
		return MEMPOLICY_SPREAD;
	}
}

/* Failure is ignored: the thread then faults on the node where it runs. */
void mempolicy_prefer(int node)
{
	cpu_set_t nodes;

	CPU_ZERO(&nodes);
	CPU_SET(node, &nodes);
	syscall(SYS_set_mempolicy, MPOL_PREFERRED, &nodes, CPU_SETSIZE + 1UL);
}
