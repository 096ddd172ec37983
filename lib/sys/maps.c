// SPDX-License-Identifier: MIT
#include "sys/maps.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"

/* Walking this many pages costs less than faulting one. */
#define WALKED_PER_FAULT 16

/* One line of /proc/self/maps. */
struct map_line {
	uintptr_t start, end;
	uint64_t offset, inode;
	unsigned int major, minor;
	char access[5];
	const char *name;
};

enum medium {
	MEDIUM_OTHER,
	MEDIUM_MEMORY,
	MEDIUM_HUGETLB,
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
static enum medium mount_medium(const struct map_line *line)
{
	FILE *mounts = fopen("/proc/self/mountinfo", "re");
	enum medium medium = MEDIUM_OTHER;
	unsigned int major, minor;
	size_t capacity = 0;
	char *text = NULL;

	if (!mounts)
		return medium;
	while (getline(&text, &capacity, mounts) > 0) {
		if (sscanf(text, "%*u %*u %u:%u", &major, &minor) != 2 || major != line->major ||
		    minor != line->minor)
			continue;
		if (strstr(text, " - tmpfs "))
			medium = MEDIUM_MEMORY;
		else if (strstr(text, " - hugetlbfs "))
			medium = MEDIUM_HUGETLB;
		break;
	}
	free(text);
	fclose(mounts);
	return medium;
}

static enum medium file_medium(const struct map_line *line)
{
	/* The kernel keeps these files on mounts of its own, which mountinfo does not list. */
	static const char *const unlisted[] = { "/dev/zero (deleted)", "/memfd:", "/SYSV",
						"[anon_shmem:" };

	if (line->major)
		return MEDIUM_OTHER;
	if (starts_with(line->name, "/anon_hugepage"))
		return MEDIUM_HUGETLB;
	for (size_t i = 0; i < ARRAY_SIZE(unlisted); i++) {
		if (starts_with(line->name, unlisted[i]))
			return MEDIUM_MEMORY;
	}
	/* A container's /dev is a tmpfs too, but its device nodes do not map tmpfs pages. */
	if (starts_with(line->name, "/dev/") && !starts_with(line->name, "/dev/shm/") &&
	    !starts_with(line->name, "/dev/hugepages"))
		return MEDIUM_OTHER;
	return mount_medium(line);
}

static bool mapping_describe(const struct map_line *line, uintptr_t start, uintptr_t end,
			     struct memory_mapping *mapping)
{
	bool anonymous = !line->major && !line->minor && !line->inode;
	enum medium medium;

	if (!starts_with(line->access, "rw"))
		return false;
	medium = anonymous ? MEDIUM_MEMORY : file_medium(line);
	start = MAX(start, line->start);
	*mapping = (struct memory_mapping){
		.start = start,
		.end = MIN(end, line->end),
		.offset = line->offset + (start - line->start),
		.shared = line->access[3] == 's',
		.anonymous = anonymous,
		.hugetlb = medium == MEDIUM_HUGETLB,
		.whole = start == line->start && end >= line->end,
	};
	return medium != MEDIUM_OTHER;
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

bool mapping_may_have_handler(const struct memory_mapping *mapping)
{
	bool handled = true, reached = false;
	struct map_line line;
	struct rusage usage;
	size_t capacity = 0;
	char *text = NULL;
	FILE *smaps;

	if (getrusage(RUSAGE_SELF, &usage) ||
	    (size_t)usage.ru_maxrss * KIB / WALKED_PER_FAULT > mapping->end - mapping->start)
		return true;
	smaps = fopen("/proc/self/smaps", "re");
	if (!smaps)
		return true;
	while (getline(&text, &capacity, smaps) > 0) {
		if (map_line_parse(text, &line)) {
			reached = line.start <= mapping->start && mapping->end <= line.end;
		} else if (reached && starts_with(text, "VmFlags:")) {
			/* A handler's modes are "um", "uw" and "ui". */
			handled = strstr(text, " u");
			break;
		}
	}
	free(text);
	fclose(smaps);
	return handled;
}

/* In some sandboxes, mincore() reports every page as resident, even one never touched. */
static bool mincore_always_says_yes(void)
{
	static atomic_int known = -1;
	unsigned char resident;
	void *page;

	if (known >= 0)
		return known;
	page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (page == MAP_FAILED)
		return false;
	if (!mincore(page, 1, &resident))
		known = resident & 1;
	munmap(page, 1);
	return known > 0;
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
		if (present && mincore_always_says_yes())
			present = 0;
		*absent += (pages - present) * page;
		start += pages * page;
	}
	return true;
}
