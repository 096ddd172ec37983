// SPDX-License-Identifier: MIT
#include "shared/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>

#define RETRY_NS (200 * NS_PER_US)

/* Call this after a failed attempt. If another is worth making, it pauses and returns true. */
static bool lock_retry(uint64_t start_ns, unsigned int patience_ms)
{
	if ((errno != EAGAIN && errno != EACCES) ||
	    clock_ns() - start_ns >= patience_ms * NS_PER_MS)
		return false;
	sleep_ns(RETRY_NS);
	return true;
}

/* Not F_OFD_SETLK: all who open a named lease share one open file, and so would share its locks. */
static int range_set(int fd, uint64_t offset, size_t size, short type)
{
	struct flock range = { .l_type = type, .l_start = (off_t)offset, .l_len = (off_t)size };

	return fcntl(fd, F_SETLK, &range);
}

bool range_lock(int fd, uint64_t offset, size_t size, unsigned int patience_ms)
{
	for (uint64_t start = clock_ns(); range_set(fd, offset, size, F_WRLCK);) {
		if (!lock_retry(start, patience_ms))
			return false;
	}
	return true;
}

void range_unlock(int fd, uint64_t offset, size_t size)
{
	range_set(fd, offset, size, F_UNLCK);
}

bool file_lock(int fd, unsigned int patience_ms)
{
	for (uint64_t start = clock_ns(); flock(fd, LOCK_EX | LOCK_NB);) {
		if (!lock_retry(start, patience_ms))
			return false;
	}
	return true;
}

void file_unlock(int fd)
{
	flock(fd, LOCK_UN);
}
