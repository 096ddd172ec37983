// SPDX-License-Identifier: MIT
#include "pages/fault.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/error.h"
#include "base/size.h"
#include "pages/scarcity.h"
#include "sys/advice.h"
#include "sys/mempolicy.h"

/* Every collapse begins by interrupting the other processors, so large ranges take large chunks. */
#define CHUNK_MAX (8 * MIB)
#define CHUNKS_WANTED 32

/* A collapse fails for the moment if someone else is using its pages, or collapsing them too. */
#define COLLAPSE_TRIES 4
#define COLLAPSE_PAUSE_NS (500 * NS_PER_US)

/* How long a reading of the cgroup's CPU quota, and one of the free memory, stays good. */
#define QUOTA_GOOD_NS NS_PER_S
#define ALLOWANCE_GOOD_NS (100 * NS_PER_MS)
/* This many processes could each use their allowance unseen, and still not pass a limit. */
#define ALLOWANCE_SHARE 64
#define ALLOWANCE_MAX (128 * MIB)

struct pager *pager_create(struct fallbacks *fallbacks)
{
	struct pager *pager = calloc(1, sizeof(*pager));

	if (!pager)
		return NULL;
	workers_init(&pager->workers, "pinned-fault");
	cgroups_find(&pager->cgroups);
	pager->fallbacks = fallbacks;
	return pager;
}

void pager_destroy(struct pager *pager)
{
	if (pager)
		workers_destroy(&pager->workers);
	free(pager);
}

static unsigned int pager_quota(struct pager *pager)
{
	uint64_t now = clock_ns();

	if (now >= pager->quota_ends_ns) {
		pager->quota = limits_cpus(&pager->cgroups);
		pager->quota_ends_ns = now + QUOTA_GOOD_NS;
	}
	return pager->quota;
}

void pager_place(struct pager *pager, const struct settings *settings,
		 const struct placement *placement, size_t most, struct permit *permit)
{
	unsigned int threads = (unsigned int)settings->threads, quota = pager_quota(pager);
	cpu_set_t cpus;

	topology_cpus(&placement->topology, placement->node, &cpus);
	if (settings->threads == SETTING_AUTO)
		threads = MIN(MIN((unsigned int)CPU_COUNT(&cpus) ?: AUTO_THREADS_MAX, quota),
			      AUTO_THREADS_MAX);
	threads = MIN(threads, most);
	workers_configure(&pager->workers, threads, &cpus);
	if (permit)
		permit_use_cpus(permit, &cpus, quota, threads);
}

static int advise(char *addr, size_t size, int advice)
{
	return TEMP_FAILURE_RETRY(madvise(addr, size, advice)) ? errno : 0;
}

/*
 * Has the kernel read @addr, as it does for a futex wait that ends at once. If there is no page to
 * be had, the call fails, where a read of our own would raise SIGBUS.
 */
static void page_try_read(const char *addr)
{
	syscall(SYS_futex, addr, FUTEX_WAIT_PRIVATE, 1, &(struct timespec){ 0 }, NULL, 0);
}

/* A region's users may be writing to the page. That is harmless, since the byte is not used. */
__attribute__((no_sanitize("thread"))) static void page_read(const char *addr)
{
	(void)*(volatile const char *)addr;
}

/*
 * Before Linux 5.14 there is no advice to populate. Huge pages must then come from a read, since
 * fallocate() sees neither the mapping's MADV_HUGEPAGE nor, on hugetlbfs, its NUMA policy.
 *
 * fallocate() must never make a huge page, either. Such a page is not marked as filled. Some
 * kernels (Debian's 6.1.170, 6.18.12 and 7.3.4) map it all the same, and then zero it when a second
 * mapping first reads it.
 */
static int range_touch(const struct fault *fault, size_t at, size_t size)
{
	if (fault->backing && fault->backing->kind != STORE_KMOD) {
		uint64_t offset;
		int fd = backing_locate(fault->backing, at, &offset);

		for (size_t i = 0; i < size; i += HUGE_PAGE)
			page_try_read(fault->addr + at + i);
		/* Once the file has the remaining pages, touching them cannot raise SIGBUS. */
		if (TEMP_FAILURE_RETRY(fallocate(fd, 0, (off_t)offset, (off_t)size)))
			return errno;
	}
	for (size_t i = 0; i < size; i += SMALL_PAGE)
		page_read(fault->addr + at + i);
	return 0;
}

static int range_populate(const struct fault *fault, size_t at, size_t size)
{
	/* A read is enough to make shared memory allocate, and leaves the file's times alone. */
	bool reads = fault->foreign && fault->foreign->shared;
	int err = advise(fault->addr + at, size, reads ? MADV_POPULATE_READ : MADV_POPULATE_WRITE);

	if (!fault->foreign && (err == EINVAL || err == EPERM || err == ENOSYS))
		return range_touch(fault, at, size);
	return err;
}

static bool range_is_absent(const struct fault *fault, size_t at, size_t size)
{
	uintptr_t start = (uintptr_t)fault->addr + at;
	size_t absent;

	return !mappings_absent(start, start + size, size, &absent) || absent == size;
}

/* Only the first small pages of each 2 MiB are faulted at first, so the last shows a huge page. */
static size_t range_huge_bytes(const struct fault *fault, size_t at, size_t size)
{
	size_t huge = 0;

	for (size_t end = at + HUGE_PAGE; end <= at + size; end += HUGE_PAGE)
		huge += range_is_absent(fault, end - SMALL_PAGE, SMALL_PAGE) ? 0 : HUGE_PAGE;
	return huge;
}

/*
 * Picks the seed for the huge page at @at: the small page that is faulted before a collapse. The
 * huge page ends up on the seed's node. Interleaving assigns nodes by the small page's index in the
 * file, so the index is chosen to give each node a huge page in turn.
 */
static size_t seed_offset(const struct fault *fault, size_t at)
{
	unsigned int nodes = CPU_COUNT(&fault->placement->topology.allowed_nodes);
	uint64_t offset;

	if (!fault->placement->interleave)
		return at;
	backing_locate(fault->backing, at, &offset);
	return at + (offset / HUGE_PAGE + nodes - offset / SMALL_PAGE % nodes) % nodes * SMALL_PAGE;
}

static int range_collapse(const struct fault *fault, size_t at, size_t size)
{
	for (int tries = 1;; tries++) {
		int err = advise((fault->alias ?: fault->addr) + at, size, MADV_COLLAPSE);

		if (err != EAGAIN || tries == COLLAPSE_TRIES)
			return err;
		sleep_ns(COLLAPSE_PAUSE_NS);
	}
}

/*
 * A collapse needs one small page to exist in each 2 MiB. In a range that holds no data yet, a
 * write to the file is the best way to make it, as that leaves no page table for the collapse to
 * remove. But where the kernel's settings let a plain fault give a huge page, the write would get
 * one too, and zero it under the file's lock. So we fault until we have seen that they do not.
 */
static atomic_bool file_faults_come_small;
/* Linux 6.1 ends a collapse with EINVAL at the first 2 MiB that has no page table. */
static atomic_bool collapse_needs_page_table;

static bool seed_make(const struct fault *fault, size_t at, bool by_write)
{
	uint64_t offset;
	int fd;

	/* This goes through the program's own mapping, which may have a userfaultfd handler. */
	if (!by_write)
		return !range_populate(fault, seed_offset(fault, at), SMALL_PAGE);
	fd = backing_locate(fault->backing, seed_offset(fault, at), &offset);
	return pwrite(fd, "", 1, (off_t)offset) == 1;
}

/* Gives the seeds page tables in the mapping that is collapsed. */
static bool seeds_map(const struct fault *fault, size_t at, size_t size)
{
	for (size_t i = at; i < at + size; i += HUGE_PAGE) {
		if (advise((fault->alias ?: fault->addr) + seed_offset(fault, i), SMALL_PAGE,
			   MADV_POPULATE_READ))
			return false;
	}
	return true;
}

/* By default, shared memory gets huge pages only through MADV_COLLAPSE. */
static size_t range_make_huge(const struct fault *fault, size_t at, size_t size)
{
	bool was_new = fault->is_blank || !range_huge_bytes(fault, at, size);
	bool by_write = fault->is_blank && fault->can_collapse && file_faults_come_small &&
			!collapse_needs_page_table;
	uint64_t began = scarcity_begin();
	size_t huge;
	int err;

	for (size_t i = at; i < at + size; i += HUGE_PAGE) {
		if (!seed_make(fault, i, by_write))
			return 0;
	}
	huge = range_huge_bytes(fault, at, size);
	if (fault->is_blank)
		file_faults_come_small = !huge;
	if (!fault->can_collapse || (was_new && huge == size))
		return huge;
	err = range_collapse(fault, at, size);
	if (err == EINVAL && (by_write || fault->alias) && seeds_map(fault, at, size)) {
		if (by_write)
			collapse_needs_page_table = true;
		err = range_collapse(fault, at, size);
	}
	huge = err ? range_huge_bytes(fault, at, size) : size;
	scarcity_end(began, huge, err == ENOMEM);
	return huge;
}

/* In the program's memory, pages that exist stay where they are. */
static void chunk_make_huge(struct fault *fault, size_t at, size_t end)
{
	for (at = round_up(at + fault->skew, HUGE_PAGE) - fault->skew; at + HUGE_PAGE <= end;) {
		size_t run = 0;

		while (at + run + HUGE_PAGE <= end &&
		       (!fault->foreign || range_is_absent(fault, at + run, HUGE_PAGE)))
			run += HUGE_PAGE;
		if (run)
			fault->huge_bytes += range_make_huge(fault, at, run);
		at += run + HUGE_PAGE;
	}
}

/*
 * The program's mappings get no policy from us, so the worker itself prefers the node. When there
 * are no workers the caller runs the steps, and its policy must not be changed.
 */
static void worker_steer(const struct fault *fault)
{
	if (fault->foreign && fault->placement->node >= 0 && !fault->placement->by_policy &&
	    !pthread_equal(pthread_self(), fault->caller))
		mempolicy_prefer(fault->placement->node);
}

/* Steps that run at the same time take their chunks from different sections. */
static void fault_step(struct job *job, size_t step)
{
	struct fault *fault = container_of(job, struct fault, job);
	size_t section = step % fault->sections * fault->section_size;
	size_t from = section + step / fault->sections * fault->chunk;
	size_t to = MIN(from + fault->chunk, section + fault->section_size);
	size_t at = sub_or_zero(from, fault->skew), end = MIN(to - fault->skew, fault->size);
	int err = fault->cancel && *fault->cancel ? ECANCELED : 0;

	if (fault->failure || at >= end)
		return;
	/* Much of the program's memory may exist already, so its permit is not checked again. */
	if (!err && fault->permit && !fault->foreign && !permit_holds(fault->permit, end - at))
		err = ENOMEM;
	worker_steer(fault);
	if (!err && fault->want_huge &&
	    (fault->insists || !fault->can_collapse || !huge_pages_are_scarce()))
		chunk_make_huge(fault, at, end);
	err = err ?: range_populate(fault, at, end - at);

	if (err)
		fault->failure = err;
	else if (fault->permit)
		permit_spend(fault->permit, end - at);
}

/* Before Linux 6.4, a collapse of shared memory puts zeros where a handler should supply pages. */
static bool collapse_may_skip_handler(const struct memory_mapping *mapping)
{
	struct utsname system;

	return mapping && mapping->shared &&
	       (uname(&system) || strverscmp(system.release, "6.4") < 0) &&
	       mapping_may_have_handler(mapping);
}

static void fault_plan(struct fault *fault)
{
	const struct backing *backing = fault->backing;

	fault->caller = pthread_self();
	fault->is_blank = backing && backing->sections->taken;
	fault->skew = (uintptr_t)(fault->alias ?: fault->addr) % HUGE_PAGE;
	fault->section_size = backing ? backing->section_size : fault->skew + fault->size;
	fault->sections = howmany(fault->size, fault->section_size);
	fault->chunk = backing ? store_grain(backing->kind) : HUGE_PAGE;
	while (fault->chunk < CHUNK_MAX && fault->chunk * CHUNKS_WANTED < fault->size)
		fault->chunk *= 2;
	fault->job = (struct job){
		.run = fault_step,
		.steps = fault->sections * howmany(fault->section_size, fault->chunk),
		.urgent = fault->urgent || !fault->cancel,
		/* With several nodes, the caller may be running on the wrong one. */
		.caller_helps = fault->placement && !fault->placement->has_choice,
	};
	if (!fault->foreign && (!backing || backing->kind != STORE_SHMEM)) {
		fault->want_huge = false;
		fault->huge_bytes = fault->size;
		return;
	}

	/* With any other base page size, huge pages are not 2 MiB. */
	fault->want_huge &= (size_t)getpagesize() == SMALL_PAGE;
	/* A length of 0 only asks whether the kernel knows this advice. */
	fault->can_collapse = fault->want_huge && !advise(fault->addr, 0, MADV_COLLAPSE) &&
			      !collapse_may_skip_handler(fault->foreign);
	if (backing && !fault->can_collapse)
		advise(fault->addr, fault->size,
		       fault->want_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

static int fault_error(const struct fault *fault)
{
	bool hugetlb = fault->backing && fault->backing->kind != STORE_SHMEM;

	switch (atomic_load(&fault->failure)) {
	case 0:
		return 0;
	case ECANCELED:
		return error_set(ECANCELED, "the reserve was stopped");
	case EFAULT:
	case ENOSPC:
	case ENOMEM:
		if (fault->foreign)
			return error_set(
				ENOMEM,
				"%s could not be faulted: memory or its file system is full, or the file is shorter than its mapping",
				SIZE_TEXT(fault->size));
		return error_set(
			ENOMEM,
			"%s ran out while %s was being faulted; something else took it, or a cgroup limits it",
			hugetlb ? "hugetlb memory" : "memory", SIZE_TEXT(fault->size));
	default:
		errno = fault->failure;
		return error_errno("faulting pages");
	}
}

int fault_run(struct pager *pager, struct fault *fault)
{
	uint64_t start;
	int err;

	fault_plan(fault);
	if (!pager) {
		for (size_t step = 0; step < fault->job.steps; step++)
			fault_step(&fault->job, step);
		return fault_error(fault);
	}

	if (workers_submit(&pager->workers, &fault->job))
		fallback_take(pager->fallbacks, PINNED_FALLBACK_THREADS, PINNED_LOG_WARNING,
			      "faulting with fewer threads; raise `ulimit -u` or pids.max");
	err = pager->meanwhile ? pager->meanwhile(pager->arg) : 0;
	if (err)
		fault->failure = ECANCELED;
	start = clock_ns();
	workers_wait(&pager->workers, &fault->job);
	if (pager->fault_ns)
		*pager->fault_ns += clock_ns() - start;
	return err ?: fault_error(fault);
}

static bool allowance_take(struct pager *pager, size_t size)
{
	size_t left = pager->allowance;

	if (clock_ns() >= pager->allowance_ends_ns)
		return false;
	while (left >= size && !atomic_compare_exchange_weak(&pager->allowance, &left, left - size))
		continue;
	return left >= size;
}

int fault_within_limits(struct pager *pager, const struct settings *settings, struct fault *fault)
{
	struct budget budget = { &pager->cgroups, &fault->placement->topology };
	struct permit permit = { 0 };
	int err = 0;

	pager_place(pager, settings, fault->placement, SIZE_MAX, &permit);
	if (fault->backing && fault->backing->kind == STORE_SHMEM &&
	    !(pager->uses_allowance && allowance_take(pager, fault->size))) {
		err = permit_get(&permit, &budget, fault->size, fault->cancel);
		pager->allowance = MIN(permit.spare / ALLOWANCE_SHARE, ALLOWANCE_MAX);
		pager->allowance_ends_ns = clock_ns() + ALLOWANCE_GOOD_NS;
	}
	fault->want_huge = settings_want_huge(settings);
	fault->insists = settings->huge == SETTING_REQUIRE;
	fault->permit = &permit;
	err = err ?: fault_run(pager, fault);
	fault->permit = NULL;
	permit_end(&permit);
	return err;
}
