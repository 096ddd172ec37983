// SPDX-License-Identifier: MIT
/*
 * The copy with which the DataLoader stacks samples. It is private to the wheel.
 *
 * A batch is far larger than the CPU's caches, and the GPU reads it next, so it is best written
 * with stores that bypass the caches. memcpy() sees only one sample at a time, and so uses ordinary
 * stores, which read every destination line before they write it.
 */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/util.h"

void pinned_gather(char *to, const char *const *from, size_t count, size_t size);

#ifdef __SSE2__
#include <emmintrin.h>

#define LINE ((size_t)64)
/* The processor prefetches within a page, so several at once keep more reads in flight. */
#define STRIPE (4 * SMALL_PAGE)
#define PREFETCH_AHEAD (4 * LINE)
#define STREAM_FROM MIB

static inline void line_stream(char *to, const char *from)
{
	const __m128i *in = (const __m128i *)from;
	__m128i a = _mm_loadu_si128(in), b = _mm_loadu_si128(in + 1);
	__m128i c = _mm_loadu_si128(in + 2), d = _mm_loadu_si128(in + 3);
	__m128i *out = (__m128i *)to;

	_mm_stream_si128(out, a);
	_mm_stream_si128(out + 1, b);
	_mm_stream_si128(out + 2, c);
	_mm_stream_si128(out + 3, d);
}

static void row_stream(char *to, const char *from, size_t size)
{
	size_t at = MIN(-(uintptr_t)to % LINE, size);

	memcpy(to, from, at);
	for (; size - at >= STRIPE; at += STRIPE) {
		for (size_t line = at; line < at + SMALL_PAGE; line += LINE) {
			for (size_t i = line; i < line + STRIPE; i += SMALL_PAGE) {
				__builtin_prefetch(
					(const void *)((uintptr_t)from + i + PREFETCH_AHEAD));
				line_stream(to + i, from + i);
			}
		}
	}
	for (; size - at >= LINE; at += LINE)
		line_stream(to + at, from + at);
	memcpy(to + at, from + at, size - at);
}
#endif

/* Copies @count rows of @size bytes, end to end, to @to. None may overlap it. */
void pinned_gather(char *to, const char *const *from, size_t count, size_t size)
{
#ifdef __SSE2__
	if (size >= SMALL_PAGE && count * size >= STREAM_FROM) {
		for (size_t i = 0; i < count; i++)
			row_stream(to + i * size, from[i], size);
		/* Streamed stores are not ordered before the message that announces the batch. */
		_mm_sfence();
		return;
	}
#endif
	for (size_t i = 0; i < count; i++)
		memcpy(to + i * size, from[i], size);
}
