/* SPDX-License-Identifier: MIT */
/* The small text files of /proc and /sys. None of this sets the last error. */
#ifndef PINNED_SYS_SYSFILE_H
#define PINNED_SYS_SYSFILE_H

#include "base/util.h"

/* Reads as much as fits, as a string. False if the file cannot be read. */
bool sysfile_read(char *text, size_t size, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

/* False also if the file holds a word, such as "max" or "-1". */
bool sysfile_number(uint64_t *value, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The number after the word @name in meminfo or memory.stat text, with "kB" applied; else 0. */
uint64_t sysfile_field(const char *text, const char *name);

#endif
