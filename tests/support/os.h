/* SPDX-License-Identifier: MIT */
/* What the kernel says of this process, to hold the library's own figures against. */
#ifndef SUPPORT_OS_H
#define SUPPORT_OS_H

#include <stdbool.h>
#include <stddef.h>

struct os_usage {
	size_t descriptors;
	size_t threads;
	size_t file_bytes; /* pages in the library's memory files, mapped or not */
	size_t mapped_bytes; /* address space given to those files */
};

struct os_usage os_usage(void);

/* The sum of the numbers after @key in a file such as /proc/self/status, in bytes if in kB. */
size_t os_field(const char *path, const char *key);
/* The bytes of a kind, such as "AnonHugePages:", in all of this process's mappings. */
size_t os_mapped(const char *key);

bool os_resident(const void *ptr, size_t size);

/* Whether this kernel, as it is set up, gives a memory file huge pages on request. */
bool os_has_shared_thp(void);

#endif
