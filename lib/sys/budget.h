/* SPDX-License-Identifier: MIT */
/* Faulting ordinary memory without passing a limit, even together with other processes. */
#ifndef PINNED_SYS_BUDGET_H
#define PINNED_SYS_BUDGET_H

#include "sys/claim.h"
#include "sys/limits.h"

/* What ordinary memory is measured against. */
struct budget {
	const struct cgroups *cgroups;
	const struct topology *topology;
};

/* Permission to fault some memory. Zero it before use. */
struct permit {
	const struct budget *budget; /* NULL until it is granted */
	struct claim claim;
	unsigned int cpus;
	bool has_quota; /* the cgroup, rather than the CPU set, bounds @cpus */
	_Atomic size_t unstarted; /* bytes that no step has begun on */
	_Atomic size_t unchecked; /* bytes since the limits were last read */
	_Atomic uint64_t checked_ns;
};

/* What may be faulted now, less a margin. */
void budget_read(const struct budget *budget, struct headroom *room);
int budget_error(size_t size, const struct headroom *room);

/* Before permit_get(): has a large fault take turns with others that use the same CPUs. */
void permit_use_cpus(struct permit *permit, const cpu_set_t *cpus, unsigned int quota,
		     unsigned int threads);

/*
 * Waits, for a bounded time, for those who came first and may leave too little memory or
 * no CPUs. -ENOMEM if @size is not available, or -ECANCELED if @cancel (or NULL) is set.
 */
int permit_get(struct permit *permit, const struct budget *budget, size_t size,
	       const atomic_bool *cancel);

/*
 * Call these two before and after each step of the faulting, on any thread. The first
 * is false if something else has taken the memory. They do nothing without a permit.
 */
bool permit_holds(struct permit *permit, size_t size);
void permit_spend(struct permit *permit, size_t size);

void permit_end(struct permit *permit);

#endif
