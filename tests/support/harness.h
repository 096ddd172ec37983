/* SPDX-License-Identifier: MIT */
/*
 * Runs each cmocka test in a process of its own, so that it meets a library and
 * a driver that nobody has used, and its crash, hang or leak fails it alone.
 * Assertions work on any thread.
 *
 *   TEST_FILTER=TEXT  run the tests whose "group/name" contains TEXT
 *   TEST_NO_FORK=1    stay in one process, for a debugger
 *   TEST_SMALL=1      use small sizes, for a quick run or a machine with 2 GiB
 */
#ifndef SUPPORT_HARNESS_H
#define SUPPORT_HARNESS_H

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#include "base/util.h"
#include "pinned.h"

#include <cmocka.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED true
#else
#define SANITIZED false
#endif

void group_run(const char *group, const struct CMUnitTest *tests, size_t count);
#define GROUP_RUN(group, tests) group_run(group, tests, ARRAY_SIZE(tests))

/* Prints the counts of all groups and returns main()'s status. */
int groups_finish(void);

_Noreturn void test_skip(const char *why);
_Noreturn void test_fail(const char *file, int line, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

/* @full, or a sixteenth of it with TEST_SMALL or a sanitizer's shadow memory. */
size_t scaled(size_t full);

uint64_t now_ms(void);
void sleep_ms(unsigned int ms);

/* Runs @fn on @count threads, passing each its index, and joins them. */
void threads_run(unsigned int count, void (*fn)(unsigned int index, void *arg), void *arg);

/* Runs @fn in a forked child, which must return from it. The child skips exit handlers. */
pid_t child_start(void (*fn)(void *arg), void *arg);
void child_join(pid_t child);

/* Joins a child that may fail. Returns its exit status, or 128 plus the signal that ended it. */
int child_status(pid_t child);

#define require(condition, ...) ((condition) ? (void)0 : test_fail(__FILE__, __LINE__, __VA_ARGS__))

/* Unlike assert_true(), known to the static analyzer as the end of a path. */
#define assert_that(condition) require(condition, "%s", #condition)

/* assert_cmp(a, <=, b) shows both numbers on failure. */
#define assert_cmp(a, op, b)                                                                     \
	do {                                                                                     \
		long long left_ = (long long)(a), right_ = (long long)(b);                       \
		require(left_ op right_, "%s %s %s: they are %lld and %lld", #a, #op, #b, left_, \
			right_);                                                                 \
	} while (0)

#define assert_ok(call) result_check(call, 0, NULL, #call, __FILE__, __LINE__)

/* The call gives -@code, and its message contains @text in any letter case. */
#define assert_error(call, code, text) result_check(call, -(code), text, #call, __FILE__, __LINE__)

void result_check(int result, int expected, const char *text, const char *call, const char *file,
		  int line);

/* Waits for another thread's doing. The limit only turns a hang into a message. */
#define assert_eventually(condition)                                              \
	do {                                                                      \
		for (uint64_t end_ = now_ms() + 30000; !(condition); sleep_ms(1)) \
			require(now_ms() < end_, "never true: %s", #condition);   \
	} while (0)

#endif
