/* SPDX-License-Identifier: MIT */
/* What the commands of `pinned` share: options, messages and progress. */
#ifndef PINNED_CLI_H
#define PINNED_CLI_H

#include <getopt.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum cli_exit {
	CLI_OK = 0,
	CLI_FAILED = 1,
	CLI_USAGE = 2,
};

/* The subcommands. argv[0] is the subcommand's name, and the result is an enum cli_exit. */
int cmd_bench(int argc, char **argv);
int cmd_doctor(int argc, char **argv);
int cmd_load(int argc, char **argv);
int cmd_region(int argc, char **argv);
int cmd_replay(int argc, char **argv);
int cmd_reserve(int argc, char **argv);
int cmd_run(int argc, char **argv);
int cmd_status(int argc, char **argv);

/* Set by --json. Standard output then holds one JSON object and nothing else. */
extern bool cli_json;

/* Ends every table of options, and adds --json and --help. Their letters are taken. */
/* clang-format off */
#define CLI_OPTIONS_END \
	{ "help", no_argument, NULL, 'h' }, { "json", no_argument, NULL, 'j' }, { 0 }
/* clang-format on */

/*
 * getopt_long() that takes care of --json, and exits after printing @help for
 * --help or after a bad option. At -1 the operands start at argv[optind].
 */
int cli_option(int argc, char **argv, const struct option *options, const char *help);

/* These parse @text, the value of the option @what (such as "--size"), or exit with CLI_USAGE. */
size_t cli_size(const char *what, const char *text);
long cli_integer(const char *what, const char *text, long min, long max);

/* These print "pinned: ..." on standard error; the last two return their exit status. */
void cli_note(const char *format, ...) __attribute__((format(printf, 1, 2)));
int cli_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
int cli_usage(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* cli_fail() with pinned_last_error(). */
int cli_fail_library(void);

/* Shows a progress line if standard error is a terminal, at most ten times a second. */
void cli_progress(const char *label, uint64_t done, uint64_t total);

/* Erases that line. Call it before printing results. */
void cli_progress_end(void);

#endif
