/* SPDX-License-Identifier: MIT */
/* Counts the driver calls and the time spent on getting memory. It is updated without a lock. */
#ifndef PINNED_GPU_METER_H
#define PINNED_GPU_METER_H

#include <stdatomic.h>
#include <stdint.h>

struct meter {
	_Atomic uint64_t driver_calls;
	_Atomic uint64_t fault_ns;
	_Atomic uint64_t register_ns;
};

/* Counts a driver call and yields its result. */
#define METERED(meter, call) (atomic_fetch_add(&(meter)->driver_calls, 1), (call))

#endif
