// SPDX-License-Identifier: MIT
#include "cli.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "base/util.h"
#include "pinned.h"

#define PROGRESS_WIDTH 20
#define PROGRESS_PERIOD_NS (100 * NS_PER_MS)

bool cli_json;

static bool progress_shown;

void cli_progress(const char *label, uint64_t done, uint64_t total)
{
	static const char bar[] = "####################                    ";
	static uint64_t drawn_ns;
	double share = total ? (double)MIN(done, total) / (double)total : 0;
	uint64_t now = clock_ns();

	if (progress_shown && now - drawn_ns < PROGRESS_PERIOD_NS)
		return;
	if (!isatty(STDERR_FILENO))
		return;
	fprintf(stderr, "\r\033[K[%.*s] %3.0f%% %.50s", PROGRESS_WIDTH,
		bar + PROGRESS_WIDTH - (int)(share * PROGRESS_WIDTH), share * 100, label);
	progress_shown = true;
	drawn_ns = now;
}

void cli_progress_end(void)
{
	if (progress_shown)
		fputs("\r\033[K", stderr);
	progress_shown = false;
}

/* Messages quote files and arguments, whose control characters must not reach the terminal. */
__attribute__((format(printf, 1, 0))) static void message_print(const char *format, va_list args)
{
	char text[2048];

	vsnprintf(text, sizeof(text), format, args);
	for (char *c = text; *c; c++) {
		if (iscntrl((unsigned char)*c))
			*c = '?';
	}
	cli_progress_end();
	fprintf(stderr, "pinned: %s\n", text);
}

void cli_note(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	message_print(format, args);
	va_end(args);
}

int cli_fail(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	message_print(format, args);
	va_end(args);
	return CLI_FAILED;
}

int cli_usage(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	message_print(format, args);
	va_end(args);
	fputs("Try 'pinned --help' or 'pinned COMMAND --help'.\n", stderr);
	return CLI_USAGE;
}

int cli_fail_library(void)
{
	return cli_fail("%s", pinned_last_error());
}

static int option_refuse(const char *word)
{
	if (strncmp(word, "--", 2) != 0)
		return cli_usage("unknown option '-%c'", optopt);
	if (optopt && strchr(word, '='))
		return cli_usage("'%s': this option takes no value", word);
	return cli_usage("unknown option '%s'", word);
}

int cli_option(int argc, char **argv, const struct option *options, const char *help)
{
	for (;;) {
		int option = getopt_long(argc, argv, ":h", options, NULL);

		switch (option) {
		case 'j':
			cli_json = true;
			break;
		case 'h':
			fputs(help, stdout);
			exit(CLI_OK);
		case ':':
			exit(cli_usage("'%s' needs a value", argv[optind - 1]));
		case '?':
			exit(option_refuse(argv[optind - 1]));
		default:
			return option;
		}
	}
}

size_t cli_size(const char *what, const char *text)
{
	size_t size;

	if (size_parse(text, &size))
		exit(cli_usage("%s: %s", what, pinned_last_error()));
	return size;
}

long cli_integer(const char *what, const char *text, long min, long max)
{
	char *end;
	long value;

	errno = 0;
	value = strtol(text, &end, 10);
	if (errno || end == text || end[strspn(end, " \t")] || value < min || value > max)
		exit(cli_usage("%s: '%s' is not a whole number from %ld to %ld", what, text, min,
			       max));
	return value;
}
