/* SPDX-License-Identifier: MIT */
/* Block contents that differ at every offset and for every @seed. */
#ifndef SUPPORT_PATTERN_H
#define SUPPORT_PATTERN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

void pattern_fill(void *ptr, size_t size, uint64_t seed);
bool pattern_matches(const void *ptr, size_t size, uint64_t seed);

#endif
