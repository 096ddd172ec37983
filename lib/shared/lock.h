/* SPDX-License-Identifier: MIT */
/*
 * Locks between processes, which the kernel drops when their holder dies. The holder
 * may also be stopped, so each call gives up after @patience_ms and returns false.
 */
#ifndef PINNED_SHARED_LOCK_H
#define PINNED_SHARED_LOCK_H

#include "base/util.h"

/*
 * Locks a range of a file. The lock belongs to the whole process: its threads do not exclude each
 * other, and closing any of its descriptors of that file drops the lock.
 */
bool range_lock(int fd, uint64_t offset, size_t size, unsigned int patience_ms);
void range_unlock(int fd, uint64_t offset, size_t size);

/* Locks a folder or a device. This excludes every other open() of it, even in this process. */
bool file_lock(int fd, unsigned int patience_ms);
void file_unlock(int fd);

#endif
