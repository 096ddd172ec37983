// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Resizing through sysfs, and unloading. */
#include <kselftest_harness.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include "../gup/pinned_gup.h"
#include "fixture.h"

#define RESERVED SYSFS "/node0/reserved_bytes"

static long node_free_memory(int node)
{
	char path[64];

	snprintf(path, sizeof(path), "/sys/devices/system/node/node%d/meminfo", node);
	return text_number(path, "MemFree:") * 1024;
}

CASE(sizes_as_people_type_them)
{
	static const char *const same[] = {
		"8M",
		"8m",
		"8192K",
		"8192k\n",
		"8388608",
		" 8 MiB\r\n",
		"8mb",
		"008M",
		"7M",
		"\xef\xbb\xbf"
		"8M",
		"0.0078G",
	};

	for (size_t i = 0; i < ARRAY_SIZE(same); i++) {
		ASSERT_EQ(0, node_resize(0, 0));
		EXPECT_EQ(0, text_write(RESERVED, "%s", same[i])) TH_LOG("'%s'", same[i]);
		EXPECT_TRUE(node_is_idle(0, 8 * MB)) TH_LOG("'%s'", same[i]);
	}
	EXPECT_EQ(RESERVE, node_bytes(1, "reserved"));
}

CASE(bad_sizes_change_nothing)
{
	static const char *const bad[] = {
		"\n", "M", "-2M", "2X", "2MM", "2M 2M", "0x200000", "1,5G", "1.5", "0:2M", "4096",
	};

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		EXPECT_EQ(-EINVAL, text_write(RESERVED, "%s", bad[i])) TH_LOG("'%s'", bad[i]);
		EXPECT_EQ(-EINVAL, text_write(QUOTA, "%s", bad[i])) TH_LOG("'%s'", bad[i]);
	}
	EXPECT_EQ(-EINVAL, text_write(RESERVED, "max"));
	EXPECT_EQ(-EINVAL, text_write(RESERVED, "1%c6%cG%c", 0, 0, 0));
	EXPECT_EQ(-ERANGE, text_write(RESERVED, "18446744073709551616"));
	EXPECT_EQ(-ERANGE, text_write(RESERVED, "17179869184G"));
	EXPECT_EQ(-EACCES, text_write(SYSFS "/node0/free_bytes", "0"));
	EXPECT_TRUE(node_is_idle(0, RESERVE));
	EXPECT_STREQ("max\n", text_read(QUOTA));
}

CASE(quota_reads_back)
{
	ASSERT_EQ(0, text_write(QUOTA, "1g\n"));
	EXPECT_STREQ("1073741824\n", text_read(QUOTA));
	ASSERT_EQ(0, text_write(QUOTA, "MAX\n"));
	EXPECT_STREQ("max\n", text_read(QUOTA));
}

CASE(memory_comes_from_its_node_and_goes_back)
{
	long before = node_free_memory(1);

	ASSERT_EQ(0, node_resize(1, RESERVE + 256 * MB));
	EXPECT_LT(node_free_memory(1), before - 192 * MB);
	ASSERT_EQ(0, node_resize(1, RESERVE));
	EXPECT_GT(node_free_memory(1), before - 64 * MB);
}

CASE(shrink_spares_a_lease_and_completes_later)
{
	int lease = lease_create(8 * HUGE, 0);
	char *data = lease_map(lease, 0, 8 * HUGE);

	memory_mark(data, 8 * HUGE, 1);
	ASSERT_EQ(0, node_resize(0, 2 * HUGE));
	EXPECT_EQ(8 * HUGE, node_bytes(0, "reserved"));
	EXPECT_EQ(2 * HUGE, node_bytes(0, "target"));
	EXPECT_EQ(-ENOMEM, lease_create(HUGE, 0));
	EXPECT_TRUE(memory_is(data, 8 * HUGE, 1));

	ASSERT_EQ(0, lease_release(lease, 0, 3 * HUGE));
	EXPECT_TRUE(eventually(node_bytes(0, "reserved") == 5 * HUGE));
	EXPECT_EQ(0, node_bytes(0, "free"));
	ASSERT_EQ(0, lease_release(lease, 0, 8 * HUGE));
	EXPECT_TRUE(eventually(node_is_idle(0, 2 * HUGE)));
}

CASE(grow_cancels_a_pending_shrink)
{
	int lease = lease_create(8 * HUGE, 0);

	ASSERT_EQ(0, node_resize(0, 0));
	ASSERT_EQ(0, node_resize(0, 10 * HUGE));
	close(lease);
	EXPECT_TRUE(eventually(node_is_idle(0, 10 * HUGE)));
}

CASE(impossible_grow_keeps_what_it_got_and_kills_nobody)
{
	long kills = text_number("/proc/vmstat", "oom_kill "), got;
	char *more;

	for (int node = 0; node < NODES; node++) {
		EXPECT_EQ(-ENOMEM, node_resize(node, 1L << 40));
		got = node_bytes(node, "reserved");
		EXPECT_GT(got, 4 * RESERVE);
		EXPECT_EQ(got, node_bytes(node, "target"));
	}

	/* What is left is enough to go on working. */
	more = mmap(NULL, 64 * MB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	memory_mark(more, 64 * MB, 1);
	EXPECT_EQ(kills, text_number("/proc/vmstat", "oom_kill "));
}

static void signal_ignore(int number)
{
}

CASE(grow_can_be_interrupted)
{
	const struct sigaction action = { .sa_handler = signal_ignore };
	const struct itimerval often = { { 0, 2000 }, { 0, 2000 } }, never = {};
	int fd = open(RESERVED, O_WRONLY);

	ASSERT_EQ(0, sigaction(SIGALRM, &action, NULL));
	ASSERT_EQ(0, setitimer(ITIMER_REAL, &often, NULL));
	EXPECT_EQ(-1, write(fd, "1T", 2));
	EXPECT_EQ(EINTR, errno);
	ASSERT_EQ(0, setitimer(ITIMER_REAL, &never, NULL));
	EXPECT_GE(node_bytes(0, "reserved"), RESERVE);
	EXPECT_EQ(node_bytes(0, "target"), node_bytes(0, "reserved"));
}

static int module_unload(void)
{
	return syscall(SYS_delete_module, "pinned", O_NONBLOCK) ? -errno : 0;
}

CASE(rmmod_is_refused_while_in_use)
{
	int device = open("/dev/pinned", O_RDWR), lease, handle;
	char *data, path[64];

	EXPECT_EQ(-EWOULDBLOCK, module_unload());
	close(device);

	lease = lease_create(HUGE, 0);
	EXPECT_EQ(-EWOULDBLOCK, module_unload());

	data = lease_map(lease, 0, HUGE);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", lease);
	handle = open(path, O_PATH);
	ASSERT_GE(handle, 0);
	close(lease);
	EXPECT_EQ(-EWOULDBLOCK, module_unload());

	munmap(data, HUGE);
	EXPECT_EQ(-EWOULDBLOCK, module_unload());
	close(handle);
	EXPECT_STREQ("0\n", text_read("/sys/module/pinned/refcnt"));
}

CASE(rmmod_leaves_pinned_pages_to_their_pin)
{
	int lease = lease_create(RESERVE, 0), pin = pin_open();
	char *data = lease_map(lease, 0, RESERVE);

	ASSERT_EQ(0, pin_take(pin, data, RESERVE));
	ASSERT_EQ(0, ioctl(pin, GUP_FILL, 0x33));
	munmap(data, RESERVE);
	close(lease);
	ASSERT_EQ(0, module_unload());

	ASSERT_EQ(0, system("module-load reserve=128M"));
	EXPECT_EQ(0, ioctl(pin, GUP_EXPECT, 0x33));
}

TEST_HARNESS_MAIN
