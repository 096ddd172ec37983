/* SPDX-License-Identifier: MIT */
/* What the programs that run in the guests share. Calls return -errno unless they say otherwise. */
#ifndef GUEST_H
#define GUEST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "pinned_uapi.h"

#define MB (1L << 20)
#define HUGE ((long)PINNED_PAGE_SIZE)
#define ANY PINNED_NODE_ANY

/* Every guest has two nodes, each with two CPUs. */
#define NODES 2
#define NODE_CPUS 2

#define USER 1000
#define OTHER_USER 1001
#define GROUP_PINNED 900

#define SYSFS "/sys/kernel/pinned"
#define QUOTA SYSFS "/user_quota_bytes"

/* Generous, since the guest is emulated on a machine that may be busy. */
#define PATIENCE_MS 30000

/* Is @condition true now, or within PATIENCE_MS? */
#define eventually(condition)                                           \
	({                                                              \
		long deadline_ = guest_ms() + PATIENCE_MS;              \
		bool met_;                                              \
		while (!(met_ = (condition)) && guest_ms() < deadline_) \
			usleep(2000);                                   \
		met_;                                                   \
	})

long guest_ms(void);

int text_write(const char *path, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* The file's text, valid until the next call; empty if it cannot be read. */
const char *text_read(const char *path);
/* The number after @key in a file such as /proc/vmstat, or -1. */
long text_number(const char *path, const char *key);

/* @name is "reserved", "target", "free", "leased" or "dirty". */
long node_bytes(int node, const char *name);
int node_resize(int node, long bytes);
/* Holds @bytes, and all of it is free. */
bool node_is_idle(int node, long bytes);
long module_wait_ms(void);

/* These return the descriptor or result, and leave the ioctl's `available` in lease_available. */
extern long lease_available;
int lease_create(long size, int node);
int lease_fill(int lease, long offset, long size, int node);
int lease_release(int lease, long offset, long size);
int lease_seal(int lease);
/* @request is PINNED_IOC_LINK on a lease; with an @fd of -1, OPEN or UNLINK on the device. */
int name_call(int fd, unsigned long request, const char *name, unsigned int mode);
/* Shared and writable; NULL on failure. */
char *lease_map(int lease, long offset, long size);

/* A descriptor of the test module, with no pin yet or with a long-term pin on the range. */
int pin_open(void);
int pin_take(int pin, void *address, long size);

/* The node of every huge page of the range; -1 if they differ. */
int memory_node(const void *address, long size);
/* Samples the first and last word of each 4 KiB, because the guest is slow. */
bool memory_is(const void *address, long size, int byte);
void memory_mark(void *address, long size, int byte);
/* Faults in memory that holds only zeros, also before Linux 5.14. */
void memory_populate(void *address, long size);
bool memory_gives_sigbus(const char *address);
/* Bytes of this process that are mapped from a file by whole PMDs. */
long memory_pmd_mapped(void);

int cpu_bind_to_node(int node);
/* Gives up root for @uid, with GROUP_PINNED if @member. */
int user_become(uid_t uid, bool member);
/* From root, enters a new user namespace in which it is root, and is @uid to the host. */
int container_enter(uid_t uid);
/* The exit status, or 128 plus the signal. */
int child_wait(pid_t pid);
int child_kill(pid_t pid);

#endif
