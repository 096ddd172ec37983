/* SPDX-License-Identifier: MIT */
/* Byte counts as people write them. */
#ifndef PINNED_BASE_SIZE_H
#define PINNED_BASE_SIZE_H

#include <stddef.h>
#include <stdint.h>

/* Reads "512m", "0.5G", "2 GiB" or "2GB", all powers of 1024. -EINVAL names the text. */
int size_parse(const char *text, size_t *size);

struct size_text {
	char text[48];
};

struct size_text size_format(uint64_t size);

/* "1.5 GiB", valid to the end of the enclosing full expression. */
#define SIZE_TEXT(size) (size_format(size).text)

#endif
