// SPDX-License-Identifier: MIT
#include "os.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "harness.h"
#include "syscalls.h"

#define LIBRARY_FILE "/memfd:pinned"

static void descriptors_measure(struct os_usage *usage)
{
	DIR *dir = opendir("/proc/self/fd");
	struct dirent *entry;

	assert_that(dir);
	while ((entry = readdir(dir))) {
		char target[256] = "";
		struct stat file;

		if (readlinkat(dirfd(dir), entry->d_name, target, sizeof(target) - 1) < 0)
			continue;
		usage->descriptors++;
		if (strstr(target, LIBRARY_FILE) && !fstatat(dirfd(dir), entry->d_name, &file, 0))
			usage->file_bytes += file.st_blocks * 512;
	}
	closedir(dir);
}

static void mappings_measure(struct os_usage *usage)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char line[512];
	size_t start, end;

	assert_that(maps);
	while (fgets(line, sizeof(line), maps))
		if (strstr(line, LIBRARY_FILE) && sscanf(line, "%zx-%zx", &start, &end) == 2)
			usage->mapped_bytes += end - start;
	fclose(maps);
}

struct os_usage os_usage(void)
{
	struct os_usage usage = { .threads = os_field("/proc/self/status", "Threads:") };

	descriptors_measure(&usage);
	mappings_measure(&usage);
	return usage;
}

size_t os_field(const char *path, const char *key)
{
	FILE *file = fopen(path, "re");
	char line[256];
	size_t value = 0;

	assert_that(file);
	while (fgets(line, sizeof(line), file))
		if (!strncmp(line, key, strlen(key)))
			value += strtoull(line + strlen(key), NULL, 10) *
				 (strstr(line, "kB") ? KIB : 1);
	fclose(file);
	return value;
}

/* On Linux 6.1, smaps_rollup skips a mapping whenever another thread wants to change one. */
size_t os_mapped(const char *key)
{
	return os_field("/proc/self/smaps", key);
}

bool os_resident(const void *ptr, size_t size)
{
	size_t page = getpagesize();
	size_t offset = (uintptr_t)ptr % page;
	size_t count = round_up(offset + size, page) / page;
	unsigned char *pages = malloc(count);
	bool resident = pages && !mincore((char *)ptr - offset, count * page, pages);

	for (size_t i = 0; resident && i < count; i++)
		resident = pages[i] & 1;
	free(pages);
	return resident;
}

bool os_has_shared_thp(void)
{
	char *area = mmap(NULL, 4 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char *page = area + (-(uintptr_t)area & (2 * MIB - 1));
	int fd = memfd_create("probe", MFD_CLOEXEC);
	bool huge;

	assert_that(area != MAP_FAILED && fd >= 0 && !ftruncate(fd, 2 * MIB));
	assert_that(mmap(page, 2 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) ==
		    page);
	*page = 1;
	huge = !madvise(page, 2 * MIB, MADV_COLLAPSE);
	munmap(area, 4 * MIB);
	close(fd);
	return huge;
}
