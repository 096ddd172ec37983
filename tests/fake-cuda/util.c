// SPDX-License-Identifier: MIT
/* Allocation, address trees, handles and raw mappings. */
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"

/* A failure injected into malloc() is meant for the library, so ask again. */
#define ALLOC_TRIES 3

static void *handles[HANDLE_KINDS];

void die(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	fputs("fake cuda: ", stderr);
	vfprintf(stderr, format, args);
	fputc('\n', stderr);
	va_end(args);
	abort();
}

void *zalloc(size_t size)
{
	for (int i = 0; i < ALLOC_TRIES; i++) {
		void *ptr = calloc(1, size);

		if (ptr)
			return ptr;
	}
	die("out of memory");
}

uint64_t clock_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

static void tree_insert(void **tree, void *key, int (*compare)(const void *, const void *))
{
	for (int i = 0; i < ALLOC_TRIES; i++)
		if (tsearch(key, tree, compare))
			return;
	die("out of memory");
}

bool span_overlaps(struct span a, struct span b)
{
	return a.size && b.size && a.start < b.start + b.size && b.start < a.start + a.size;
}

static int span_compare(const void *left, const void *right)
{
	const struct span *a = left, *b = right;

	if (span_overlaps(*a, *b))
		return 0;
	return a->start < b->start ? -1 : 1;
}

void *span_find(void *const *tree, uintptr_t start, size_t size)
{
	struct span key = { start, size };
	void **node = tfind(&key, tree, span_compare);

	return node ? *node : NULL;
}

void span_insert(void **tree, struct span *span)
{
	tree_insert(tree, span, span_compare);
}

void span_remove(void **tree, struct span *span)
{
	tdelete(span, tree, span_compare);
}

static int handle_compare(const void *a, const void *b)
{
	return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

void *handle_new(enum handle_kind kind, size_t size)
{
	void *handle = zalloc(size);

	tree_insert(&handles[kind], handle, handle_compare);
	return handle;
}

CUresult handle_check(enum handle_kind kind, const void *handle)
{
	static const char *const names[] = { "event", "graph", "executable graph", "user object",
					     "memory handle" };

	if (handle && tfind(handle, &handles[kind], handle_compare))
		return CUDA_SUCCESS;
	violation(FAKE_CUDA_BAD_HANDLE, "%p is no live %s", handle, names[kind]);
	return kind == HANDLE_EVENT ? CUDA_ERROR_INVALID_HANDLE : CUDA_ERROR_INVALID_VALUE;
}

void handle_forget(enum handle_kind kind, const void *handle)
{
	tdelete(handle, &handles[kind], handle_compare);
}

uintptr_t os_map(uintptr_t addr, size_t size, int prot, int flags)
{
	long mapped = syscall(SYS_mmap, addr, size, (long)prot,
			      (long)(flags | MAP_ANONYMOUS | MAP_NORESERVE), -1L, 0L);

	return mapped == -1 ? 0 : mapped;
}

void os_unmap(uintptr_t addr, size_t size)
{
	if (size)
		syscall(SYS_munmap, addr, size);
}

/* @size is a whole number of pages. */
uintptr_t os_reserve(uintptr_t hint, size_t size, size_t align)
{
	uintptr_t raw, start;

	if (size > SIZE_MAX / 2)
		return 0;
	raw = os_map(hint, size, PROT_NONE, MAP_PRIVATE);
	if (raw % align == 0)
		return raw;
	os_unmap(raw, size);
	raw = os_map(0, size + align, PROT_NONE, MAP_PRIVATE);
	if (!raw)
		return 0;
	start = (raw + align - 1) / align * align;
	os_unmap(raw, start - raw);
	os_unmap(start + size, raw + align - start);
	return start;
}
