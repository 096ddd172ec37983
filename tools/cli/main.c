// SPDX-License-Identifier: MIT
/* The `pinned` command: finds the subcommand and runs it. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "cli.h"
#include "json.h"
#include "pinned.h"

static const struct command {
	const char *name;
	int (*run)(int argc, char **argv);
	const char *summary;
} commands[] = {
	{ "run", cmd_run, "run any CUDA program with faster pinned memory" },
	{ "doctor", cmd_doctor, "check this machine and say how to get the most from it" },
	{ "bench", cmd_bench, "measure libpinned beside its peers" },
	{ "load", cmd_load, "read files through the loader and show the rate" },
	{ "replay", cmd_replay, "run an allocation log on a pool" },
	{ "region", cmd_region, "list, create and remove named regions" },
	{ "status", cmd_status, "show the kernel module's reserve, who holds it, and the regions" },
	{ "reserve", cmd_reserve, "resize the kernel module's reserve" },
};

static int help_print(void)
{
	puts("Usage: pinned [--json] COMMAND [OPTION]...\n"
	     "Speed up, check, measure and administer pinned memory for CUDA.\n\n"
	     "Commands:");
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		printf("  %-9s %s\n", commands[i].name, commands[i].summary);
	puts("\nOptions:\n"
	     "  --json     print the result as one JSON object\n"
	     "  --help     show this help or, after a command, that command's\n"
	     "  --version  show the version\n\n"
	     "Pools take their settings from PINNED_CONF, such as \"host_max:8G,node:0\".\n"
	     "Exit status: 0 on success, 1 on failure, 2 for a bad command line.");
	return CLI_OK;
}

static int version_print(void)
{
	struct json json;

	if (!cli_json) {
		printf("pinned %s\n", pinned_version());
		return CLI_OK;
	}
	json_begin(&json, stdout);
	json_string(&json, "version", pinned_version());
	json_end(&json);
	return CLI_OK;
}

static int command_run(int argc, char **argv)
{
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
		if (!strcasecmp(argv[0], commands[i].name))
			return commands[i].run(argc, argv);
	}
	return cli_usage("unknown command '%s'", argv[0]);
}

static int arguments_run(int argc, char **argv)
{
	bool help = false, version = false;
	int i;

	for (i = 1; i < argc; i++) {
		if (!strcmp(argv[i], "--json"))
			cli_json = true;
		else if (!strcmp(argv[i], "--version") || !strcmp(argv[i], "-V"))
			version = true;
		else if (!strcmp(argv[i], "--help") || !strcmp(argv[i], "-h") ||
			 !strcmp(argv[i], "help"))
			help = true;
		else if (argv[i][0] == '-')
			return cli_usage("unknown option '%s'", argv[i]);
		else
			break;
	}
	if (version)
		return version_print();
	if (help && i < argc)
		return command_run(2, (char *[]){ argv[i], "--help", NULL });
	if (help)
		return help_print();
	if (i == argc)
		return cli_usage("no command given");
	return command_run(argc - i, argv + i);
}

int main(int argc, char **argv)
{
	int status = arguments_run(argc, argv);

	cli_progress_end();
	if (fflush(stdout) || ferror(stdout))
		return cli_fail("cannot write the result: %s", strerror(errno));
	return status;
}
