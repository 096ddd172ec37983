// SPDX-License-Identifier: MIT
/* `pinned region`: lists, makes and removes named regions. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "cli.h"
#include "region_list.h"

#define PROGRESS_MS 100

static const char help[] =
	"Usage: pinned region list\n"
	"       pinned region create NAME SIZE [OPTION]...\n"
	"       pinned region remove NAME [--scope UID]\n"
	"Manage named regions: pinned memory that keeps its contents until it is removed.\n\n"
	"  --record SIZE  create: the size of a record, for programs that give none\n"
	"  --mode MODE    create: 600, or 660 to admit your group\n"
	"  --node N       create: put it on this NUMA node\n"
	"  --interleave   create: spread it over the NUMA nodes\n"
	"  --scope UID    remove: a container's region, listed with the home kmod:UID\n"
	"  --json         print the result as one JSON object\n\n"
	"A region that exists with that size is left as it is. The setting region_dir in\n"
	"PINNED_CONF says where regions are kept.\n";

struct request {
	struct pinned_shared_opts opts;
	long node, scope; /* -1 unless given */
	bool for_create; /* an option that only `create` takes was given */
};

/* @created is NULL for a plain list. */
static int regions_show(const char *only, const bool *created)
{
	struct region_list list;
	struct json json;
	int err = region_list_read(&list, only);

	if (err) {
		cli_fail_library();
	} else if (cli_json) {
		json_begin(&json, stdout);
		if (created)
			json_bool(&json, "created", *created);
		region_list_json(&json, &list);
		json_end(&json);
	} else if (list.count) {
		region_list_print(&list);
	} else {
		puts("No regions.");
	}
	free(list.rows);
	return err ? CLI_FAILED : CLI_OK;
}

static void log_drop(enum pinned_log_level level, const char *message, void *arg)
{
}

/*
 * Prints the pool's fallbacks. A failure to lock is left out, since this process is about to end.
 */
static void fallbacks_print(struct pinned_pool *pool)
{
	for (int bit = 0; bit < FALLBACK_KINDS; bit++) {
		const char *reason = pinned_fallback_reason(pool, 1U << bit);

		if (reason && 1U << bit != PINNED_FALLBACK_LOCK)
			cli_note("%s", reason);
	}
}

static int region_populate(struct pinned_pool *pool, const char *name, size_t size,
			   const struct pinned_shared_opts *opts, bool *created)
{
	struct pinned_shared_info info = { .size = sizeof(info) };
	struct pinned_shared *shared;
	int err = pinned_shared_open(pool, name, size, opts, &shared);

	if (err)
		return err;
	do {
		pinned_shared_query(shared, &info);
		cli_progress("creating", info.ready_bytes, size);
		err = pinned_shared_wait(shared, 0, size, PROGRESS_MS);
	} while (err == -ETIMEDOUT);
	cli_progress_end();
	*created = info.created;
	return pinned_shared_close(shared) ?: err;
}

static int region_create(const char *name, const char *size_text, const struct request *request)
{
	size_t size = cli_size("SIZE", size_text);
	char settings[64] = "cuda:off";
	struct pinned_host_opts opts = { .size = sizeof(opts), .settings = settings };
	struct pinned_pool *pool;
	bool created = false;
	int err;

	/* Catch "200" typed for "200G": the program that opens the region would refuse its size. */
	if (size < SMALL_PAGE)
		return cli_usage("'%s' is less than one page: add a unit, as in 4G", size_text);
	if (request->node >= 0 && (request->opts.flags & PINNED_INTERLEAVE))
		return cli_usage("choose one of --node and --interleave");
	if (request->node >= 0)
		snprintf(settings, sizeof(settings), "cuda:off,node:%ld", request->node);
	pinned_set_log(log_drop, NULL);
	if (pinned_host_pool_create(&opts, &pool))
		return cli_fail_library();
	err = region_populate(pool, name, size, &request->opts, &created);
	fallbacks_print(pool);
	if (err)
		cli_fail_library();
	else if (!created)
		cli_note("region \"%s\" exists already, and is left as it is", name);
	pinned_pool_destroy(pool);
	return err ? CLI_FAILED : regions_show(name, &created);
}

static int region_remove(const char *name, const struct request *request)
{
	struct settings settings;
	struct json json;
	int err;

	if (request->scope >= 0)
		err = name_check(name) ?: module_unlink_in_scope((uid_t)request->scope, name);
	else
		err = settings_load(&settings, NULL) ?: name_unlink(&settings, name);
	if (err)
		return cli_fail_library();
	if (cli_json) {
		json_begin(&json, stdout);
		json_string(&json, "removed", name);
		json_end(&json);
	}
	return CLI_OK;
}

static void option_apply(struct request *request, int option)
{
	long digits;

	request->for_create |= option != 's';
	switch (option) {
	case 'r':
		request->opts.record_bytes = cli_size("--record", optarg);
		break;
	case 'm':
		digits = cli_integer("--mode", optarg, 0, 7777);
		if (digits != 600 && digits != 660)
			exit(cli_usage("--mode: '%s' is neither 600 nor 660", optarg));
		request->opts.mode = digits == 600 ? 0600 : 0660;
		break;
	case 'n':
		request->node = cli_integer("--node", optarg, 0, SETTINGS_NODES_MAX - 1);
		break;
	case 's':
		request->scope = cli_integer("--scope", optarg, 0, UINT32_MAX - 1);
		break;
	default:
		request->opts.flags |= PINNED_INTERLEAVE;
	}
}

int cmd_region(int argc, char **argv)
{
	static const struct option options[] = {
		{ "record", required_argument, NULL, 'r' },
		{ "mode", required_argument, NULL, 'm' },
		{ "node", required_argument, NULL, 'n' },
		{ "interleave", no_argument, NULL, 'i' },
		{ "scope", required_argument, NULL, 's' },
		CLI_OPTIONS_END,
	};
	struct request request = {
		.opts = { .size = sizeof(request.opts), .flags = PINNED_BACKGROUND },
		.node = -1,
		.scope = -1,
	};
	const char *action;
	int option, operands;

	while ((option = cli_option(argc, argv, options, help)) != -1)
		option_apply(&request, option);
	action = optind < argc ? argv[optind] : "";
	operands = argc - optind - 1;

	if (!strcasecmp(action, "create") && operands == 2 && request.scope < 0)
		return region_create(argv[optind + 1], argv[optind + 2], &request);
	if (!strcasecmp(action, "list") && !operands && !request.for_create && request.scope < 0)
		return regions_show(NULL, NULL);
	if (!strcasecmp(action, "remove") && operands == 1 && !request.for_create)
		return region_remove(argv[optind + 1], &request);
	return cli_usage("region takes 'list', 'create NAME SIZE [OPTION]...' or 'remove NAME'");
}
