/* SPDX-License-Identifier: MIT */
#ifndef PINNED_POOL_VERIFY_H
#define PINNED_POOL_VERIFY_H

#include <stdbool.h>

#include "pinned.h"

/*
 * Checks a pool's invariants. -EFAULT, naming the first that does not hold. With @alone,
 * no other thread is using the pool, so more can be checked. Only debug builds have it.
 */
__attribute__((visibility("default"))) int pool_verify(struct pinned_pool *pool, bool alone);

#endif
