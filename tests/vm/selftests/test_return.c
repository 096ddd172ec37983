// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The way back: pins, scrubbing, waiting, and the quota that follows a page throughout. */
#include <kselftest_harness.h>
#include <sys/uio.h>

#include "../gup/pinned_gup.h"
#include "fixture.h"

#define SIZE (4 * HUGE)

/* Leases, maps and writes; pins too, unless @pin is negative. */
static int memory_occupy(long size, int node, int pin)
{
	char *data = lease_map(lease_create(size, node), 0, size);

	if (!data)
		return -1;
	memory_mark(data, size, 0x5a);
	return pin < 0 ? 0 : pin_take(pin, data, size);
}

static bool node_leases_zeros(int node, long size)
{
	int lease = lease_create(size, node);
	char *data = lease_map(lease, 0, size);
	/* Every byte, here. */
	bool zero = data && !data[0] && !memcmp(data, data + 1, size - 1);

	munmap(data, size);
	close(lease);
	return zero;
}

CASE(next_owner_sees_only_zeros)
{
	int lease = lease_create(RESERVE, 0);
	char *data = lease_map(lease, 0, RESERVE);

	memset(data, 0xff, RESERVE);
	munmap(data, RESERVE);
	close(lease);
	EXPECT_TRUE(node_leases_zeros(0, RESERVE));
}

CASE(long_term_pin_reaches_the_same_pages)
{
	char *data = lease_map(lease_create(SIZE, 0), 0, SIZE);
	int pin = pin_open();

	ASSERT_EQ(0, pin_take(pin, data, SIZE));
	EXPECT_EQ(SIZE, memory_pmd_mapped());
	ASSERT_EQ(0, ioctl(pin, GUP_FILL, 0x11));
	EXPECT_TRUE(memory_is(data, SIZE, 0x11));
}

CASE(pin_holds_across_sigkill)
{
	int pin = pin_open();
	pid_t child = child_holding(memory_occupy(SIZE, 0, pin) || ioctl(pin, GUP_FILL, 0x77));

	ASSERT_EQ(128 + SIGKILL, child_kill(child));
	EXPECT_EQ(0, node_bytes(0, "leased"));
	EXPECT_EQ(SIZE, node_bytes(0, "dirty"));

	/* Not scrubbed under the device, and not lent while it may still write. */
	EXPECT_EQ(-ENOMEM, lease_create(RESERVE, 0));
	EXPECT_EQ(RESERVE - SIZE, lease_available);
	EXPECT_EQ(0, ioctl(pin, GUP_EXPECT, 0x77));
	EXPECT_EQ(0, ioctl(pin, GUP_FILL, 0x78));
	EXPECT_TRUE(node_leases_zeros(0, RESERVE - SIZE));

	close(pin);
	EXPECT_TRUE(eventually(node_is_idle(0, RESERVE)));
	EXPECT_TRUE(node_leases_zeros(0, RESERVE));
}

CASE(one_pinned_small_page_holds_one_huge_page)
{
	int lease = lease_create(SIZE, 0), pin = pin_open();
	char *data = lease_map(lease, 0, SIZE);

	ASSERT_EQ(0, pin_take(pin, data + HUGE + 8192, 4096));
	ASSERT_EQ(0, lease_release(lease, 0, SIZE));
	EXPECT_TRUE(eventually(node_bytes(0, "free") == RESERVE - HUGE));
	EXPECT_EQ(HUGE, node_bytes(0, "dirty"));

	ASSERT_EQ(0, lease_fill(lease, 0, SIZE, 0));
	ASSERT_EQ(0, ioctl(pin, GUP_FILL, 0x11));
	EXPECT_TRUE(memory_is(data, SIZE, 0));
}

CASE(plain_reference_holds_a_page_too)
{
	int lease = lease_create(HUGE, 0), ends[2];
	struct iovec range = { lease_map(lease, 0, HUGE), 4096 };
	char copy[4096] __attribute__((aligned(8)));

	memory_mark(range.iov_base, HUGE, 3);
	ASSERT_EQ(0, pipe(ends));
	ASSERT_EQ(4096, vmsplice(ends[1], &range, 1, 0));
	ASSERT_EQ(0, lease_release(lease, 0, HUGE));
	usleep(300000);
	EXPECT_EQ(HUGE, node_bytes(0, "dirty"));
	ASSERT_EQ(4096, read(ends[0], copy, 4096));
	EXPECT_TRUE(memory_is(copy, 4096, 3));
}

/* As `kill -9 $pid; ./job` does: without waiting for the old process to go. */
CASE(restart_right_after_sigkill)
{
	for (int i = 0; i < 20; i++) {
		pid_t child = child_holding(memory_occupy(RESERVE, 0, pin_open()));
		int lease;
		char *data;

		ASSERT_GT(child, 0);
		kill(child, SIGKILL);
		close(lease_create(0, 0));
		EXPECT_EQ(RESERVE, lease_available);
		lease = lease_create(RESERVE, 0);
		ASSERT_GE(lease, 0);
		data = lease_map(lease, 0, RESERVE);
		EXPECT_TRUE(memory_is(data, RESERVE, 0));
		munmap(data, RESERVE);
		close(lease);
		child_wait(child);
	}
}

/* Leaves a worker with the lease, which exits a while after its parent or stays. */
static int job_start(int linger_ms)
{
	pid_t parent = getpid();

	if (memory_occupy(RESERVE, 0, -1))
		return -1;
	if (fork())
		return 0;
	while (getppid() == parent)
		usleep(10000);
	usleep(linger_ms * 1000);
	_exit(0);
}

CASE(restart_waits_for_the_killed_jobs_workers)
{
	ASSERT_EQ(128 + SIGKILL, child_kill(child_holding(job_start(500))));
	EXPECT_TRUE(node_leases_zeros(0, RESERVE));
}

CASE(orphaned_lease_is_waited_for_once)
{
	long start;

	ASSERT_EQ(128 + SIGKILL, child_kill(child_holding(job_start(3 * module_wait_ms()))));
	EXPECT_EQ(-ENOMEM, lease_create(HUGE, 0));
	usleep(500000);
	start = guest_ms();
	EXPECT_EQ(-ENOMEM, lease_create(HUGE, 0));
	EXPECT_LT(guest_ms() - start, module_wait_ms() / 2);
}

static _Noreturn void lease_churn(void)
{
	for (;;)
		close(lease_create(HUGE, 0));
}

CASE(churn_does_not_starve_a_large_request)
{
	pid_t churner = fork();

	if (!churner)
		lease_churn();
	for (int i = 0; i < 5; i++) {
		usleep(200000);
		EXPECT_TRUE(node_leases_zeros(0, RESERVE - HUGE));
	}
	child_kill(churner);
}

/* The second mapping makes the core try to unmap the folio, if it is left to see the poison. */
CASE(page_with_a_memory_error_is_retired)
{
	int lease = lease_create(HUGE, 0);
	char *first = lease_map(lease, 0, HUGE), *second = lease_map(lease, 0, HUGE);

	if (access("/proc/sys/vm/memory_failure_recovery", F_OK))
		SKIP(return, "this kernel does not handle memory errors");
	memory_mark(first, HUGE, 1);
	in_child(madvise(first + 4096, 4096, MADV_HWPOISON));
	EXPECT_TRUE(memory_gives_sigbus(second + 4096));
	ASSERT_EQ(0, lease_release(lease, 0, HUGE));
	EXPECT_TRUE(eventually(node_is_idle(0, RESERVE - HUGE)));
	EXPECT_EQ(RESERVE - HUGE, node_bytes(0, "target"));
}

CASE(wait_for_a_pin_is_bounded_and_not_repeated)
{
	int pin = pin_open();
	long start;

	ASSERT_EQ(0, in_child(memory_occupy(SIZE, 0, pin)));
	start = guest_ms();
	EXPECT_EQ(-ENOMEM, lease_create(RESERVE, 0));
	EXPECT_GT(guest_ms() - start, module_wait_ms() / 4);
	EXPECT_LT(guest_ms() - start, module_wait_ms() + PATIENCE_MS);

	usleep(500000);
	start = guest_ms();
	EXPECT_EQ(-ENOMEM, lease_create(RESERVE, 0));
	EXPECT_LT(guest_ms() - start, module_wait_ms() / 2);
}

CASE(waiter_can_be_killed)
{
	int pin = pin_open();
	pid_t waiter;
	long start;

	ASSERT_EQ(0, in_child(memory_occupy(SIZE, 0, pin)));
	start = guest_ms();
	waiter = fork();
	if (!waiter)
		_exit(-lease_create(RESERVE, 0));
	usleep(200000);
	EXPECT_EQ(128 + SIGKILL, child_kill(waiter));
	EXPECT_LT(guest_ms() - start, module_wait_ms() * 3 / 4);
}

CASE(device_is_for_the_group_only)
{
	EXPECT_EQ(EACCES, in_child(user_become(USER, false) ?: -lease_create(HUGE, 0)));
	EXPECT_EQ(0, in_child(user_become(USER, true) ?: memory_occupy(SIZE, 0, pin_open())));
	EXPECT_EQ(EACCES, in_child(user_become(USER, true) ?: -node_resize(0, 0)));
	EXPECT_EQ(EACCES, in_child(user_become(USER, true) ?: -text_write(QUOTA, "max")));
}

/* 0 if @uid gets @size, else the errno. */
static int user_try(uid_t uid, long size)
{
	int lease = user_become(uid, true) ?: lease_create(size, ANY);

	return lease < 0 ? -lease : 0;
}

CASE(quota_spans_a_users_processes_and_nodes)
{
	pid_t holder;

	ASSERT_EQ(0, text_write(QUOTA, "%ld", SIZE + HUGE));
	holder = child_holding(user_become(USER, true) ?: memory_occupy(SIZE, 1, -1));
	ASSERT_GT(holder, 0);
	EXPECT_EQ(EDQUOT, in_child(user_try(USER, 2 * HUGE)));
	EXPECT_EQ(1, in_child((user_try(USER, 2 * HUGE), lease_available / HUGE)));
	EXPECT_EQ(0, in_child(user_try(USER, HUGE)));
	EXPECT_EQ(0, in_child(user_try(OTHER_USER, SIZE + HUGE)));
	child_kill(holder);
	EXPECT_EQ(0, in_child(user_try(USER, SIZE + HUGE)));
}

CASE(quota_counts_a_page_until_its_last_pin_drops)
{
	int pin = pin_open();

	ASSERT_EQ(0, text_write(QUOTA, "%ld", SIZE));
	ASSERT_EQ(0, in_child(user_become(USER, true) ?: memory_occupy(SIZE, 0, pin)));
	EXPECT_EQ(EDQUOT, in_child(user_try(USER, HUGE)));
	close(pin);
	EXPECT_TRUE(eventually(node_is_idle(0, RESERVE)));
	EXPECT_EQ(0, in_child(user_try(USER, SIZE)));
}

CASE(lowered_quota_takes_nothing_back)
{
	int lease = lease_create(SIZE, 0);

	ASSERT_EQ(0, text_write(QUOTA, "2M"));
	EXPECT_TRUE(memory_is(lease_map(lease, 0, SIZE), SIZE, 0));
	EXPECT_EQ(-EDQUOT, lease_fill(lease, SIZE, HUGE, 0));
	EXPECT_EQ(0, lease_available);
	ASSERT_EQ(0, lease_release(lease, 0, SIZE));
	EXPECT_EQ(0, lease_fill(lease, 0, HUGE, 0));
}

CASE(owners_are_listed_until_the_last_pin_drops)
{
	int pin = pin_open();
	pid_t holder = child_holding(user_become(USER, true) ?: memory_occupy(SIZE, 1, pin));
	char row[64];

	snprintf(row, sizeof(row), " %d %d 1 %ld 0\n", USER, holder, SIZE);
	EXPECT_NE(NULL, strstr(text_read(OWNERS), row));
	ASSERT_EQ(128 + SIGKILL, child_kill(holder));
	snprintf(row, sizeof(row), " %d 0 1 0 %ld\n", USER, SIZE);
	EXPECT_NE(NULL, strstr(text_read(OWNERS), row));
}

TEST_HARNESS_MAIN
