// SPDX-License-Identifier: MIT
#include "sys/sysfile.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

__attribute__((format(printf, 3, 0))) static bool file_read(char *text, size_t size,
							    const char *format, va_list args)
{
	char path[PATH_MAX];
	size_t used = 0;
	ssize_t got;
	int fd;

	text[0] = '\0';
	if (vsnprintf(path, sizeof(path), format, args) >= (int)sizeof(path))
		return false;
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return false;
	do {
		got = TEMP_FAILURE_RETRY(read(fd, text + used, size - 1 - used));
		used += got > 0 ? (size_t)got : 0;
	} while (got > 0 && used < size - 1);
	close(fd);
	text[used] = '\0';
	return got >= 0;
}

bool sysfile_read(char *text, size_t size, const char *format, ...)
{
	va_list args;
	bool ok;

	va_start(args, format);
	ok = file_read(text, size, format, args);
	va_end(args);
	return ok;
}

bool sysfile_number(uint64_t *value, const char *format, ...)
{
	char text[32];
	va_list args;
	bool ok;

	va_start(args, format);
	ok = file_read(text, sizeof(text), format, args);
	va_end(args);
	if (!ok || text[0] < '0' || text[0] > '9')
		return false;
	*value = strtoull(text, NULL, 10);
	return true;
}

uint64_t sysfile_field(const char *text, const char *name)
{
	size_t length = strlen(name);

	for (const char *at = text; (at = strstr(at, name)); at += length) {
		uint64_t value;
		char *end;

		if ((at > text && !strchr(" \n", at[-1])) || !at[length] ||
		    !strchr(" :", at[length]))
			continue;
		value = strtoull(at + length + 1, &end, 10);
		return strncmp(end, " kB", 3) ? value : value * KIB;
	}
	return 0;
}
