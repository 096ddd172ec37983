/* SPDX-License-Identifier: MIT */
/*
 * A claim tells other threads and processes of memory that is about to be faulted in.
 *
 * It is a read lock on a byte range of /proc/meminfo, and its contents are encoded in the range's
 * two offsets. Any user can take or see such a lock, read locks never block each other, and the
 * kernel drops them when the process dies. Since anyone can forge a claim, it may delay a request
 * but must never be the reason for refusing one.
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

	int fd; /* -1 if the claim could not be posted */
	uint64_t slot, posted_us;
	_Atomic size_t remaining;
};

/* The totals of the claims that were posted before a given one. */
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

/* Adds up the claims before @claim, except those older than @since_us on clock_ns()'s clock. */
struct queue claims_ahead(const struct claim *claim, uint64_t since_us);

#endif
