// SPDX-License-Identifier: MIT
#include "copy/streaming.h"

#include <string.h>

#include "base/util.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LINE ((size_t)CACHE_LINE)
/* The processor prefetches within a page, so several at once keep more reads in flight. */
#define STRIPE (4 * SMALL_PAGE)
#define PREFETCH_AHEAD (4 * LINE)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define WITH_AVX2 __attribute__((target("avx2")))

static ALWAYS_INLINE void line_sse2(char *to, const char *from)
{
#pragma GCC unroll 4
	for (size_t i = 0; i < LINE / sizeof(__m128i); i++)
		_mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
}

static WITH_AVX2 inline void line_avx2(char *to, const char *from)
{
	_mm256_stream_si256((__m256i *)to, _mm256_loadu_si256((const __m256i *)from));
	_mm256_stream_si256((__m256i *)to + 1, _mm256_loadu_si256((const __m256i *)from + 1));
}

static ALWAYS_INLINE void lines_copy(char *to, const char *from, size_t size,
				     void (*line_copy)(char *to, const char *from))
{
	size_t at = MIN(-(uintptr_t)to % LINE, size);

	memcpy(to, from, at);
	for (; size - at >= STRIPE; at += STRIPE) {
		for (size_t line = at; line < at + SMALL_PAGE; line += LINE) {
#pragma GCC unroll 4
			for (size_t i = 0; i < STRIPE; i += SMALL_PAGE) {
				__builtin_prefetch((const void *)((uintptr_t)from + line + i +
								  PREFETCH_AHEAD));
				line_copy(to + line + i, from + line + i);
			}
		}
	}
	for (; size - at >= LINE; at += LINE)
		line_copy(to + at, from + at);
	memcpy(to + at, from + at, size - at);
}

static WITH_AVX2 void stream_avx2(char *to, const char *from, size_t size)
{
	lines_copy(to, from, size, line_avx2);
}

/* Shorter runs have too many partial lines. AVX-512 is no faster, and may slow the core's clock. */
void streaming_copy(void *to, const void *from, size_t size)
{
	if (size < SMALL_PAGE)
		memcpy(to, from, size);
	else if (__builtin_cpu_supports("avx2"))
		stream_avx2(to, from, size);
	else
		lines_copy(to, from, size, line_sse2);
}

void streaming_finish(void)
{
	_mm_sfence();
}

#else

void streaming_copy(void *to, const void *from, size_t size)
{
	memcpy(to, from, size);
}

void streaming_finish(void)
{
}

#endif
