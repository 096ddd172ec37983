/* SPDX-License-Identifier: MIT */
/* Copies within host memory, for data that this core will not read again. */
#ifndef PINNED_COPY_STREAMING_H
#define PINNED_COPY_STREAMING_H

#include <stddef.h>

/*
 * Like memcpy(), but writes past the caches where the CPU can. An ordinary store first reads the
 * line that it writes. memcpy() avoids that only for sizes far above one thread's share of a copy.
 * Call streaming_finish() before another thread or a GPU is told of the data.
 */
void streaming_copy(void *to, const void *from, size_t size);
void streaming_finish(void);

#endif
