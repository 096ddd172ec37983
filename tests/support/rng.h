/* SPDX-License-Identifier: MIT */
/* Repeatable random numbers (SplitMix64). TEST_SEED=N explores other sequences. */
#ifndef SUPPORT_RNG_H
#define SUPPORT_RNG_H

#include <stdint.h>
#include <stdlib.h>

struct rng {
	uint64_t state;
};

static inline uint64_t rng_next(struct rng *rng)
{
	uint64_t value = rng->state += 0x9e3779b97f4a7c15ULL;

	value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9ULL;
	value = (value ^ value >> 27) * 0x94d049bb133111ebULL;
	return value ^ value >> 31;
}

static inline struct rng rng_seeded(uint64_t sequence)
{
	const char *seed = getenv("TEST_SEED");

	return (struct rng){ (seed ? strtoull(seed, NULL, 0) << 32 : 0) + sequence };
}

static inline uint64_t rng_below(struct rng *rng, uint64_t limit)
{
	return rng_next(rng) % limit;
}

/* From 1 to 2^@bits, with each order of magnitude equally likely. */
static inline uint64_t rng_size(struct rng *rng, unsigned int bits)
{
	return 1 + rng_below(rng, (uint64_t)2 << rng_below(rng, bits));
}

#endif
