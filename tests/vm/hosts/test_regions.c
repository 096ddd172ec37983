// SPDX-License-Identifier: MIT
/* Named regions in each home: on two nodes, between users, and short of room. */
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "host.h"
#include "sys/advice.h"

#define SIZE (16 * MIB)
#define FOLDER "/tmp/regions"

static const char *const homes[] = { "kmod", "hugetlb", "tmpfs" };

static void folder_mount(const char *type, const char *options)
{
	umount(FOLDER);
	mkdir(FOLDER, 0755);
	require(!mount(type, FOLDER, type, 0, options), "mount: %s", strerror(errno));
	setenv("PINNED_CONF", "region_dir:" FOLDER, 1);
}

/* Has room for one region of SIZE on either node, but not for three in all. */
static void home_provide(const char *home)
{
	unsetenv("PINNED_CONF");
	backend_provide(home, SIZE + 4 * MIB, SIZE + 4 * MIB);
	if (!strcmp(home, "hugetlb"))
		folder_mount("hugetlbfs", "mode=1777");
	else if (!strcmp(home, "tmpfs"))
		/* Without MADV_COLLAPSE, a tmpfs has huge pages only if it was mounted for them. */
		folder_mount("tmpfs",
			     madvise(NULL, 0, MADV_COLLAPSE) ? "size=40M,huge=advise" : "size=40M");
}

static int region_try(struct pinned_pool *pool, const char *name, size_t size, uint32_t flags,
		      uint32_t mode, struct pinned_shared **kept)
{
	struct pinned_shared_opts opts = { sizeof(opts), MIB, flags, mode };
	struct pinned_shared *shared;
	int err = pinned_shared_open(pool, name, size, &opts, kept ?: &shared);

	return err || kept ? err : pinned_shared_close(shared);
}

static void child_races_and_dies(void *creators)
{
	struct pinned_shared_info info = { .size = sizeof(info) };
	struct pinned_shared *shared;

	assert_ok(region_try(host_pool("cuda:off"), "kv", 2 * SIZE, PINNED_BACKGROUND, 0, &shared));
	assert_ok(pinned_shared_query(shared, &info));
	*(atomic_int *)creators += info.created;
	++*(atomic_int *)pinned_shared_data(shared);
	assert_ok(pinned_shared_set_label(shared, "model-x"));
	raise(SIGKILL);
}

/* There is room for only one, so a loser must not mistake the winner's pages for a shortage. */
static void racing_creators_share_one_region_that_outlives_them(void **state)
{
	atomic_int *creators = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);

	for (size_t i = 0; i < ARRAY_SIZE(homes); i++) {
		struct pinned_shared_info info = { .size = sizeof(info) };
		struct pinned_shared *shared;
		struct pinned_pool *pool;
		pid_t children[4];

		home_provide(homes[i]);
		*creators = 0;
		for (size_t j = 0; j < ARRAY_SIZE(children); j++)
			children[j] = child_start(child_races_and_dies, creators);
		for (size_t j = 0; j < ARRAY_SIZE(children); j++)
			assert_cmp(child_status(children[j]), ==, 128 + SIGKILL);
		assert_cmp(*creators, ==, 1);

		pool = host_pool("cuda:off");
		assert_ok(region_try(pool, "kv", 0, 0, 0, &shared));
		assert_cmp(*(int *)pinned_shared_data(shared), ==, ARRAY_SIZE(children));
		assert_ok(pinned_shared_query(shared, &info));
		assert_string_equal(info.label, "model-x");
		assert_error(region_try(pool, "kv", SIZE, 0, 0, NULL), EEXIST, "32 MiB");
		assert_error(region_try(pool, "more", SIZE, 0, 0, NULL), ENOMEM,
			     i == 0 ? "pinned reserve" :
			     i == 1 ? "nr_hugepages" :
				      "remount");
		assert_ok(pinned_shared_unlink(pool, "kv") ?: pinned_shared_close(shared));

		assert_ok(region_try(pool, "kv", 2 * SIZE, 0, 0, &shared));
		assert_true(memory_is(pinned_shared_data(shared), 2 * SIZE, 0));
		assert_ok(pinned_shared_unlink(pool, "kv") ?: pinned_shared_close(shared));
		assert_ok(pinned_pool_destroy(pool));
	}
}

struct race {
	atomic_int arrived, creators;
};

/* One would make the region in the module, and the other in /dev/shm. */
static void child_races_for_its_home(void *arg)
{
	struct pinned_shared_info info = { .size = sizeof(info) };
	struct pinned_pool *pools[] = { host_pool("cuda:off"), host_pool("cuda:off,huge:off") };
	struct pinned_shared *shared;
	struct race *race = arg;
	int index = race->arrived++;

	while (race->arrived < 2)
		;
	assert_ok(region_try(pools[index], "kv", MIB, 0, 0, &shared));
	assert_ok(pinned_shared_query(shared, &info));
	race->creators += info.created;
}

static void racing_creators_that_prefer_different_homes_share_one_region(void **state)
{
	struct race *race = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);

	home_provide("kmod");
	for (int round = 0; round < 5; round++) {
		struct pinned_pool *pool;
		pid_t other;

		*race = (struct race){ 0 };
		other = child_start(child_races_for_its_home, race);
		child_join(child_start(child_races_for_its_home, race));
		child_join(other);
		pool = host_pool("cuda:off");
		while (!pinned_shared_unlink(pool, "kv"))
			;
		assert_ok(pinned_pool_destroy(pool));
		assert_cmp(race->creators, ==, 1);
	}
}

static void placement_check(const char *name, const char *backend)
{
	struct pinned_pool *pool = pool_with("node:1,backend:%s", backend);
	struct pinned_shared *shared;
	char *data;

	assert_ok(region_try(pool, name, SIZE, 0, 0, &shared));
	assert_cmp(memory_node(pinned_shared_data(shared), SIZE), ==, 1);
	assert_cmp(stats_of(pool).huge_bytes, ==, SIZE);
	assert_string_equal(pinned_backend_name(stats_of(pool).backend), backend);
	assert_ok((name ? pinned_shared_unlink(pool, name) : 0) ?: pinned_shared_close(shared));

	assert_ok(region_try(pool, name, SIZE, PINNED_INTERLEAVE, 0, &shared));
	data = pinned_shared_data(shared);
	for (size_t at = 0; at < SIZE; at += 2 * HUGE)
		assert_cmp(memory_node(data + at, HUGE) + memory_node(data + at + HUGE, HUGE), ==,
			   1);
	assert_cmp(stats_of(pool).huge_bytes, ==, SIZE);
	pattern_fill(data, MIB, 1);
	gpu_use(0);
	assert_true(gpu_matches(data, MIB, 1));
	assert_ok((name ? pinned_shared_unlink(pool, name) : 0) ?: pinned_shared_close(shared));
	assert_ok(pinned_pool_destroy(pool));
}

static void a_region_lies_on_one_node_or_is_interleaved(void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(homes); i++) {
		home_provide(homes[i]);
		placement_check("kv", i == 2 ? "thp" : homes[i]);
		placement_check(NULL, i == 2 ? "thp" : homes[i]);
	}
}

static void regions_are_placed_and_huge_with_the_calls_of_linux_5_10(void **state)
{
	advice_forbid(MADV_POPULATE_WRITE);
	advice_forbid(MADV_COLLAPSE);
	assert_ok(text_write(SHMEM_ENABLED, "advise"));
	a_region_lies_on_one_node_or_is_interleaved(state);
}

static void child_of_the_group(void *unused)
{
	struct pinned_pool *pool;

	assert_ok(user_become(USER, true));
	pool = host_pool("cuda:off");
	assert_ok(region_try(pool, "ours", 0, 0, 0, NULL));
	assert_error(pinned_shared_unlink(pool, "ours"), EACCES, "another user");
	assert_error(region_try(pool, "root", MIB, 0, 0, NULL), EACCES, "another user");
	assert_ok(region_try(pool, "user", MIB, 0, 0660, NULL));
}

static void another_user_s_region_is_an_error_unless_its_group_is_ours(void **state)
{
	assert_that(!setgid(GROUP_PINNED));
	for (size_t i = 0; i < ARRAY_SIZE(homes); i++) {
		struct pinned_pool *pool;

		home_provide(homes[i]);
		pool = host_pool("cuda:off");
		assert_ok(region_try(pool, "ours", MIB, 0, 0660, NULL));
		assert_ok(region_try(pool, "root", MIB, 0, 0, NULL));
		child_join(child_start(child_of_the_group, NULL));
		assert_error(region_try(pool, "user", MIB, 0, 0, NULL), EACCES, "another user");
		assert_ok(pinned_shared_unlink(pool, "user"));
		assert_ok(pinned_shared_unlink(pool, "ours") ?: pinned_shared_unlink(pool, "root"));
		assert_ok(pinned_pool_destroy(pool));
	}
}

/* Everyone who can use the module is in this group. */
static void child_takes_the_name_first(void *unused)
{
	assert_that(!setgid(GROUP_PINNED) && !setuid(USER + 1));
	assert_ok(region_try(host_pool("cuda:off"), "kv", MIB, 0, 0660, NULL));
}

static void child_wants_its_own(void *unused)
{
	struct pinned_pool *pool;

	assert_ok(user_become(USER, true));
	pool = host_pool("cuda:off");
	assert_error(region_try(pool, "kv", MIB, 0, 0, NULL), EACCES, "0660");
	assert_ok(region_try(pool, "kv", MIB, 0, 0660, NULL));
	assert_ok(region_try(pool, "kv", 0, 0, 0, NULL));
	assert_ok(region_try(pool, "boot", MIB, 0, 0, NULL));
}

static void asking_for_a_private_region_does_not_give_another_user_s(void **state)
{
	assert_that(!setgid(GROUP_PINNED));
	for (size_t i = 0; i < ARRAY_SIZE(homes); i++) {
		struct pinned_pool *pool;

		home_provide(homes[i]);
		pool = host_pool("cuda:off");
		assert_ok(region_try(pool, "boot", MIB, 0, 0660, NULL));
		child_join(child_start(child_takes_the_name_first, NULL));
		child_join(child_start(child_wants_its_own, NULL));
		assert_ok(pinned_shared_unlink(pool, "kv") ?: pinned_shared_unlink(pool, "boot"));
		assert_ok(pinned_pool_destroy(pool));
	}
}

static void child_without_the_module(void *unused)
{
	assert_ok(user_become(USER, false));
	assert_ok(region_try(host_pool("cuda:off"), "user", MIB, 0, 0, NULL));
	assert_cmp(log_count(PINNED_LOG_WARNING, "join the group"), ==, 1);
}

static void the_module_comes_first_but_hides_nothing(void **state)
{
	struct pinned_pool *pool = host_pool("cuda:off");

	assert_error(region_try(host_pool("backend:kmod"), "kv", MIB, 0, 0, NULL), ENODEV,
		     "modprobe");
	assert_ok(region_try(pool, "early", MIB, 0, 0, NULL));
	backend_provide("kmod", 48 * MIB, 48 * MIB);
	assert_error(region_try(pool, "early", 2 * MIB, 0, 0, NULL), EEXIST, NULL);
	/* Larger than the guest's /dev/shm. */
	assert_ok(region_try(pool, "kv", 80 * MIB, 0, 0, NULL));
	child_join(child_start(child_without_the_module, NULL));
	assert_that(!access("/dev/shm/pinned.user", F_OK) && access("/dev/shm/pinned.kv", F_OK));
	assert_ok(pinned_shared_unlink(pool, "early") ?: pinned_shared_unlink(pool, "user"));
	assert_ok(pinned_shared_unlink(pool, "kv"));
}

static void a_folder_that_fills_up_gives_errors_and_no_signal(void **state)
{
	struct pinned_pool *pool;
	int fd;

	home_provide("tmpfs");
	pool = host_pool("cuda:off");
	/* As if its creator had been killed before it faulted anything. */
	assert_ok(region_try(pool, "kv", 2 * SIZE, 0, 0, NULL));
	fd = open(FOLDER "/pinned.kv", O_RDWR);
	assert_that(!fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, HUGE, 2 * SIZE));
	assert_error(region_try(pool, "more", SIZE, PINNED_BACKGROUND, 0, NULL), ENOMEM, FOLDER);

	fd = open(FOLDER "/other", O_RDWR | O_CREAT, 0600);
	assert_that(!fallocate(fd, 0, 0, SIZE));
	assert_error(region_try(pool, "kv", 0, PINNED_BACKGROUND, 0, NULL), ENOMEM, "make room");
	assert_that(!ftruncate(fd, 0));
	assert_ok(region_try(pool, "kv", 0, 0, 0, NULL));
}

int main(void)
{
	static const struct CMUnitTest tests[] = {
		host_test(racing_creators_share_one_region_that_outlives_them),
		host_test(racing_creators_that_prefer_different_homes_share_one_region),
		host_test(a_region_lies_on_one_node_or_is_interleaved),
		host_test(regions_are_placed_and_huge_with_the_calls_of_linux_5_10),
		host_test(another_user_s_region_is_an_error_unless_its_group_is_ours),
		host_test(the_module_comes_first_but_hides_nothing),
		host_test(a_folder_that_fills_up_gives_errors_and_no_signal),
		host_test(asking_for_a_private_region_does_not_give_another_user_s),
	};

	GROUP_RUN("regions", tests);
	umount(FOLDER);
	return groups_finish();
}
