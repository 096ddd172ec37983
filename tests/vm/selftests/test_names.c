// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Named leases: how long they last, who may have them, and races over them. */
#include <kselftest_harness.h>
#include <sys/syscall.h>

#include "fixture.h"

#define NAMES "/proc/driver/pinned_names"
#define NAMES_HEADER "name scope uid gid mode bytes inode\n"
#define SIZE (2 * HUGE)
#define RACE_SECONDS 10

static int name_open(const char *name)
{
	return name_call(-1, PINNED_IOC_OPEN, name, 0);
}

static int name_unlink(const char *name)
{
	return name_call(-1, PINNED_IOC_UNLINK, name, 0);
}

static int name_unlink_in(uid_t scope)
{
	struct pinned_name_args args = { .name = "kv",
					 .flags = PINNED_NAME_IN_SCOPE,
					 .scope = scope };
	int device = open("/dev/pinned", O_RDWR);
	int err = ioctl(device, PINNED_IOC_UNLINK, &args) ? -errno : 0;

	close(device);
	return err;
}

/* -EILSEQ if the new pages were not zero. */
static int name_create(const char *name, unsigned int mode, int mark)
{
	int lease = lease_create(SIZE, ANY), err;
	char *data;

	if (lease < 0)
		return lease;
	data = lease_map(lease, 0, SIZE);
	err = memory_is(data, SIZE, 0) ? 0 : -EILSEQ;
	memory_mark(data, SIZE, mark);
	err = err ?: lease_seal(lease) ?: name_call(lease, PINNED_IOC_LINK, name, mode);
	munmap(data, SIZE);
	close(lease);
	return err;
}

/* -EILSEQ if it holds something else. */
static int name_holds(const char *name, int mark)
{
	int lease = name_open(name), err;
	char *data;

	if (lease < 0)
		return lease;
	data = lease_map(lease, 0, SIZE);
	err = memory_is(data, SIZE, mark) ? 0 : -EILSEQ;
	munmap(data, SIZE);
	close(lease);
	return err;
}

/* These give the error number of a call that is made in a child. */
#define as_user(uid, call) in_child(-(user_become(uid, true) ?: (call)))
#define in_container(uid, call) in_child(-(container_enter(uid) ?: (call)))

CASE(a_name_keeps_the_pages_the_charge_and_the_module)
{
	pid_t creator = child_holding(user_become(USER, true) || name_create("kv", 0600, 1));

	ASSERT_GT(creator, 0);
	ASSERT_EQ(0, text_write(QUOTA, "%ld", SIZE));
	/* The pages of a killed creator, even one not yet reaped, are not on their way back. */
	kill(creator, SIGKILL);
	waitid(P_PID, creator, &(siginfo_t){}, WEXITED | WNOWAIT);
	EXPECT_EQ(0, as_user(USER, lease_create(0, ANY) < 0 || lease_available ? -EINVAL : 0));
	child_wait(creator);

	EXPECT_EQ(0, as_user(USER, name_holds("kv", 1)));
	EXPECT_EQ(EDQUOT, as_user(USER, name_create("more", 0600, 1)));
	EXPECT_NE(NULL, strstr(text_read(NAMES), NAMES_HEADER "kv 0 1000 1000 0600 4194304 "));
	EXPECT_EQ(EWOULDBLOCK, syscall(SYS_delete_module, "pinned", O_NONBLOCK) ? errno : 0);
	EXPECT_EQ(0, as_user(USER, name_unlink("kv")));
	EXPECT_STREQ(NAMES_HEADER, text_read(NAMES));
}

CASE(the_pages_go_with_the_last_holder)
{
	char *data;
	int lease;

	ASSERT_EQ(0, name_create("kv", 0600, 1));
	EXPECT_EQ(-EEXIST, name_create("kv", 0600, 2));
	lease = name_open("kv");
	EXPECT_EQ(FD_CLOEXEC, fcntl(lease, F_GETFD));
	EXPECT_EQ(-EPERM, lease_release(lease, 0, HUGE));
	data = lease_map(lease, 0, SIZE);
	close(lease);
	EXPECT_EQ(0, name_unlink("kv"));
	EXPECT_EQ(-ENOENT, name_open("kv"));
	EXPECT_EQ(-ENOENT, name_unlink("kv"));
	EXPECT_EQ(0, name_create("kv", 0600, 2));
	EXPECT_TRUE(memory_is(data, SIZE, 1));
	EXPECT_EQ(0, name_unlink("kv"));
}

CASE(only_its_creator_names_a_lease_and_only_a_whole_one)
{
	int lease = lease_create(HUGE, ANY), empty = lease_create(0, ANY),
	    holed = lease_create(0, ANY);

	EXPECT_EQ(-EINVAL, name_call(lease, PINNED_IOC_LINK, "kv", 0600));
	ASSERT_EQ(0, lease_fill(holed, HUGE, HUGE, ANY));
	ASSERT_EQ(0, lease_seal(lease) ?: lease_seal(empty) ?: lease_seal(holed));
	EXPECT_EQ(-EINVAL, name_call(empty, PINNED_IOC_LINK, "kv", 0600));
	EXPECT_EQ(-EINVAL, name_call(holed, PINNED_IOC_LINK, "kv", 0600));
	EXPECT_EQ(-EINVAL, name_call(lease, PINNED_IOC_LINK, "kv", 0666));
	EXPECT_EQ(EPERM, in_child(-name_call(lease, PINNED_IOC_LINK, "kv", 0600)));
	EXPECT_EQ(0, name_call(lease, PINNED_IOC_LINK, "kv", 0600));
	EXPECT_EQ(-EMLINK, name_call(lease, PINNED_IOC_LINK, "again", 0600));
	EXPECT_EQ(0, name_unlink("kv"));
}

CASE(bad_arguments_are_refused)
{
	struct pinned_name_args bad[] = {
		{ .name = "kv" }, /* loses its NUL below */
		{ .name = "" },
		{ .name = "a b" },
		{ .name = "kv", .mode = 0600 },
		{ .name = "kv", .flags = 2 },
		{ .name = "kv", .scope = 1 },
		{ .name = "kv", .pad = 1 },
		{ .name = "kv", .reserved[1] = 1 },
	};
	int device = open("/dev/pinned", O_RDWR);

	memset(bad[0].name, 'x', sizeof(bad[0].name));
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		EXPECT_EQ(EINVAL, ioctl(device, PINNED_IOC_OPEN, &bad[i]) < 0 ? errno : 0);
		EXPECT_EQ(EINVAL, ioctl(device, PINNED_IOC_UNLINK, &bad[i]) < 0 ? errno : 0);
	}
	EXPECT_EQ(EFAULT, ioctl(device, PINNED_IOC_OPEN, NULL) < 0 ? errno : 0);
}

CASE(users_are_kept_apart_unless_a_group_joins_them)
{
	ASSERT_EQ(0, as_user(USER, name_create("kv", 0660, 1)));
	EXPECT_EQ(EACCES, as_user(OTHER_USER, name_open("kv")));
	EXPECT_EQ(EACCES, as_user(OTHER_USER, name_unlink("kv")));
	EXPECT_EQ(EEXIST, as_user(OTHER_USER, name_create("kv", 0600, 2)));
	EXPECT_EQ(-EACCES, name_open("kv"));
	EXPECT_EQ(0, name_unlink("kv"));

	ASSERT_EQ(0, setgid(GROUP_PINNED));
	ASSERT_EQ(0, name_create("kv", 0660, 1) ?: name_create("mine", 0600, 1));
	EXPECT_EQ(0, as_user(USER, name_holds("kv", 1)));
	EXPECT_EQ(EACCES, as_user(USER, name_open("mine")));
	EXPECT_EQ(EACCES, as_user(USER, name_unlink("kv")));
	EXPECT_EQ(0, name_unlink("kv") ?: name_unlink("mine"));
}

static int names_listed(void)
{
	int lines = 0;

	for (const char *at = text_read(NAMES); *at; at++)
		lines += *at == '\n';
	return lines - 1;
}

/* Each in_container() makes a new namespace, as a restart does. */
CASE(containers_have_names_of_their_own_and_find_them_again)
{
	ASSERT_EQ(0, name_create("kv", 0600, 1));
	EXPECT_EQ(ENOENT, in_container(USER, name_open("kv")));
	EXPECT_EQ(ENOENT, in_container(USER, name_unlink("kv")));
	EXPECT_EQ(0, in_container(USER, name_create("kv", 0600, 2)));
	EXPECT_EQ(0, in_container(OTHER_USER, name_create("kv", 0600, 3)));
	EXPECT_EQ(0, name_holds("kv", 1));
	EXPECT_EQ(0, in_container(USER, name_holds("kv", 2)));
	EXPECT_EQ(0, in_container(OTHER_USER, name_holds("kv", 3)));

	EXPECT_EQ(3, names_listed());
	EXPECT_NE(NULL, strstr(text_read(NAMES), "\nkv 1001 1001 1001 0600 "));
	EXPECT_EQ(1, in_container(USER, -names_listed()));

	EXPECT_EQ(EPERM, in_container(USER, name_unlink_in(0)));
	EXPECT_EQ(EPERM, as_user(USER, name_unlink_in(USER)));
	EXPECT_EQ(0, in_container(USER, name_unlink("kv")));
	EXPECT_EQ(0, name_unlink_in(OTHER_USER));
	EXPECT_EQ(0, name_unlink("kv"));
}

/* Racers 0 and 1 are one user, 2 is another, and 3 is the first in a container. */
static void racer_run(int index, long *successes)
{
	int mark = index ?: 1, err;

	srand(getpid());
	err = index == 3 ? container_enter(USER) :
			   user_become(index == 2 ? OTHER_USER : USER, true);
	while (!err || err == -ENOENT || err == -EEXIST || err == -ENOMEM ||
	       (err == -EACCES && index != 3)) {
		const char *name = rand() % 2 ? "kv" : "weights";
		int step = rand() % 3;

		if (step == 0)
			err = name_create(name, 0600, mark);
		else
			err = step == 1 ? name_holds(name, mark) : name_unlink(name);
		if (!err)
			__atomic_fetch_add(&successes[step], 1, __ATOMIC_RELAXED);
	}
	fprintf(stderr, "# racer %d: %s\n", index, strerror(-err));
	_exit(1);
}

static pid_t racer_start(int index, long *successes)
{
	pid_t pid = fork();

	if (!pid)
		racer_run(index, successes);
	return pid;
}

CASE(races_of_open_unlink_kill_and_resize_leak_no_byte)
{
	long *successes = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);
	long end = guest_ms() + RACE_SECONDS * 1000;
	pid_t racers[4];

	for (int i = 0; i < ARRAY_SIZE(racers); i++)
		racers[i] = racer_start(i, successes);
	while (guest_ms() < end || successes[0] < 10 || successes[1] < 10 || successes[2] < 10) {
		int victim = rand() % ARRAY_SIZE(racers);

		usleep(rand() % 200000);
		node_resize(rand() % NODES, (2 + rand() % 15) * HUGE);
		EXPECT_LE(names_listed(), 4);
		ASSERT_EQ(128 + SIGKILL, child_kill(racers[victim]));
		racers[victim] = racer_start(victim, successes);
	}
	for (int i = 0; i < ARRAY_SIZE(racers); i++)
		EXPECT_EQ(128 + SIGKILL, child_kill(racers[i]));
	TH_LOG("%ld made, %ld read, %ld unlinked", successes[0], successes[1], successes[2]);
	name_unlink("kv");
	name_unlink("weights");
	in_container(USER, name_unlink("kv"));
	in_container(USER, name_unlink("weights"));
	EXPECT_STREQ(NAMES_HEADER, text_read(NAMES));
}

TEST_HARNESS_MAIN
