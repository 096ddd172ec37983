// SPDX-License-Identifier: MIT
#include "guest.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../gup/pinned_gup.h"

#define SMALL 4096L

long lease_available;

static int result(long value)
{
	return value < 0 ? -errno : (int)value;
}

long guest_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int text_write(const char *path, const char *format, ...)
{
	int fd = open(path, O_WRONLY | O_CLOEXEC), err;
	va_list args;

	if (fd < 0)
		return -errno;
	va_start(args, format);
	err = vdprintf(fd, format, args) < 0 ? -errno : 0;
	va_end(args);
	close(fd);
	return err;
}

const char *text_read(const char *path)
{
	static char text[16384];
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	size_t length = 0;
	ssize_t got;

	while (fd >= 0 && (got = read(fd, text + length, sizeof(text) - 1 - length)) > 0)
		length += got;
	if (fd >= 0)
		close(fd);
	text[length] = '\0';
	return text;
}

long text_number(const char *path, const char *key)
{
	const char *found = strstr(text_read(path), key);

	return found && *found ? strtol(found + strlen(key), NULL, 10) : -1;
}

long node_bytes(int node, const char *name)
{
	char path[128];

	snprintf(path, sizeof(path), SYSFS "/node%d/%s_bytes", node, name);
	return text_number(path, "");
}

int node_resize(int node, long bytes)
{
	char path[128];

	snprintf(path, sizeof(path), SYSFS "/node%d/reserved_bytes", node);
	return text_write(path, "%ld", bytes);
}

bool node_is_idle(int node, long bytes)
{
	return node_bytes(node, "free") == bytes && node_bytes(node, "reserved") == bytes &&
	       !node_bytes(node, "leased") && !node_bytes(node, "dirty");
}

long module_wait_ms(void)
{
	return text_number("/sys/module/pinned/parameters/wait_ms", "");
}

int lease_create(long size, int node)
{
	struct pinned_lease_args args = { .size = size, .node = node };
	int device = open("/dev/pinned", O_RDWR | O_CLOEXEC), lease;

	if (device < 0)
		return -errno;
	lease = result(ioctl(device, PINNED_IOC_LEASE, &args));
	lease_available = (long)args.available;
	close(device);
	return lease;
}

int lease_fill(int lease, long offset, long size, int node)
{
	struct pinned_range_args args = { .offset = offset, .size = size, .node = node };
	int err = result(ioctl(lease, PINNED_IOC_FILL, &args));

	lease_available = (long)args.available;
	return err;
}

int lease_release(int lease, long offset, long size)
{
	struct pinned_range_args args = { .offset = offset, .size = size };

	return result(ioctl(lease, PINNED_IOC_RELEASE, &args));
}

int lease_seal(int lease)
{
	return result(ioctl(lease, PINNED_IOC_SEAL));
}

int name_call(int fd, unsigned long request, const char *name, unsigned int mode)
{
	struct pinned_name_args args = { .mode = mode };
	int device = fd < 0 ? open("/dev/pinned", O_RDWR) : -1, result;

	snprintf(args.name, sizeof(args.name), "%s", name);
	result = ioctl(fd < 0 ? device : fd, request, &args);
	if (result < 0)
		result = -errno;
	if (device >= 0)
		close(device);
	return result;
}

char *lease_map(int lease, long offset, long size)
{
	void *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, lease, offset);

	return address == MAP_FAILED ? NULL : address;
}

int pin_open(void)
{
	return result(open("/dev/pinned_gup", O_RDWR | O_CLOEXEC));
}

int pin_take(int pin, void *address, long size)
{
	struct gup_range range = { .address = (uintptr_t)address, .size = size };

	return result(ioctl(pin, GUP_PIN, &range));
}

int memory_node(const void *address, long size)
{
	int first = -1;

	for (long offset = 0; offset < size; offset += HUGE) {
		int node = -1;

		if (syscall(SYS_get_mempolicy, &node, NULL, 0, (const char *)address + offset,
			    MPOL_F_NODE | MPOL_F_ADDR))
			return -errno;
		if (offset && node != first)
			return -1;
		first = node;
	}
	return first;
}

static uint64_t word_of(int byte)
{
	return 0x0101010101010101ULL * (uint8_t)byte;
}

bool memory_is(const void *address, long size, int byte)
{
	const volatile uint64_t *words = address;

	for (long i = 0; i < size / 8; i += SMALL / 8) {
		if (words[i] != word_of(byte) || words[i + SMALL / 8 - 1] != word_of(byte))
			return false;
	}
	return true;
}

void memory_mark(void *address, long size, int byte)
{
	volatile uint64_t *words = address;

	for (long i = 0; i < size / 8; i += SMALL / 8) {
		words[i] = word_of(byte);
		words[i + SMALL / 8 - 1] = word_of(byte);
	}
}

void memory_populate(void *address, long size)
{
	if (!madvise(NULL, 0, MADV_POPULATE_WRITE))
		madvise(address, size, MADV_POPULATE_WRITE);
	else
		memory_mark(address, size & -SMALL, 0);
}

static __thread sigjmp_buf sigbus_return;

static void sigbus_handle(int number)
{
	siglongjmp(sigbus_return, 1);
}

bool memory_gives_sigbus(const char *address)
{
	struct sigaction action = { .sa_handler = sigbus_handle }, old;
	volatile bool signalled = true;

	sigaction(SIGBUS, &action, &old);
	if (!sigsetjmp(sigbus_return, 1)) {
		(void)*(const volatile char *)address;
		signalled = false;
	}
	sigaction(SIGBUS, &old, NULL);
	return signalled;
}

long memory_pmd_mapped(void)
{
	return text_number("/proc/self/smaps_rollup", "FilePmdMapped:") * 1024;
}

int cpu_bind_to_node(int node)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	for (int i = 0; i < NODE_CPUS; i++)
		CPU_SET(node * NODE_CPUS + i, &cpus);
	return result(sched_setaffinity(0, sizeof(cpus), &cpus));
}

int user_become(uid_t uid, bool member)
{
	const gid_t group = GROUP_PINNED;

	if (setgroups(member, &group) || setgid(uid) || setuid(uid))
		return -errno;
	return 0;
}

int container_enter(uid_t uid)
{
	int err = user_become(uid, true);

	/* A process that has changed its user does not own its files in /proc otherwise. */
	if (!err && (prctl(PR_SET_DUMPABLE, 1) || unshare(CLONE_NEWUSER)))
		err = -errno;
	return err ?: text_write("/proc/self/uid_map", "0 %u 1", uid);
}

int child_wait(pid_t pid)
{
	int status;

	if (waitpid(pid, &status, 0) != pid)
		return -errno;
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

int child_kill(pid_t pid)
{
	if (pid <= 0)
		return -EINVAL;
	kill(pid, SIGKILL);
	return child_wait(pid);
}
