/* SPDX-License-Identifier: MIT */
/* The thread's last error, and the log. */
#ifndef PINNED_BASE_ERROR_H
#define PINNED_BASE_ERROR_H

#include <errno.h>

#include "pinned.h"

#define ERROR_MAX 512

/* Sets pinned_last_error() to a text that is shorter than ERROR_MAX. */
void error_put(const char *text);

/* Sets pinned_last_error(), which may itself be one of the arguments. */
void error_format(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* error_set(ENOMEM, "...") sets pinned_last_error() and yields -ENOMEM. */
#define error_set(code, ...) (error_format(__VA_ARGS__), -(code))

/* For a failed malloc(). */
#define error_no_memory() error_set(ENOMEM, "the process is out of ordinary memory")

#define error_null(what) error_set(EINVAL, "%s is NULL", what)

/* Sets "@what failed: <errno's text>" and returns -errno. */
int error_errno(const char *what);

struct error_saved {
	char text[ERROR_MAX];
};

void error_save(struct error_saved *saved);
int error_restore_if_ok(const struct error_saved *saved, int err);

/*
 * Yields @call's result. If the call succeeds, pinned_last_error() is put back as it was, since the
 * call may have met failures and recovered from them.
 */
#define ERROR_IF_FAILED(call)                       \
	({                                          \
		struct error_saved saved_;          \
		error_save(&saved_);                \
		error_restore_if_ok(&saved_, call); \
	})

/* Runs the user's callback, so no lock may be held. By default a warning is printed once. */
void log_message(enum pinned_log_level level, const char *message);

#endif
