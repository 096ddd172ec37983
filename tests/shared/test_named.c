// SPDX-License-Identifier: MIT
/* Regions with names, and regions that are pinned in the background. */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "support/fake.h"

#define SIZE (6 * MIB)
#define RECORD (3 * MIB)
#define PIECE (60 * MIB) /* of such records */
#define THREADS 4 /* that pin one region */
#define REGISTER "cuMemHostRegister"
#define SAMPLE "tests/shared/region-v1.gz"

static char folder[] = "/dev/shm/libpinned-test-XXXXXX";
static char conf[64];

static const char *path_of(const char *file)
{
	static char path[128];

	snprintf(path, sizeof(path), "%s/%s", folder, file);
	return path;
}

/* Returns how many files there were. */
static int folder_empty(void)
{
	DIR *dir = opendir(folder);
	const struct dirent *file;
	int count = 0;

	assert_that(dir);
	while ((file = readdir(dir)))
		count += !unlinkat(dirfd(dir), file->d_name, 0);
	closedir(dir);
	return count;
}

static int folder_setup(void **state)
{
	fake_setup(state);
	assert_that(mkdtemp(folder));
	snprintf(conf, sizeof(conf), "region_dir:%s", folder);
	return setenv("PINNED_CONF", conf, 1);
}

static int folder_teardown(void **state)
{
	folder_empty();
	rmdir(folder);
	return fake_teardown(state);
}

#define named_test(test) cmocka_unit_test_setup_teardown(test, folder_setup, folder_teardown)

#define OPTS(...) \
	(&(struct pinned_shared_opts){ .size = sizeof(struct pinned_shared_opts), __VA_ARGS__ })
#define BY_RECORDS OPTS(.record_bytes = RECORD, .flags = PINNED_BACKGROUND)

static struct pinned_shared *region_open(struct pinned_pool *pool, const char *name, size_t size,
					 const struct pinned_shared_opts *opts)
{
	struct pinned_shared *shared;

	assert_ok(pinned_shared_open(pool, name, size, opts, &shared));
	return shared;
}

static int region_try(struct pinned_pool *pool, const char *name, size_t size,
		      const struct pinned_shared_opts *opts)
{
	struct pinned_shared *shared;

	return pinned_shared_open(pool, name, size, opts, &shared) ?: pinned_shared_close(shared);
}

static struct pinned_shared_info info_of(struct pinned_shared *shared)
{
	struct pinned_shared_info info = { .size = sizeof(info) };

	assert_ok(pinned_shared_query(shared, &info));
	return info;
}

static void room_require(size_t size)
{
	struct statvfs fs;

	assert_that(!statvfs(folder, &fs));
	if (fs.f_blocks && fs.f_bavail * fs.f_bsize < size + 4 * MIB)
		test_skip("/dev/shm is too small");
}

static void all_close(struct pinned_shared *shared, struct pinned_pool *pool)
{
	assert_ok(pinned_shared_close(shared));
	assert_ok(pinned_pool_destroy(pool));
}

static void child_fills_and_dies(void *unused)
{
	struct pinned_shared *shared =
		region_open(host_pool("cuda:off"), "kv", SIZE + 1, BY_RECORDS);

	assert_true(info_of(shared).created);
	assert_true(!info_of(shared).label[0]);
	pattern_fill(pinned_shared_data(shared), SIZE, 1);
	assert_ok(pinned_shared_set_label(shared, "model-\xc3\xa9"));
	raise(SIGKILL);
}

static void a_region_outlives_its_holders_until_it_is_unlinked(void **state)
{
	struct pinned_shared *shared, *second;
	struct pinned_shared_info info;
	struct pinned_pool *pool;
	int fd;

	assert_cmp(child_status(child_start(child_fills_and_dies, NULL)), ==, 128 + SIGKILL);
	pool = host_pool(NULL);
	shared = region_open(pool, "kv", 0, NULL);
	info = info_of(shared);
	assert_true(!info.created && info.record_bytes == RECORD && info.ready_bytes == SIZE + 1);
	assert_string_equal(info.label, "model-\xc3\xa9");
	assert_cmp(pinned_shared_size(shared), ==, SIZE + 1);
	assert_true(fake_cuda_reachable(0, pinned_shared_data(shared), SIZE + 1));
	assert_error(pinned_shared_export(shared, &fd), EOPNOTSUPP, "name");
	assert_error(region_try(pool, "kv", SIZE, NULL), EEXIST, "6291457 bytes");

	assert_ok(pinned_shared_unlink(pool, "kv"));
	assert_error(pinned_shared_unlink(pool, "kv"), ENOENT, "no region");
	assert_error(region_try(pool, "kv", 0, NULL), ENOENT, folder);
	second = region_open(pool, "kv", SIZE, NULL);
	assert_true(info_of(second).created && !*(char *)pinned_shared_data(second));
	gpu_use(0);
	assert_true(gpu_matches(pinned_shared_data(shared), SIZE, 1));
	assert_ok(pinned_shared_close(second));
	all_close(shared, pool);
}

static void child_races(void *creators)
{
	struct pinned_pool *pool = host_pool("cuda:off");
	struct pinned_shared *shared = region_open(pool, "kv", SIZE, BY_RECORDS);

	*(atomic_int *)creators += info_of(shared).created;
	++*(atomic_int *)pinned_shared_data(shared);
	assert_ok(pinned_shared_wait(shared, 0, SIZE, -1));
	all_close(shared, pool);
}

static void one_of_many_racing_callers_creates(void **state)
{
	atomic_int *creators = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);
	struct pinned_shared *shared;
	struct pinned_pool *pool;
	pid_t children[8];

	for (size_t i = 0; i < ARRAY_SIZE(children); i++)
		children[i] = child_start(child_races, creators);
	for (size_t i = 0; i < ARRAY_SIZE(children); i++)
		child_join(children[i]);
	assert_cmp(*creators, ==, 1);
	pool = host_pool(NULL);
	shared = region_open(pool, "kv", SIZE, NULL);
	assert_cmp(*(int *)pinned_shared_data(shared), ==, ARRAY_SIZE(children));
	all_close(shared, pool);
}

static void child_churns(void *started)
{
	struct pinned_pool *pool = host_pool("cuda:off");

	for (;; *(atomic_bool *)started = true) {
		struct pinned_shared *shared = region_open(pool, "kv", SIZE, BY_RECORDS);

		assert_ok(pinned_shared_set_label(shared, "whole"));
		assert_ok(pinned_shared_close(shared));
		assert_ok(pinned_shared_unlink(pool, "kv"));
	}
}

static void a_killed_or_stopped_creator_is_in_nobody_s_way(void **state)
{
	atomic_bool *started = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);

	for (unsigned int round = 0; round < 20; round++) {
		struct pinned_shared_info info;
		struct pinned_shared *shared;
		struct pinned_pool *pool;
		pid_t child;

		*started = false;
		child = child_start(child_churns, started);
		assert_eventually(*started);
		usleep(round * 137);
		kill(child, round % 5 ? SIGKILL : SIGSTOP);
		pool = host_pool("cuda:off");
		shared = region_open(pool, "kv", SIZE, NULL);
		info = info_of(shared);
		assert_true(!info.label[0] || !strcmp(info.label, "whole"));
		kill(child, SIGKILL);
		assert_cmp(child_status(child), ==, 128 + SIGKILL);
		all_close(shared, pool);
		assert_cmp(folder_empty(), <=, 1);
	}
}

/* The first byte of each huge page is where a new region's faulting would write. */
static void pinning_keeps_what_was_written_before_it(void **state)
{
	const char *names[] = { "kv", NULL };
	struct pinned_pool *pool = host_pool(NULL);
	size_t size = THREADS * PIECE + 2 * RECORD;
	struct turnstile turnstile;

	room_require(size);
	gpu_use(0);
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		struct pinned_shared *shared;
		char *last;

		turnstile_install(&turnstile, REGISTER, 0);
		shared = region_open(pool, names[i], size, BY_RECORDS);
		last = (char *)pinned_shared_data(shared) + THREADS * PIECE;
		pattern_fill(last, RECORD, 7);
		last[4 * MIB] = 9;
		assert_cmp(info_of(shared).ready_bytes, ==, 0);
		turnstile.allowed = UINT32_MAX;
		assert_ok(pinned_shared_wait(shared, 0, size, -1));
		assert_cmp(info_of(shared).ready_bytes, ==, size);
		assert_true(gpu_matches(last, RECORD, 7) && last[4 * MIB] == 9);
		if (os_has_shared_thp())
			assert_cmp(stats_of(pool).huge_bytes, ==, size);
		assert_ok(pinned_shared_close(shared));
	}
	assert_ok(pinned_pool_destroy(pool));
}

static void no_piece_splits_a_record(void **state)
{
	const size_t records[] = { RECORD, 1000000, 33 * MIB + 4 * KIB, 65 * MIB },
		     size = 131 * MIB + 5;
	struct pinned_pool *pool = host_pool(NULL);

	room_require(size);
	for (size_t i = 0; i < ARRAY_SIZE(records); i++) {
		struct pinned_shared *shared =
			region_open(pool, "kv", size, OPTS(.record_bytes = records[i]));
		size_t piece = info_of(shared).piece_bytes;
		char *data = pinned_shared_data(shared);

		assert_true(piece % records[i] == 0 && piece <= 65 * MIB);
		assert_cmp(fake_cuda_state().registrations, ==, howmany(size, piece));
		for (size_t at = 0; at < size; at += records[i])
			assert_true(fake_cuda_reachable(0, data + at, MIN(records[i], size - at)));
		assert_ok(pinned_shared_close(shared));
	}
	assert_ok(pinned_pool_destroy(pool));
}

static void without_records_there_is_one_registration(void **state)
{
	struct pinned_pool *pool = host_pool(NULL);
	struct pinned_shared *shared = region_open(pool, NULL, 2 * PIECE, NULL), *imported;
	int fd;

	assert_cmp(fake_cuda_state().registrations, ==, 1);
	assert_cmp(info_of(shared).piece_bytes, ==, 2 * PIECE);
	assert_error(pinned_shared_set_label(shared, "x"), EOPNOTSUPP, "named");

	pattern_fill(pinned_shared_data(shared), SIZE, 1);
	assert_ok(pinned_shared_export(shared, &fd));
	assert_ok(pinned_shared_import(NULL, fd, &imported));
	close(fd);
	assert_true(pattern_matches(pinned_shared_data(imported), SIZE, 1));
	assert_true(!info_of(imported).created && info_of(imported).ready_bytes == 2 * PIECE);
	assert_ok(pinned_shared_wait(imported, 0, SIZE, 0));
	assert_ok(pinned_shared_close(imported));
	all_close(shared, pool);
}

static void a_range_that_is_waited_for_goes_first_and_close_stops_the_rest(void **state)
{
	size_t size = 40 * PIECE, last = size - RECORD;
	struct pinned_pool *pool = host_pool(NULL);
	struct pinned_shared *shared;
	struct turnstile turnstile;
	char *data;

	turnstile_install(&turnstile, REGISTER, 0);
	shared = region_open(pool, NULL, size, BY_RECORDS);
	data = pinned_shared_data(shared);
	assert_error(pinned_shared_wait(shared, last, RECORD, 1), ETIMEDOUT, NULL);
	/* The one registration that ends frees a thread, which must go for that range. */
	turnstile.allowed = 1;
	assert_eventually(os_resident(data + last, RECORD));
	assert_false(os_resident(data + (THREADS + 1) * PIECE, RECORD));
	turnstile.allowed = UINT32_MAX;
	assert_ok(pinned_shared_wait(shared, last, RECORD, -1));
	assert_true(fake_cuda_reachable(0, data + last, RECORD));
	all_close(shared, pool);
	assert_cmp(turnstile.arrived, <, 40);
}

static void child_exits_half_way(void *unused)
{
	struct pinned_shared *shared = region_open(host_pool(NULL), NULL, 40 * PIECE, BY_RECORDS);

	assert_ok(pinned_shared_wait(shared, 0, RECORD, -1));
	exit(0);
}

/* The fake driver changes the exit status if it is called after its shutdown. */
static void a_process_may_exit_while_it_is_pinning(void **state)
{
	child_join(child_start(child_exits_half_way, NULL));
}

static void a_failure_in_the_background_reaches_the_waiter(void **state)
{
	struct pinned_pool *pool = host_pool(NULL);
	struct pinned_shared *shared;

	room_require(PIECE + RECORD);
	fake_cuda_fail_from(REGISTER, 2, CUDA_ERROR_OUT_OF_MEMORY);
	shared = region_open(pool, "kv", PIECE + RECORD, BY_RECORDS);
	assert_error(pinned_shared_wait(shared, 0, PIECE + RECORD, -1), ENOMEM, REGISTER);
	assert_ok(pinned_shared_close(shared));
	assert_error(region_try(pool, "kv", 0, NULL), ENOMEM, REGISTER);
	assert_cmp(stats_of(pool).reserved_bytes, ==, 0);
	assert_ok(pinned_pool_destroy(pool));
}

static void any_failing_call_leaks_nothing_and_leaves_the_name_usable(void **state)
{
	struct pinned_pool *pool = host_pool("cuda:off");
	const char *calls[] = { "calloc", "mmap",    "ftruncate", "pwrite",
				"open",	  "madvise", "fcntl",	  "pthread_create" };

	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		for (unsigned int nth = 1; nth <= 4; nth++) {
			syscall_fail_from(calls[i], nth, ENOMEM);
			region_try(pool, "kv", SIZE, NULL);
			syscalls_reset();
			assert_ok(region_try(pool, "kv", SIZE, NULL));
			assert_cmp(stats_of(pool).reserved_bytes, ==, 0);
			assert_cmp(folder_empty(), ==, 1);
		}
	}
	assert_ok(pinned_pool_destroy(pool));
}

static void child_uses_inherited(void *shared)
{
	assert_error(pinned_shared_wait(shared, 0, 1, -1), EPERM, "fork");
	pattern_fill(pinned_shared_data(shared), SIZE, 3);
	assert_ok(pinned_shared_set_label(shared, "child"));
	assert_ok(pinned_shared_close(shared));
}

static void a_forked_child_shares_the_bytes_and_the_label(void **state)
{
	struct pinned_pool *pool = host_pool(NULL);
	struct pinned_shared *shared = region_open(pool, "kv", SIZE, NULL);
	struct pinned_shared_info info;

	child_join(child_start(child_uses_inherited, shared));
	assert_true(pattern_matches(pinned_shared_data(shared), SIZE, 3));
	info = info_of(shared);
	assert_string_equal(info.label, "child");
	all_close(shared, pool);
}

static void label_churn(unsigned int index, void *shared)
{
	char label[PINNED_LABEL_MAX + 1] = "";

	memset(label, 'a' + (int)(index + (unsigned int)getpid() * 2) % 26, PINNED_LABEL_MAX);
	for (int round = 0; round < 500; round++) {
		struct pinned_shared_info info;

		assert_ok(pinned_shared_set_label(shared, label));
		info = info_of(shared);
		assert_true(!memcmp(info.label, info.label + 1, PINNED_LABEL_MAX - 1));
	}
}

static void child_labels(void *shared)
{
	label_churn(0, shared);
}

static void labels_are_whole_and_are_text(void **state)
{
	struct pinned_pool *pool = host_pool(NULL);
	struct pinned_shared *shared = region_open(pool, "kv", SIZE, NULL);
	pid_t child = child_start(child_labels, shared);
	char too_long[PINNED_LABEL_MAX + 2] = "";

	threads_run(2, label_churn, shared);
	child_join(child);
	memset(too_long, 'x', PINNED_LABEL_MAX + 1);
	assert_error(pinned_shared_set_label(shared, too_long), EINVAL, "255");
	assert_error(pinned_shared_set_label(shared, "a\033[2J"), EINVAL, "0x1b at offset 1");
	assert_error(pinned_shared_set_label(shared, "\xff"), EINVAL, "UTF-8");
	assert_true(info_of(shared).label[0]);
	assert_ok(pinned_shared_set_label(shared, NULL));
	assert_true(!info_of(shared).label[0]);
	all_close(shared, pool);
}

static void bad_requests_are_refused_and_leave_nothing(void **state)
{
	const char *names[] = { "", ".", "..", "../kv", "a/b", "-rf", "k v", "kv\n", "\xc3\xa9" };
	struct pinned_pool *pool = host_pool(NULL);
	char name[PINNED_NAME_MAX + 2] = "";
	struct pinned_shared *shared;

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		assert_error(region_try(pool, names[i], SIZE, NULL), EINVAL, "name");
		assert_error(pinned_shared_unlink(pool, names[i]), EINVAL, "name");
	}
	memset(name, 'x', PINNED_NAME_MAX + 1);
	assert_error(region_try(pool, name, SIZE, NULL), EINVAL, "63");
	assert_error(region_try(NULL, "kv", SIZE, NULL), EINVAL, "pool");
	assert_error(region_try(pool, NULL, 0, NULL), EINVAL, "empty");
	assert_error(region_try(pool, "kv", SIZE_MAX, NULL), ENOMEM, "smaller");
	assert_error(region_try(pool, "kv", 32768 * GIB, NULL), ENOMEM, "available");
	assert_error(region_try(pool, NULL, 32768 * GIB, BY_RECORDS), ENOMEM, "available");
	assert_error(region_try(pool, "kv", SIZE, OPTS(.mode = 0666)), EINVAL, "0660");
	assert_error(region_try(pool, "kv", SIZE, OPTS(.flags = 4)), EINVAL, "flags");
	assert_error(region_try(pool, "kv", MIB, BY_RECORDS), EINVAL, "record");
	assert_error(region_try(pool, "kv", SIZE, OPTS(.record_bytes = RECORD + 1)), EINVAL, "pad");
	assert_ok(pinned_pool_set(pool, "backend:hugetlb"));
	assert_error(region_try(pool, "kv", SIZE, NULL), EINVAL, "tmpfs");
	assert_ok(pinned_pool_set(pool, "backend:auto,host_max:4M"));
	assert_error(region_try(pool, "kv", SIZE, NULL), ENOMEM, "host_max");
	assert_cmp(folder_empty(), ==, 0);

	shared = region_open(pool, name + 1, MIB, NULL);
	assert_error(pinned_shared_wait(shared, 1, MIB, 0), EINVAL, "end");
	assert_error(pinned_shared_wait(shared, SIZE_MAX, 2, 0), EINVAL, "end");
	assert_error(pinned_pool_set(pool, "region_dir:shm"), EINVAL, "full path");
	assert_ok(pinned_pool_set(pool, "Region-Dir = '/proc'"));
	assert_string_equal(setting_of(pool, "region_dir"), "/proc");
	assert_error(region_try(pool, "kv", MIB, NULL), EINVAL, "tmpfs");
	assert_ok(pinned_pool_set(pool, "region_dir:/no/such/folder"));
	assert_error(region_try(pool, "kv", MIB, NULL), ENOTDIR, "/no/such/folder");
	all_close(shared, pool);
}

static void what_is_planted_under_a_name_is_not_used(void **state)
{
	struct pinned_pool *pool = host_pool(NULL);
	int dir = open(folder, O_RDONLY | O_DIRECTORY);

	assert_ok(region_try(pool, "real", SIZE, NULL));
	assert_that(!symlinkat("pinned.real", dir, "pinned.soft"));
	assert_that(!symlinkat("absent", dir, "pinned.dangling"));
	assert_that(!mkfifoat(dir, "pinned.fifo", 0600));
	assert_that(!mknodat(dir, "pinned.empty", S_IFREG | 0600, 0));
	assert_error(region_try(pool, "soft", SIZE, NULL), EBADMSG, "a link");
	assert_error(region_try(pool, "dangling", SIZE, NULL), EBADMSG, "a link");
	assert_error(region_try(pool, "fifo", SIZE, NULL), EBADMSG, "special");
	assert_error(region_try(pool, "empty", SIZE, NULL), EBADMSG, "not a region");
	assert_ok(pinned_shared_unlink(pool, "soft"));
	assert_ok(region_try(pool, "real", 0, NULL));
	assert_that(!linkat(dir, "pinned.real", dir, "pinned.hard", 0));
	assert_error(region_try(pool, "hard", SIZE, NULL), EBADMSG, "a link");
	close(dir);
	assert_ok(pinned_pool_destroy(pool));
}

/* Returns a descriptor of the region "sample". */
static int sample_unpack(void)
{
	char command[256];

	snprintf(command, sizeof(command), "umask 077; gzip -dc " SAMPLE " >%s",
		 path_of("pinned.sample"));
	assert_that(!system(command)); /* NOLINT(cert-env33-c) */
	return open(path_of("pinned.sample"), O_RDWR);
}

/* Never make the sample again: it stands for the regions that users have. */
static void a_region_of_format_1_still_opens(void **state)
{
	struct pinned_pool *pool = host_pool(NULL);
	struct pinned_shared_info info;
	struct pinned_shared *shared;
	const char *data;

	close(sample_unpack());
	shared = region_open(pool, "sample", 0, NULL);
	info = info_of(shared);
	data = pinned_shared_data(shared);
	assert_cmp(pinned_shared_size(shared), ==, 3 * 8192);
	assert_cmp(info.record_bytes, ==, 8192);
	assert_string_equal(info.label, "mod\xc3\xa8le-x");
	assert_string_equal(data, "first record");
	assert_string_equal(data + 16 * KIB, "last record");
	all_close(shared, pool);
}

static void a_later_or_damaged_format_is_refused(void **state)
{
	/* The offset of each field of the header, and a value that it cannot have. */
	static const uint32_t damage[][2] = { { 0, 0 },	       { 8, 0 },    { 12, 5000 },
					      { 16, 4096 },    { 20, ~0U }, { 24, 0 },
					      { 24, 3 * MIB }, { 28, ~0U }, { 32, MIB } };
	struct pinned_pool *pool = host_pool(NULL);
	int fd;

	for (size_t i = 0; i < ARRAY_SIZE(damage); i++) {
		fd = sample_unpack();
		assert_that(pwrite(fd, &damage[i][1], 4, damage[i][0]) == 4);
		close(fd);
		assert_error(region_try(pool, "sample", 0, NULL), EBADMSG, "remove");
	}
	fd = sample_unpack();
	assert_that(!ftruncate(fd, 3 * MIB));
	assert_error(region_try(pool, "sample", 0, NULL), EBADMSG, "damaged");
	assert_that(pwrite(fd, "\2", 1, 8) == 1);
	assert_error(region_try(pool, "sample", 0, NULL), EPROTONOSUPPORT, "version 2");
	close(fd);
	assert_ok(pinned_pool_destroy(pool));
}

static void child_opens_with_huge_pages(void *size)
{
	struct pinned_pool *pool = host_pool("threads:4");
	size_t before = os_mapped("ShmemPmdMapped:");
	struct pinned_shared *shared = region_open(pool, "kv", *(size_t *)size, NULL);

	if (os_mapped("ShmemPmdMapped:") - before >= *(size_t *)size)
		assert_null(pinned_fallback_reason(pool, PINNED_FALLBACK_HUGE));
	all_close(shared, pool);
}

static void racing_callers_do_not_warn_of_small_pages_where_all_are_huge(void **state)
{
	size_t size = scaled(GIB);
	pid_t children[8];

	room_require(size);
	if (!os_has_shared_thp())
		test_skip("this kernel gives memory files no huge pages");
	for (int round = 0; round < 4; round++) {
		for (size_t i = 0; i < ARRAY_SIZE(children); i++)
			children[i] = child_start(child_opens_with_huge_pages, &size);
		for (size_t i = 0; i < ARRAY_SIZE(children); i++)
			child_join(children[i]);
		assert_cmp(folder_empty(), ==, 1);
	}
}

static void child_opens_in_one_piece(void *start)
{
	struct pinned_pool *pool = host_pool("cuda:require");
	struct pinned_shared *shared;

	*(_Atomic uint64_t *)start = now_ms();
	shared = region_open(pool, "kv", 0, NULL);
	assert_cmp(info_of(shared).piece_bytes, ==, 4 * PIECE);
	all_close(shared, pool);
}

/* This process plays a creator that makes pages for twice the others' patience. */
static void a_creator_is_waited_for_while_it_makes_pages(void **state)
{
	_Atomic uint64_t *start =
		mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);
	struct flock data = { .l_type = F_WRLCK, .l_start = 2 * MIB };
	struct pinned_pool *pool = host_pool("cuda:off");
	uint64_t longest = 0;
	off_t at = data.l_start;
	struct stat st = { 0 };
	pid_t child;
	int fd;

	room_require(4 * PIECE);
	assert_ok(region_try(pool, "kv", 4 * PIECE, NULL));
	assert_ok(pinned_pool_destroy(pool));
	fd = open(path_of("pinned.kv"), O_RDWR);
	assert_that(!ftruncate(fd, at) && !ftruncate(fd, at + 4 * PIECE));
	assert_that(!fcntl(fd, F_SETLK, &data));
	child = child_start(child_opens_in_one_piece, start);
	assert_eventually(*start);
	for (uint64_t last = *start; last - *start < 500; at += 2 * MIB) {
		uint64_t before = last;

		assert_that(!fallocate(fd, 0, at, 2 * MIB));
		sleep_ms(20);
		assert_that(!fstat(fd, &st));
		last = now_ms();
		longest = MAX(longest, last - before);
	}
	child_join(child);
	close(fd);
	if (longest > 120)
		test_skip("this machine is too busy to keep making pages");
	assert_cmp(st.st_blocks * 512, <=, at);
}

static void sandbox_enter(void)
{
	syscall_refuse_tmpfile();
	syscall_fake_residence();
	syscall_forget_advice(MADV_COLLAPSE);
	syscall_forget_advice(MADV_POPULATE_WRITE);
}

static void regions_work_with_the_calls_of_gvisor(void **state)
{
	struct pinned_pool *pool;
	struct pinned_shared *shared;

	sandbox_enter();
	one_of_many_racing_callers_creates(state);
	assert_cmp(folder_empty(), ==, 1);

	pool = host_pool(NULL);
	syscall_fail("pwrite", 1, ENOSPC);
	assert_error(region_try(pool, "kv", SIZE, NULL), ENOSPC, "header");
	assert_cmp(folder_empty(), ==, 0);
	shared = region_open(pool, "kv", SIZE, NULL);
	assert_true(os_resident(pinned_shared_data(shared), SIZE));
	all_close(shared, pool);
	assert_cmp(folder_empty(), ==, 1);
}

int main(void)
{
	static const struct CMUnitTest tests[] = {
		named_test(a_region_outlives_its_holders_until_it_is_unlinked),
		named_test(one_of_many_racing_callers_creates),
		named_test(racing_callers_do_not_warn_of_small_pages_where_all_are_huge),
		named_test(a_creator_is_waited_for_while_it_makes_pages),
		named_test(regions_work_with_the_calls_of_gvisor),
		named_test(a_killed_or_stopped_creator_is_in_nobody_s_way),
		named_test(pinning_keeps_what_was_written_before_it),
		named_test(no_piece_splits_a_record),
		named_test(without_records_there_is_one_registration),
		named_test(a_range_that_is_waited_for_goes_first_and_close_stops_the_rest),
		named_test(a_process_may_exit_while_it_is_pinning),
		named_test(a_failure_in_the_background_reaches_the_waiter),
		named_test(any_failing_call_leaks_nothing_and_leaves_the_name_usable),
		named_test(a_forked_child_shares_the_bytes_and_the_label),
		named_test(labels_are_whole_and_are_text),
		named_test(bad_requests_are_refused_and_leave_nothing),
		named_test(what_is_planted_under_a_name_is_not_used),
		named_test(a_region_of_format_1_still_opens),
		named_test(a_later_or_damaged_format_is_refused),
	};

	GROUP_RUN("named", tests);
	return groups_finish();
}
