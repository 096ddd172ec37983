/* SPDX-License-Identifier: MIT */
/* Reads the lines and fields of a table, as programs, editors and spreadsheets save it. */
#ifndef PINNED_CLI_CSV_H
#define PINNED_CLI_CSV_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#define CSV_MAX_LINE 4096
#define CSV_MAX_FIELDS 64

/* Set @in and zero the rest. */
struct csv {
	FILE *in;
	uint32_t line; /* the number of the line in @text, from 1 */
	char text[CSV_MAX_LINE + 1];
	bool unended; /* the file ends before that line's newline */

	size_t count; /* how many fields, not counting empty ones at the end */
	const char *fields[CSV_MAX_FIELDS];

	char storage[CSV_MAX_LINE + 1];
	bool after_cr, utf16, big_endian;
};

/*
 * Reads a line of UTF-8 or UTF-16 with any line ending. Returns 1, 0 at the end of the file, or
 * -errno.
 */
int csv_read(struct csv *csv);

/* Splits that line into fields, unquoted and trimmed. It may be tried with several separators. */
int csv_split(struct csv *csv, char separator);

/* A field of the latest split, or "" past the last. */
const char *csv_field(const struct csv *csv, size_t index);

#endif
