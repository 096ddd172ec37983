/* SPDX-License-Identifier: MIT */
/*
 * The memory policies of threads and mappings, as numactl and mbind() set them.
 * These are plain system calls, because the preload, which is in every process
 * of a job, must not bring libnuma and its start-up work along.
 */
#ifndef PINNED_SYS_MEMPOLICY_H
#define PINNED_SYS_MEMPOLICY_H

enum mempolicy {
	MEMPOLICY_NONE,
	MEMPOLICY_LOCAL, /* the node of the thread that faults */
	MEMPOLICY_NODES, /* bound to, or preferring, certain nodes */
	MEMPOLICY_SPREAD, /* interleaved, or of a kind that we do not know */
};

/* The policy that a fault by this thread at @addr would follow. */
enum mempolicy mempolicy_at(const void *addr);

/* Makes this thread's faults prefer @node, wherever the mapping has no policy of its own. */
void mempolicy_prefer(int node);

#endif
