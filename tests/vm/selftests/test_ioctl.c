// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The ioctls: their results, and their refusals. */
#include <kselftest_harness.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "fixture.h"

static int call(int fd, unsigned long request, void *args)
{
	return ioctl(fd, request, args) < 0 ? -errno : 0;
}

static struct pinned_info_args lease_info(int lease)
{
	struct pinned_info_args info;

	memset(&info, 0xff, sizeof(info));
	ioctl(lease, PINNED_IOC_INFO, &info);
	return info;
}

CASE(lease_has_its_size_and_closes_on_exec)
{
	int lease = lease_create(3 * HUGE, 0);
	struct pinned_info_args info = lease_info(lease);
	struct stat status;

	ASSERT_GE(lease, 0);
	EXPECT_EQ(RESERVE - 3 * HUGE, lease_available);
	EXPECT_EQ(FD_CLOEXEC, fcntl(lease, F_GETFD));
	ASSERT_EQ(0, fstat(lease, &status));
	EXPECT_EQ(3 * HUGE, status.st_size);
	EXPECT_EQ(3 * HUGE, info.size);
	EXPECT_EQ(3 * HUGE, info.held);
	EXPECT_EQ(0, info.flags | info.pad | info.reserved[0] | info.reserved[2]);
	EXPECT_EQ(3 * HUGE, node_bytes(0, "leased"));
	EXPECT_EQ(RESERVE - 3 * HUGE, node_bytes(0, "free"));
}

CASE(empty_lease_tells_what_is_available)
{
	int lease = lease_create(0, ANY);

	ASSERT_GE(lease, 0);
	EXPECT_EQ(NODES * RESERVE, lease_available);
	EXPECT_EQ(0, lease_info(lease).size);
}

CASE(lease_is_all_or_nothing_and_refused_at_once)
{
	long start = guest_ms();

	ASSERT_GE(lease_create(HUGE, 1), 0);
	EXPECT_EQ(-ENOMEM, lease_create(RESERVE, 1));
	EXPECT_EQ(RESERVE - HUGE, lease_available);
	EXPECT_EQ(-ENOMEM, lease_create(PINNED_LEASE_MAX, ANY));
	EXPECT_EQ(NODES * RESERVE - HUGE, lease_available);
	EXPECT_EQ(RESERVE - HUGE, node_bytes(1, "free"));
	EXPECT_LT(guest_ms() - start, module_wait_ms());
}

CASE(bad_lease_arguments)
{
	struct pinned_lease_args bad[] = {
		{ .size = 4096 },
		{ .size = HUGE + 1 },
		{ .size = -HUGE },
		{ .size = PINNED_LEASE_MAX + HUGE },
		{ .size = HUGE, .node = -2 },
		{ .size = HUGE, .node = NODES },
		{ .size = HUGE, .node = INT32_MAX },
		{ .size = HUGE, .node = INT32_MIN },
		{ .size = HUGE, .flags = 1 },
		{ .size = HUGE, .flags = 1U << 31 },
		{ .size = HUGE, .reserved[0] = 1 },
		{ .size = HUGE, .reserved[2] = 1ULL << 63 },
	};
	int device = open("/dev/pinned", O_RDWR);

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		EXPECT_EQ(-EINVAL, call(device, PINNED_IOC_LEASE, &bad[i])) TH_LOG("row %zu", i);
	}
	EXPECT_EQ(-EFAULT, call(device, PINNED_IOC_LEASE, NULL));
	EXPECT_EQ(-ENOTTY, call(device, PINNED_IOC_FILL, bad));
	EXPECT_EQ(-ENOTTY, call(device, _IOWR(PINNED_IOC_MAGIC, 0x40, __u64), bad));
	EXPECT_EQ(NULL, lease_map(device, 0, HUGE));
	EXPECT_TRUE(node_is_idle(0, RESERVE));
}

CASE(bad_range_arguments)
{
	struct pinned_range_args bad[] = {
		{ .size = 0 },
		{ .size = 4096 },
		{ .offset = 4096, .size = HUGE },
		{ .offset = -HUGE, .size = HUGE },
		{ .offset = -HUGE, .size = 2 * HUGE },
		{ .offset = HUGE, .size = -HUGE },
		{ .offset = PINNED_LEASE_MAX, .size = HUGE },
		{ .size = HUGE, .node = NODES },
		{ .size = HUGE, .flags = 1 },
		{ .size = HUGE, .reserved[1] = 1 },
	};
	int lease = lease_create(HUGE, 0);

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		EXPECT_EQ(-EINVAL, call(lease, PINNED_IOC_FILL, &bad[i])) TH_LOG("row %zu", i);
		EXPECT_EQ(-EINVAL, call(lease, PINNED_IOC_RELEASE, &bad[i])) TH_LOG("row %zu", i);
	}
	EXPECT_EQ(-EFAULT, call(lease, PINNED_IOC_FILL, NULL));
	EXPECT_EQ(-EFAULT, call(lease, PINNED_IOC_RELEASE, NULL));
	EXPECT_EQ(-EFAULT, call(lease, PINNED_IOC_INFO, NULL));
	EXPECT_EQ(-ENOTTY, call(lease, PINNED_IOC_LEASE, bad));
	EXPECT_EQ(HUGE, lease_info(lease).held);
}

CASE(read_only_arguments_take_nothing)
{
	static const struct pinned_lease_args create = { .size = HUGE };
	static const struct pinned_range_args fill = { .size = HUGE };
	int device = open("/dev/pinned", O_RDWR), lease = lease_create(0, 0);

	EXPECT_EQ(-EFAULT, call(device, PINNED_IOC_LEASE, (void *)&create));
	EXPECT_EQ(-EFAULT, call(lease, PINNED_IOC_FILL, (void *)&fill));
	EXPECT_EQ(0, node_bytes(0, "leased"));
}

CASE(full_descriptor_table_takes_nothing)
{
	struct pinned_lease_args args = { .size = HUGE };
	int device = open("/dev/pinned", O_RDWR);
	struct rlimit limit = { device + 1, device + 1 };

	ASSERT_EQ(0, setrlimit(RLIMIT_NOFILE, &limit));
	EXPECT_EQ(-EMFILE, call(device, PINNED_IOC_LEASE, &args));
	close(device);
	EXPECT_TRUE(node_is_idle(0, RESERVE));
}

CASE(fill_extends_and_refuses_overlap)
{
	int lease = lease_create(HUGE, 0);

	EXPECT_EQ(0, lease_fill(lease, 4 * HUGE, 2 * HUGE, 1));
	EXPECT_EQ(-EEXIST, lease_fill(lease, HUGE, 4 * HUGE, 0));
	EXPECT_EQ(-ENOMEM, lease_fill(lease, 8 * HUGE, RESERVE, 1));
	EXPECT_EQ(RESERVE - 2 * HUGE, lease_available);
	EXPECT_EQ(6 * HUGE, lease_info(lease).size);
	EXPECT_EQ(3 * HUGE, lease_info(lease).held);
	EXPECT_EQ(0, lease_fill(lease, HUGE, 3 * HUGE, 0));
	EXPECT_EQ(6 * HUGE, lease_info(lease).held);
}

CASE(last_offset_is_usable)
{
	const long last = PINNED_LEASE_MAX - HUGE;
	int lease = lease_create(0, 0);
	char *data;

	ASSERT_EQ(0, lease_fill(lease, last, HUGE, 0));
	ASSERT_NE(NULL, (data = lease_map(lease, last, HUGE)));
	EXPECT_TRUE(memory_is(data, HUGE, 0));
	EXPECT_EQ(0, lease_release(lease, 0, PINNED_LEASE_MAX));
	EXPECT_TRUE(memory_gives_sigbus(data));
}

CASE(file_calls_cannot_take_pages_away)
{
	int lease = lease_create(HUGE, 0);
	char *data = lease_map(lease, 0, HUGE), path[64];

	memory_mark(data, HUGE, 7);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", lease);
	EXPECT_EQ(-1, ftruncate(lease, 0));
	EXPECT_EQ(-1, truncate(path, 0));
	EXPECT_EQ(-1, open(path, O_RDWR | O_TRUNC));
	EXPECT_EQ(-1, fallocate(lease, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, HUGE));
	EXPECT_EQ(-1, madvise(data, HUGE, MADV_REMOVE));
	EXPECT_EQ(-1, write(lease, "x", 1));
	EXPECT_EQ(HUGE, lease_info(lease).size);
	EXPECT_TRUE(memory_is(data, HUGE, 7));
}

static void *release_first_page(void *lease)
{
	return (void *)(long)lease_release(*(int *)lease, 0, HUGE);
}

CASE(only_the_creator_changes_a_lease)
{
	int lease = lease_create(2 * HUGE, 0);
	pthread_t thread;
	void *err;

	EXPECT_EQ(EPERM, in_child(-lease_release(lease, 0, HUGE)));
	EXPECT_EQ(EPERM, in_child(-lease_fill(lease, 2 * HUGE, HUGE, 0)));
	EXPECT_EQ(EPERM, in_child(-lease_seal(lease)));
	EXPECT_EQ(2, in_child(lease_info(lease).held / HUGE));

	ASSERT_EQ(0, pthread_create(&thread, NULL, release_first_page, &lease));
	pthread_join(thread, &err);
	EXPECT_EQ(NULL, err);
	EXPECT_EQ(HUGE, lease_info(lease).held);
}

CASE(seal_binds_the_creator_too)
{
	int lease = lease_create(HUGE, 0);

	ASSERT_EQ(0, lease_seal(lease));
	EXPECT_EQ(0, lease_seal(lease));
	EXPECT_EQ(0, in_child(-lease_seal(lease)));
	EXPECT_EQ(-EPERM, lease_release(lease, 0, HUGE));
	EXPECT_EQ(-EPERM, lease_fill(lease, HUGE, HUGE, 0));
	EXPECT_EQ(PINNED_INFO_SEALED, lease_info(lease).flags);
	EXPECT_EQ(HUGE, lease_info(lease).held);
}

/* Sends *@fd, or receives it if it is negative. */
static int descriptor_pass(int channel, int *fd)
{
	char byte = 0, control[CMSG_SPACE(sizeof(int))] __attribute__((aligned(8))) = {};
	struct iovec data = { &byte, 1 };
	struct msghdr message = { NULL, 0, &data, 1, control, sizeof(control), 0 };
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);

	if (*fd < 0) {
		if (recvmsg(channel, &message, 0) != 1)
			return -1;
		memcpy(fd, CMSG_DATA(header), sizeof(*fd));
		return 0;
	}
	*header = (struct cmsghdr){ CMSG_LEN(sizeof(*fd)), SOL_SOCKET, SCM_RIGHTS };
	memcpy(CMSG_DATA(header), fd, sizeof(*fd));
	return sendmsg(channel, &message, 0) == 1 ? 0 : -1;
}

static int lease_create_and_send(int channel)
{
	int lease = lease_create(2 * HUGE, 1);

	memory_mark(lease_map(lease, 0, 2 * HUGE), 2 * HUGE, 9);
	return descriptor_pass(channel, &lease);
}

CASE(passed_lease_outlives_its_creator)
{
	int channel[2], lease = -1;

	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	ASSERT_EQ(0, in_child(lease_create_and_send(channel[0])));
	ASSERT_EQ(0, descriptor_pass(channel[1], &lease));
	EXPECT_TRUE(memory_is(lease_map(lease, 0, 2 * HUGE), 2 * HUGE, 9));
	EXPECT_EQ(2 * HUGE, memory_pmd_mapped());
	EXPECT_EQ(-EPERM, lease_release(lease, 0, HUGE));
}

/* Fails the nth allocation of the call, for each n until the call has none left. */
CASE(every_allocation_may_fail)
{
	int fail_nth = open("/proc/thread-self/fail-nth", O_RDWR), refusals = 0;
	int device = open("/dev/pinned", O_RDWR);

	if (fail_nth < 0)
		SKIP(return, "this kernel has no fault injection");
	ASSERT_EQ(0, text_write("/sys/kernel/debug/failslab/ignore-gfp-wait", "N"));
	ASSERT_EQ(0, text_write("/sys/kernel/debug/failslab/verbose", "0"));

	for (int nth = 1; nth < 40; nth++) {
		struct pinned_lease_args create = { .size = 2 * HUGE };
		/* Across two nodes of the xarray, so that it can fail half way. */
		struct pinned_range_args fill = { .offset = 62 * HUGE, .size = 4 * HUGE };
		int lease, err = 0;

		dprintf(fail_nth, "%d", nth);
		lease = ioctl(device, PINNED_IOC_LEASE, &create);
		if (lease >= 0)
			err = call(lease, PINNED_IOC_FILL, &fill);
		dprintf(fail_nth, "0");

		refusals += lease < 0 || err;
		EXPECT_EQ(lease < 0 ? 0 : err ? 2 * HUGE : 6 * HUGE, node_bytes(0, "leased"));
		close(lease);
	}
	EXPECT_GE(refusals, 5);
}

TEST_HARNESS_MAIN
