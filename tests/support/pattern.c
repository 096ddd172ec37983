// SPDX-License-Identifier: MIT
#include "pattern.h"

#include <string.h>
#include <sys/param.h>

/* Built a chunk at a time, because sanitizers check memcpy() far faster than single stores. */
#define CHUNK_WORDS 512

__attribute__((no_sanitize("address", "thread", "undefined"))) static void
chunk_make(uint64_t *chunk, size_t offset, uint64_t seed)
{
	uint64_t word = (seed + 1) * 0xbf58476d1ce4e5b9ULL + offset / 8 * 0x9e3779b97f4a7c15ULL;

	for (size_t i = 0; i < CHUNK_WORDS; i++, word += 0x9e3779b97f4a7c15ULL)
		chunk[i] = word;
}

void pattern_fill(void *ptr, size_t size, uint64_t seed)
{
	uint64_t chunk[CHUNK_WORDS];

	for (size_t at = 0; at < size; at += sizeof(chunk)) {
		chunk_make(chunk, at, seed);
		memcpy((char *)ptr + at, chunk, MIN(sizeof(chunk), size - at));
	}
}

bool pattern_matches(const void *ptr, size_t size, uint64_t seed)
{
	uint64_t chunk[CHUNK_WORDS];

	for (size_t at = 0; at < size; at += sizeof(chunk)) {
		chunk_make(chunk, at, seed);
		if (memcmp((const char *)ptr + at, chunk, MIN(sizeof(chunk), size - at)))
			return false;
	}
	return true;
}
