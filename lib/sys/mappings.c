// SPDX-License-Identifier: MIT
#include "sys/mappings.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"

/* One line of /proc/self/maps. */
struct map_line {
	uintptr_t start, end;
	uint64_t offset, inode;
	unsigned int major, minor;
	char access[5];
	const char *name;
};

enum backing {
	BACKING_OTHER,
	BACKING_MEMORY,
	BACKING_HUGETLB,
};

static bool map_line_parse(const char *text, struct map_line *line)
{
	int name_at = 0;

	sscanf(text, "%" SCNxPTR "-%" SCNxPTR " %4s %" SCNx64 " %x:%x %" SCNu64 " %n", &line->start,
	       &line->end, line->access, &line->offset, &line->major, &line->minor, &line->inode,
	       &name_at);
	line->name = text + name_at;
	return name_at;
}

static bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

/* Finds the mount by device number, since the file may be deleted or lie outside our root. */
static enum backing mount_backing(const struct map_line *line)
{
	FILE *mounts = fopen("/proc/self/mountinfo", "re");
	enum backing backing = BACKING_OTHER;
	unsigned int major, minor;
	size_t capacity = 0;
	char *text = NULL;

	if (!mounts)
		return backing;
	while (getline(&text, &capacity, mounts) > 0) {
		if (sscanf(text, "%*u %*u %u:%u", &major, &minor) != 2 || major != line->major ||
		    minor != line->minor)
			continue;
		if (strstr(text, " - tmpfs "))
			backing = BACKING_MEMORY;
		else if (strstr(text, " - hugetlbfs "))
			backing = BACKING_HUGETLB;
		break;
	}
	free(text);
	fclose(mounts);
	return backing;
}

static enum backing file_backing(const struct map_line *line)
{
	/* The kernel keeps these files on mounts of its own, which mountinfo does not list. */
	static const char *const unlisted[] = { "/dev/zero (deleted)", "/memfd:", "/SYSV",
						"[anon_shmem:" };

	if (line->major)
		return BACKING_OTHER;
	if (starts_with(line->name, "/anon_hugepage"))
		return BACKING_HUGETLB;
	for (size_t i = 0; i < ARRAY_SIZE(unlisted); i++) {
		if (starts_with(line->name, unlisted[i]))
			return BACKING_MEMORY;
	}
	/* A container's /dev is a tmpfs too, but its device nodes do not map tmpfs pages. */
	if (starts_with(line->name, "/dev/") && !starts_with(line->name, "/dev/shm/") &&
	    !starts_with(line->name, "/dev/hugepages"))
		return BACKING_OTHER;
	return mount_backing(line);
}

static bool mapping_describe(const struct map_line *line, uintptr_t start, uintptr_t end,
			     struct memory_mapping *mapping)
{
	bool anonymous = !line->major && !line->minor && !line->inode;
	enum backing backing;

	if (!starts_with(line->access, "rw"))
		return false;
	backing = anonymous ? BACKING_MEMORY : file_backing(line);
	start = MAX(start, line->start);
	*mapping = (struct memory_mapping){
		.start = start,
		.end = MIN(end, line->end),
		.offset = line->offset + (start - line->start),
		.shared = line->access[3] == 's',
		.anonymous = anonymous,
		.hugetlb = backing == BACKING_HUGETLB,
	};
	return backing != BACKING_OTHER;
}

int mappings_list(uintptr_t start, uintptr_t end, struct memory_mapping **list, size_t *count)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	size_t capacity = 0, room = 0;
	char *text = NULL;
	int err = 0;

	*list = NULL;
	*count = 0;
	if (!maps)
		return error_errno("opening /proc/self/maps");
	while (start < end && getline(&text, &capacity, maps) > 0) {
		struct memory_mapping mapping, *grown;
		struct map_line line;

		if (!map_line_parse(text, &line) || line.end <= start)
			continue;
		if (line.start < end && mapping_describe(&line, start, end, &mapping)) {
			if (*count == room) {
				room = 2 * room + 1;
				grown = reallocarray(*list, room, sizeof(mapping));
				if (!grown) {
					err = error_no_memory();
					break;
				}
				*list = grown;
			}
			(*list)[(*count)++] = mapping;
		}
		start = line.end;
	}
	free(text);
	fclose(maps);
	return err;
}

bool mappings_absent(uintptr_t start, uintptr_t end, size_t enough, size_t *absent)
{
	size_t page = (size_t)getpagesize();
	unsigned char resident[4096];

	for (*absent = 0; start < end && *absent < enough;) {
		size_t pages = MIN((end - start) / page, sizeof(resident)), present = 0;

		if (mincore((void *)start, pages * page, resident))
			return false;
		for (size_t i = 0; i < pages; i++)
			present += resident[i] & 1;
		*absent += (pages - present) * page;
		start += pages * page;
	}
	return true;
}
