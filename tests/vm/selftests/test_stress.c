// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Leases, pins, kills and resizes from many processes at once, while memory is short. */
#include <kselftest_harness.h>

#include "../gup/pinned_gup.h"
#include "fixture.h"

#define SECONDS 25
#define WORKERS 6
#define SLOTS 8

struct tally {
	long fills, refusals, pins, resizes, pressure;
};

static struct tally *tally;

#define tally_add(name) __atomic_fetch_add(&tally->name, 1, __ATOMIC_RELAXED)

static void require(bool condition, const char *what)
{
	if (condition)
		return;
	fprintf(stderr, "# process %d: %s\n", getpid(), what);
	_exit(1);
}

static void slot_fill(int lease, char *data, long slot, int mark, bool *held)
{
	int err = lease_fill(lease, slot * HUGE, HUGE, rand() % (NODES + 1) - 1);

	if (err) {
		require(err == -ENOMEM || err == -EDQUOT, "a fill failed oddly");
		tally_add(refusals);
		usleep(20000);
		return;
	}
	require(memory_is(data, HUGE, 0), "a new page was not zero");
	memory_mark(data, HUGE, mark);
	*held = true;
	tally_add(fills);
}

/* A device writes to the page after its release: whoever got it too early would see that. */
static void slot_release_pinned(int lease, char *data, long slot, int mark)
{
	int pin = pin_open();

	require(!pin_take(pin, data, 16 * 4096L), "a pin failed");
	require(!ioctl(pin, GUP_FILL, mark), "a write through a pin failed");
	require(!lease_release(lease, slot * HUGE, HUGE), "a release failed");
	usleep(rand() % 100000);
	require(!ioctl(pin, GUP_EXPECT, mark), "a pinned page was scrubbed");
	require(!ioctl(pin, GUP_FILL, 0xff), "a write through a pin failed");
	close(pin);
	tally_add(pins);
}

static void worker_run(void)
{
	int lease = lease_create(0, ANY), mark = 1 + getpid() % 250;
	char *base = lease_map(lease, 0, SLOTS * HUGE);
	bool held[SLOTS] = {};

	require(base, "an empty lease failed");
	for (;;) {
		long slot = rand() % SLOTS;
		char *data = base + slot * HUGE;

		if (!held[slot]) {
			slot_fill(lease, data, slot, mark, &held[slot]);
			continue;
		}
		require(memory_is(data, HUGE, mark), "a held page changed");
		switch (rand() % 4) {
		case 0:
			madvise(data, HUGE / 2, MADV_DONTNEED);
			continue;
		case 1:
			slot_release_pinned(lease, data, slot, mark);
			break;
		default:
			require(!lease_release(lease, slot * HUGE, HUGE), "a release failed");
		}
		held[slot] = false;
	}
}

static void resizer_run(void)
{
	for (;;) {
		int err = node_resize(rand() % NODES, rand() % 24 * HUGE);

		require(!err || err == -ENOMEM, "a resize failed oddly");
		text_write(QUOTA, "%ldM", 16L + rand() % 128);
		text_read(OWNERS);
		tally_add(resizes);
		usleep(rand() % 50000);
	}
}

/* Keeps all but a little memory, and fragments the rest, so that growing must compact or fail. */
static void pressure_run(void)
{
	const int rw = PROT_READ | PROT_WRITE, private = MAP_PRIVATE | MAP_ANONYMOUS;
	long size = text_number("/proc/meminfo", "MemAvailable:") * 1024 - 280 * MB;

	memory_populate(mmap(NULL, size, rw, private, -1, 0), size);
	for (;;) {
		char *small = mmap(NULL, 48 * MB, rw, private, -1, 0);

		madvise(small, 48 * MB, MADV_NOHUGEPAGE);
		memory_populate(small, 48 * MB);
		tally_add(pressure);
		text_write("/proc/sys/vm/compact_memory", "1");
		munmap(small, 48 * MB);
	}
}

static pid_t process_start(void (*run)(void))
{
	pid_t pid = fork();

	if (!pid) {
		srand(getpid());
		run();
	}
	return pid;
}

static long memory_available(void)
{
	text_write("/proc/sys/vm/stat_refresh", "1");
	return text_number("/proc/meminfo", "MemAvailable:") * 1024;
}

CASE(stress)
{
	long kills = text_number("/proc/vmstat", "oom_kill "), before = memory_available(), end;
	pid_t workers[WORKERS], resizers[2], pressure;

	tally = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pressure = process_start(pressure_run);
	while (!__atomic_load_n(&tally->pressure, __ATOMIC_RELAXED)) {
		ASSERT_EQ(0, waitpid(pressure, NULL, WNOHANG));
		usleep(100000);
	}
	for (int i = 0; i < WORKERS; i++)
		workers[i] = process_start(worker_run);
	for (int i = 0; i < 2; i++)
		resizers[i] = process_start(resizer_run);

	for (end = guest_ms() + SECONDS * 1000L; guest_ms() < end; usleep(150000)) {
		bool resizer = rand() % 8 == 0;
		pid_t *victim = resizer ? &resizers[rand() % 2] : &workers[rand() % WORKERS];

		EXPECT_EQ(128 + SIGKILL, child_kill(*victim));
		*victim = process_start(resizer ? resizer_run : worker_run);
	}

	for (int i = 0; i < WORKERS; i++)
		EXPECT_EQ(128 + SIGKILL, child_kill(workers[i]));
	for (int i = 0; i < 2; i++)
		EXPECT_EQ(128 + SIGKILL, child_kill(resizers[i]));
	EXPECT_EQ(128 + SIGKILL, child_kill(pressure));
	printf("note: stress: %ld fills, %ld refusals, %ld pins, %ld resizes\n", tally->fills,
	       tally->refusals, tally->pins, tally->resizes);
	fflush(stdout);
	EXPECT_TRUE(tally->fills && tally->pins && tally->resizes);

	/* Accounted for by the module, and by the kernel, but for its own caches. */
	EXPECT_TRUE(reserve_reset());
	EXPECT_TRUE(eventually(memory_available() > before - 96 * MB));
	EXPECT_EQ(text_number("/proc/vmstat", "nr_foll_pin_acquired "),
		  text_number("/proc/vmstat", "nr_foll_pin_released "));
	EXPECT_EQ(kills, text_number("/proc/vmstat", "oom_kill "));
}

TEST_HARNESS_MAIN
