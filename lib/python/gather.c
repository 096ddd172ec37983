// SPDX-License-Identifier: MIT
/*
 * The copy with which the DataLoader stacks samples. It is private to the wheel.
 *
 * A batch is far larger than the CPU's caches, and the GPU reads it next, so it is best written
 * with streaming stores. memcpy() sees only one sample at a time, and would not use them.
 */
#include <string.h>

#include "base/util.h"
#include "copy/streaming.h"

#define STREAM_FROM MIB

void pinned_gather(char *to, const char *const *from, size_t count, size_t size);

/* Copies @count rows of @size bytes, end to end, to @to. None may overlap it. */
void pinned_gather(char *to, const char *const *from, size_t count, size_t size)
{
	for (size_t i = 0; i < count; i++) {
		if (count * size >= STREAM_FROM)
			streaming_copy(to + i * size, from[i], size);
		else
			memcpy(to + i * size, from[i], size);
	}
	streaming_finish();
}
