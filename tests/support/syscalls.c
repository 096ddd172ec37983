// SPDX-License-Identifier: MIT
#include "syscalls.h"

#include <fcntl.h>
#include <link.h>
#include <numaif.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "harness.h"

/* clang-format off */

/* X(name, return type, value on failure, parameters, arguments) */
#define CALLS(X) \
	X(malloc, void *, NULL, (size_t a), (a)) \
	X(calloc, void *, NULL, (size_t a, size_t b), (a, b)) \
	X(realloc, void *, NULL, (void *a, size_t b), (a, b)) \
	X(reallocarray, void *, NULL, (void *a, size_t b, size_t c), (a, b, c)) \
	X(aligned_alloc, void *, NULL, (size_t a, size_t b), (a, b)) \
	X(strdup, char *, NULL, (const char *a), (a)) \
	X(memfd_create, int, -1, (const char *a, unsigned int b), (a, b)) \
	X(ftruncate, int, -1, (int a, off_t b), (a, b)) \
	X(fallocate, int, -1, (int a, int b, off_t c, off_t d), (a, b, c, d)) \
	X(mmap, void *, MAP_FAILED, (void *a, size_t b, int c, int d, int e, off_t f), \
		(a, b, c, d, e, f)) \
	X(munmap, int, -1, (void *a, size_t b), (a, b)) \
	X(madvise, int, -1, (void *a, size_t b, int c), (a, b, advice_known(c))) \
	X(mincore, int, -1, (void *a, size_t b, unsigned char *c), (a, b, c)) \
	X(mlock, int, -1, (const void *a, size_t b), (a, b)) \
	X(mbind, long, -1, (void *a, unsigned long b, int c, const unsigned long *d, \
		unsigned long e, unsigned int f), (a, b, c, d, e, f)) \
	X(get_mempolicy, long, -1, (int *a, unsigned long *b, unsigned long c, void *d, \
		unsigned int e), (a, b, c, d, e)) \
	X(pthread_create, int, errno, (pthread_t *a, const pthread_attr_t *b, \
		void *(*c)(void *), void *d), (a, b, c, d)) \
	X(open, int, -1, (const char *a, int b, mode_t c), (a, b, c)) \
	X(fopen, FILE *, NULL, (const char *a, const char *b), (a, b)) \
	X(read, ssize_t, -1, (int a, void *b, size_t c), (a, b, c)) \
	X(write, ssize_t, -1, (int a, const void *b, size_t c), (a, b, c)) \
	X(pwrite, ssize_t, -1, (int a, const void *b, size_t c, off_t d), (a, b, c, d)) \
	X(ioctl, int, -1, (int a, unsigned long b, void *c), (a, b, c)) \
	X(fcntl, int, -1, (int a, int b, long c), (a, b, c))

/* clang-format on */

#define CALL_ID(name, ...) CALL_##name,
enum call_id {
	CALLS(CALL_ID) CALL_ANY
};

/* Fails the calls numbered first to last. */
static struct call {
	_Atomic uint64_t count, first, last, inside, peak;
	atomic_int error;
} calls[CALL_ANY + 1];

static _Atomic uint64_t failures, forgotten_advice;
static _Atomic uint64_t collapses, collapses_allowed;
static atomic_bool residence_faked, tmpfile_refused;
static atomic_int page_size_faked;

/* Relaxed throughout, or the counting would hide the library's races from TSan. */
#define peek(variable) atomic_load_explicit(&(variable), memory_order_relaxed)

static bool call_due(struct call *call)
{
	uint64_t number = atomic_fetch_add_explicit(&call->count, 1, memory_order_relaxed) + 1;

	if (number < peek(call->first) || number > peek(call->last))
		return false;
	atomic_fetch_add_explicit(&failures, 1, memory_order_relaxed);
	errno = peek(call->error);
	return true;
}

static bool call_fails(enum call_id id)
{
	bool any = call_due(&calls[CALL_ANY]);

	return call_due(&calls[id]) || any;
}

static int advice_known(int advice)
{
	return advice < 64 && peek(forgotten_advice) >> advice & 1 ? -1 : advice;
}

static int mincore_answer(void *addr, size_t size, unsigned char *pages)
{
	int result = mincore(addr, size, pages);

	if (!result && peek(residence_faked))
		memset(pages, 1, round_up(size, getpagesize()) / getpagesize());
	return result;
}
#define mincore(addr, size, pages) mincore_answer(addr, size, pages)

static int madvise_answer(void *addr, size_t size, int advice)
{
	/* Linux 6.1 can make the huge page and yet say EINVAL. Asking again takes no other. */
	static _Thread_local void *refused;
	int result;

	if (advice != MADV_COLLAPSE || !size)
		return madvise(addr, size, advice);
	if (addr != refused && atomic_fetch_add_explicit(&collapses, 1, memory_order_relaxed) >=
				       peek(collapses_allowed)) {
		errno = ENOMEM;
		return -1;
	}
	result = madvise(addr, size, advice);
	refused = result && errno == EINVAL ? addr : NULL;
	return result;
}
#define madvise(addr, size, advice) madvise_answer(addr, size, advice)

static int wrap_openat(int folder, const char *path, int flags, mode_t mode)
{
	if ((flags & O_TMPFILE) != O_TMPFILE || !peek(tmpfile_refused))
		return openat(folder, path, flags, mode);
	errno = EOPNOTSUPP;
	return -1;
}

static int wrap_getpagesize(void)
{
	return peek(page_size_faked) ?: getpagesize();
}

static void call_enter(struct call *call)
{
	uint64_t inside = atomic_fetch_add_explicit(&call->inside, 1, memory_order_relaxed) + 1;

	if (inside > peek(call->peak))
		atomic_store_explicit(&call->peak, inside, memory_order_relaxed);
}

#define CALL_WRAPPER(name, type, failure, parameters, arguments)                                \
	static type wrap_##name parameters                                                      \
	{                                                                                       \
		type result;                                                                    \
                                                                                                \
		call_enter(&calls[CALL_##name]);                                                \
		result = call_fails(CALL_##name) ? failure : name arguments;                    \
		atomic_fetch_sub_explicit(&calls[CALL_##name].inside, 1, memory_order_relaxed); \
		return result;                                                                  \
	}
CALLS(CALL_WRAPPER)

/* The library makes its NUMA calls without libnuma. */
static long wrap_syscall(long number, long a, long b, long c, long d, long e, long f)
{
	if (number == SYS_mbind)
		return wrap_mbind((void *)a, b, (int)c, (void *)d, e, f);
	if (number == SYS_get_mempolicy)
		return wrap_get_mempolicy((void *)a, (void *)b, c, (void *)d, e);
	return syscall(number, a, b, c, d, e, f);
}

#define CALL_ENTRY(name, ...) { #name, wrap_##name },
static const struct {
	const char *name;
	void *wrapper;
} entries[] = { CALLS(CALL_ENTRY) CALL_ENTRY(syscall) CALL_ENTRY(openat) CALL_ENTRY(getpagesize) };

static int entry_find(const char *name)
{
	for (int id = 0; id < (int)ARRAY_SIZE(entries); id++)
		if (!strcmp(entries[id].name, name))
			return id;
	return -1;
}

static struct call *call_named(const char *name)
{
	int id = name ? entry_find(name) : CALL_ANY;

	require(id >= 0, "%s is not intercepted", name);
	return &calls[id];
}

static uintptr_t dynamic_value(const struct link_map *library, long tag)
{
	for (const Elf64_Dyn *item = library->l_ld; item->d_tag != DT_NULL; item++)
		if (item->d_tag == tag)
			return item->d_un.d_val;
	test_fail(__FILE__, __LINE__, "%s has no dynamic tag %ld", library->l_name, tag);
}

static void imports_redirect(const struct link_map *library)
{
	const Elf64_Rela *imports = (void *)dynamic_value(library, DT_JMPREL);
	const Elf64_Sym *symbols = (void *)dynamic_value(library, DT_SYMTAB);
	const char *names = (void *)dynamic_value(library, DT_STRTAB);
	size_t count = dynamic_value(library, DT_PLTRELSZ) / sizeof(*imports);

	for (size_t i = 0; i < count; i++) {
		int id = entry_find(names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name);
		uintptr_t slot = library->l_addr + imports[i].r_offset;

		if (id < 0)
			continue;
		assert_that(!mprotect((void *)round_down(slot, getpagesize()), getpagesize(),
				      PROT_READ | PROT_WRITE));
		*(void **)slot = entries[id].wrapper;
	}
}

static void library_intercept(void)
{
	for (const struct link_map *map = _r_debug.r_map; map; map = map->l_next) {
		if (strstr(map->l_name, "libpinned.so")) {
			imports_redirect(map);
			return;
		}
	}
	test_fail(__FILE__, __LINE__, "libpinned.so is not loaded");
}

void syscalls_reset(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, library_intercept);
	for (int id = 0; id <= CALL_ANY; id++) {
		calls[id].last = 0;
		calls[id].count = 0;
		calls[id].peak = 0;
	}
	failures = 0;
	forgotten_advice = 0;
	residence_faked = false;
	tmpfile_refused = false;
	page_size_faked = 0;
	collapses = 0;
	collapses_allowed = UINT64_MAX;
}

const char *syscall_name(unsigned int index)
{
	return index < CALL_ANY ? entries[index].name : NULL;
}

uint64_t syscall_count(const char *name)
{
	return call_named(name)->count;
}

uint64_t syscalls_failed(void)
{
	return failures;
}

uint64_t syscall_peak_threads(const char *name)
{
	return call_named(name)->peak;
}

static void call_arm(struct call *call, unsigned int nth, uint64_t times, int error)
{
	call->last = 0;
	call->error = error;
	call->first = call->count + nth;
	call->last = nth ? call->first + times - 1 : 0;
}

void syscall_fail(const char *name, unsigned int nth, int error)
{
	call_arm(call_named(name), nth, 1, error);
}

void syscall_fail_from(const char *name, unsigned int nth, int error)
{
	call_arm(call_named(name), nth, INT64_MAX, error);
}

void syscall_forget_advice(int advice)
{
	forgotten_advice |= (uint64_t)1 << advice;
}

void syscall_fake_residence(void)
{
	residence_faked = true;
}

void syscall_refuse_tmpfile(void)
{
	tmpfile_refused = true;
}

void syscall_fake_page_size(int size)
{
	page_size_faked = size;
}

void syscall_limit_collapses(uint64_t count)
{
	collapses_allowed = count;
}

uint64_t syscall_collapses(void)
{
	return collapses;
}
