/* SPDX-License-Identifier: MIT */
/*
 * Claims: how threads and processes tell each other of memory that they are about to fault.
 *
 * A claim is a read lock on a range of /proc/meminfo, and the range's two ends hold all
 * that it says. Any user can take or see such a lock, none blocks another, and it goes
 * with its process. Since anyone can forge one, it may delay others but never refuse them.
 */
#ifndef PINNED_SYS_CLAIM_H
#define PINNED_SYS_CLAIM_H

#include <stdatomic.h>

#include "base/util.h"

struct claim {
	/* Set these first. With no threads, the claim competes for no CPUs. */
	unsigned int threads;
	uint8_t cpus_tag; /* the same for claims that use the same CPUs */
	uint8_t cgroup_tag; /* and for those that share a cgroup's limit */

	int fd; /* -1 if nobody could be told */
	uint64_t slot, posted_us;
	_Atomic size_t remaining;
};

/* What the claims that came before one add up to. */
struct queue {
	uint64_t bytes, cgroup_bytes;
	uint64_t oldest_us; /* when the first of them was posted, or 0 */
	unsigned int threads; /* on the same CPUs */
};

/* A thread may have one claim at a time. */
void claim_post(struct claim *claim, size_t size);

/* @size bytes have been faulted. Any thread may call this. */
void claim_reduce(struct claim *claim, size_t size);

void claim_withdraw(struct claim *claim);

/* Leaves out those that were posted before @since_us, by clock_ns(). */
struct queue claims_ahead(const struct claim *claim, uint64_t since_us);

#endif
