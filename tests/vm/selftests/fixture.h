/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* Each test starts with RESERVE free on each node, and must leave no page behind. */
#ifndef FIXTURE_H
#define FIXTURE_H

#include <errno.h>
#include <fcntl.h>
#include <kselftest_harness.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "guest.h"

#define RESERVE (32 * MB)
#define OWNERS "/proc/driver/pinned"
#define OWNERS_HEADER "inode uid pid node leased_bytes pinned_bytes\n"

#define CASE(name) TEST_F_TIMEOUT(module, name, 600)

/* The value of an int expression in a forked child, as an exit status. */
#define in_child(expression)               \
	({                                 \
		pid_t child_ = fork();     \
		if (!child_)               \
			_exit(expression); \
		child_wait(child_);        \
	})

/* A child that evaluates an expression, which must give 0, and then stays; or -1. */
#define child_holding(expression)                                 \
	({                                                        \
		pid_t child_ = fork();                            \
		int status_;                                      \
		if (!child_)                                      \
			_exit((expression) ? 1 : raise(SIGSTOP)); \
		waitpid(child_, &status_, WUNTRACED);             \
		WIFSTOPPED(status_) ? child_ : -1;                \
	})

FIXTURE(module){};

static bool reserve_reset(void)
{
	return !text_write(QUOTA, "max") && !node_resize(0, RESERVE) && !node_resize(1, RESERVE) &&
	       eventually(node_is_idle(0, RESERVE) && node_is_idle(1, RESERVE));
}

FIXTURE_SETUP(module)
{
	ASSERT_TRUE(reserve_reset());
}

FIXTURE_TEARDOWN_PARENT(module)
{
	EXPECT_TRUE(reserve_reset());
	EXPECT_STREQ(OWNERS_HEADER, text_read(OWNERS));
}

#endif
