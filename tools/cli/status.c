// SPDX-License-Identifier: MIT
/* `pinned status`: the kernel module's reserve, by node and by owner, and the named regions. */
#include <errno.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "cli.h"
#include "module.h"
#include "region_list.h"
#include "sys/sysfile.h"

#define OWNERS_PATH "/proc/driver/pinned"

static const char help[] =
	"Usage: pinned status [--json | --prometheus]\n"
	"Show the kernel module's reserve on each NUMA node, who holds it, and the named regions.\n\n"
	"  --json        print the result as one JSON object\n"
	"  --prometheus  print metrics in Prometheus's text format\n\n"
	"DIRTY memory has been given back and is not zeroed yet. That includes PINNED memory,\n"
	"which a driver or I/O still refers to.\n";

/* What one process, or after owners_merge() one user, holds on one node. */
struct owner {
	unsigned int uid;
	int pid; /* 0: it has exited, or is in another namespace */
	int node;
	uint64_t leased, pinned;
};

struct status {
	struct module_nodes nodes;
	bool has_quota;
	uint64_t quota;
	struct owner *owners;
	size_t owner_count;
	struct region_list regions;
};

static int owner_compare(const void *left, const void *right)
{
	const struct owner *a = left, *b = right;

	if (a->uid != b->uid)
		return a->uid < b->uid ? -1 : 1;
	return a->pid != b->pid ? a->pid - b->pid : a->node - b->node;
}

/* Sorts, and adds up the rows of the same user, process and node. */
static void owners_merge(struct status *status)
{
	struct owner *owners = status->owners;
	size_t last = 0;

	if (!status->owner_count)
		return;
	qsort(owners, status->owner_count, sizeof(*owners), owner_compare);
	for (size_t i = 1; i < status->owner_count; i++) {
		if (owner_compare(&owners[last], &owners[i])) {
			owners[++last] = owners[i];
		} else {
			owners[last].leased += owners[i].leased;
			owners[last].pinned += owners[i].pinned;
		}
	}
	status->owner_count = last + 1;
}

static int owners_parse(struct status *status, FILE *in)
{
	size_t capacity = 0;
	struct owner row;
	char line[256];

	while (fgets(line, sizeof(line), in)) {
		if (sscanf(line, "%*u %u %d %d %" SCNu64 " %" SCNu64, &row.uid, &row.pid, &row.node,
			   &row.leased, &row.pinned) != 5)
			continue;
		if (status->owner_count == capacity) {
			struct owner *grown;

			capacity = 2 * capacity + 16;
			grown = reallocarray(status->owners, capacity, sizeof(row));
			if (!grown)
				return -ENOMEM;
			status->owners = grown;
		}
		status->owners[status->owner_count++] = row;
	}
	return ferror(in) ? -EIO : 0;
}

static int status_read(struct status *status)
{
	FILE *in;
	int err;

	if (region_list_read(&status->regions, NULL))
		cli_note("%s", pinned_last_error());
	module_nodes_read(&status->nodes);
	if (!status->nodes.count)
		return 0;
	status->has_quota = sysfile_number(&status->quota, MODULE_SYSFS "/user_quota_bytes");

	in = fopen(OWNERS_PATH, "re");
	if (!in)
		return -errno;
	err = owners_parse(status, in);
	fclose(in);
	owners_merge(status);
	return err;
}

/* These two return NULL if the name is unknown, and reuse their buffer. */
static const char *user_name(unsigned int uid)
{
	const struct passwd *entry = getpwuid(uid);

	return entry ? entry->pw_name : NULL;
}

static char *command_name(int pid)
{
	static char name[64];

	if (!pid || !sysfile_read(name, sizeof(name), "/proc/%d/comm", pid) || !name[0])
		return NULL;
	name[strlen(name) - 1] = '\0';
	return name;
}

static void owner_print(const struct owner *owner)
{
	const char *user = user_name(owner->uid);
	char *command = command_name(owner->pid), pid[16] = "-";

	if (user)
		printf("%-12s", user);
	else
		printf("%-12u", owner->uid);
	if (owner->pid)
		snprintf(pid, sizeof(pid), "%d", owner->pid);
	/* Any user can name a process, and root reads this on a terminal. */
	for (char *c = command; c && *c; c++) {
		if (*c < ' ' || *c > '~')
			*c = '?';
	}
	printf(" %8s %4d %11s %11s  %s\n", pid, owner->node, SIZE_TEXT(owner->leased),
	       SIZE_TEXT(owner->pinned), command ? command : "-");
}

static void reserve_print(const struct status *status)
{
	if (!status->nodes.count) {
		puts("No reserve: " MODULE_ABSENT ". Pools work without it.");
		return;
	}
	module_nodes_print(&status->nodes);
	printf("\nQuota per user: %s\n",
	       status->has_quota ? SIZE_TEXT(status->quota) : "unlimited");
	if (status->owner_count)
		printf("\n%-12s %8s %4s %11s %11s  %s\n", "USER", "PID", "NODE", "LEASED", "PINNED",
		       "COMMAND");
	for (size_t i = 0; i < status->owner_count; i++)
		owner_print(&status->owners[i]);
}

static void status_print(const struct status *status)
{
	reserve_print(status);
	if (status->regions.count) {
		putchar('\n');
		region_list_print(&status->regions);
	}
}

static void owner_json(struct json *json, const struct owner *owner)
{
	json_object(json, NULL);
	json_uint(json, "uid", owner->uid);
	json_string(json, "user", user_name(owner->uid));
	if (owner->pid)
		json_int(json, "pid", owner->pid);
	else
		json_null(json, "pid");
	json_string(json, "command", command_name(owner->pid));
	json_int(json, "node", owner->node);
	json_uint(json, "leased_bytes", owner->leased);
	json_uint(json, "pinned_bytes", owner->pinned);
	json_close(json);
}

static void status_json(const struct status *status)
{
	struct json json;

	json_begin(&json, stdout);
	json_bool(&json, "loaded", status->nodes.count);
	if (status->has_quota)
		json_uint(&json, "user_quota_bytes", status->quota);
	else
		json_null(&json, "user_quota_bytes");
	module_nodes_json(&json, &status->nodes);
	json_array(&json, "owners");
	for (size_t i = 0; i < status->owner_count; i++)
		owner_json(&json, &status->owners[i]);
	json_close(&json);
	region_list_json(&json, &status->regions);
	json_end(&json);
}

static void gauge_declare(const char *name, const char *meaning)
{
	printf("# HELP pinned_%s %s\n# TYPE pinned_%s gauge\n", name, meaning, name);
}

static void node_gauges_print(const struct module_nodes *nodes)
{
	static const char *const meanings[MODULE_COUNTS] = {
		[MODULE_RESERVED] = "Memory that the module holds.",
		[MODULE_TARGET] = "What it will hold once a shrink completes.",
		[MODULE_FREE] = "Zeroed and ready to lease.",
		[MODULE_LEASED] = "In leases.",
		[MODULE_DIRTY] = "Given back and not zeroed yet.",
	};

	for (int count = 0; count < MODULE_COUNTS; count++) {
		gauge_declare(module_count_names[count], meanings[count]);
		for (size_t i = 0; i < nodes->count; i++)
			printf("pinned_%s{node=\"%d\"} %" PRIu64 "\n", module_count_names[count],
			       nodes->at[i].id, nodes->at[i].bytes[count]);
	}
}

static void user_gauge_print(const struct status *status, bool pinned)
{
	const char *name = pinned ? "user_pinned_bytes" : "user_leased_bytes";

	gauge_declare(name,
		      pinned ? "Given back by a user and still pinned." : "In a user's leases.");
	for (size_t i = 0; i < status->owner_count; i++) {
		const struct owner *owner = &status->owners[i];

		printf("pinned_%s{uid=\"%u\",node=\"%d\"} %" PRIu64 "\n", name, owner->uid,
		       owner->node, pinned ? owner->pinned : owner->leased);
	}
}

/* A valid name needs no escaping. */
static void region_gauge_print(const struct region_list *regions, bool resident)
{
	const char *name = resident ? "region_resident_bytes" : "region_size_bytes";

	gauge_declare(name,
		      resident ? "The part of it that has memory." : "A named region's size.");
	for (const struct region_row *row = regions->rows; row < regions->rows + regions->count;
	     row++)
		printf("pinned_%s{name=\"%s\",uid=\"%u\",home=\"%s\",scope=\"%u\"} %" PRIu64 "\n",
		       name, row->entry.name, row->entry.uid, region_home(row), row->entry.scope,
		       resident ? row->resident : row->size);
}

static void status_prometheus(struct status *status)
{
	if (status->regions.count) {
		region_gauge_print(&status->regions, false);
		region_gauge_print(&status->regions, true);
	}
	gauge_declare("module_loaded", "1 if the kernel module is loaded.");
	printf("pinned_module_loaded %d\n", status->nodes.count > 0);
	if (!status->nodes.count)
		return;
	node_gauges_print(&status->nodes);
	gauge_declare("user_quota_bytes", "The most that one user may hold.");
	if (status->has_quota)
		printf("pinned_user_quota_bytes %" PRIu64 "\n", status->quota);
	else
		puts("pinned_user_quota_bytes +Inf");

	/* Add up by user, since a label for the process would make a new series for every job. */
	for (size_t i = 0; i < status->owner_count; i++)
		status->owners[i].pid = 0;
	owners_merge(status);
	user_gauge_print(status, false);
	user_gauge_print(status, true);
}

int cmd_status(int argc, char **argv)
{
	static const struct option options[] = {
		{ "prometheus", no_argument, NULL, 'p' },
		CLI_OPTIONS_END,
	};
	static struct status status;
	bool prometheus = false;
	int err;

	while (cli_option(argc, argv, options, help) != -1)
		prometheus = true;
	if (optind < argc)
		return cli_usage("unexpected argument '%s'", argv[optind]);
	if (prometheus && cli_json)
		return cli_usage("choose one of --json and --prometheus");

	err = status_read(&status);
	if (err)
		cli_fail("cannot read " OWNERS_PATH ": %s", strerror(-err));
	else if (prometheus)
		status_prometheus(&status);
	else if (cli_json)
		status_json(&status);
	else
		status_print(&status);
	free(status.owners);
	free(status.regions.rows);
	return err ? CLI_FAILED : CLI_OK;
}
