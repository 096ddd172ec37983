/* SPDX-License-Identifier: MIT */
/* What the kernel says of the program's own mappings. */
#ifndef PINNED_SYS_MAPS_H
#define PINNED_SYS_MAPS_H

#include "base/util.h"

/* A part of one writable mapping whose pages live in memory alone, not in a file on a disk. */
struct memory_mapping {
	uintptr_t start, end;
	uint64_t offset; /* of @start in the memory file */
	bool shared;
	bool anonymous; /* private, and with no file behind it */
	bool hugetlb;
	bool whole; /* the part is all of the mapping */
};

/*
 * Lists such mappings between @start and @end, cut to that range, in an array
 * that the caller frees. Files on disks, devices and read-only memory are left out.
 */
int mappings_list(uintptr_t start, uintptr_t end, struct memory_mapping **list, size_t *count);

/*
 * False only if the mapping is known to have no userfaultfd handler. Finding out walks the pages of
 * the whole process, so that is not done for a mapping that is small beside them.
 */
bool mapping_may_have_handler(const struct memory_mapping *mapping);

/*
 * Counts the bytes between two page boundaries that are not in memory, and may
 * stop once it has found @enough. False if a part that it looked at is not mapped.
 * Where the kernel cannot tell, as under gVisor, all of them count.
 */
bool mappings_absent(uintptr_t start, uintptr_t end, size_t enough, size_t *absent);

#endif
