/* SPDX-License-Identifier: MIT */
/* The kernel module's state, as `status` and `reserve` read and show it. */
#ifndef PINNED_CLI_MODULE_H
#define PINNED_CLI_MODULE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "json.h"

#define MODULE_SYSFS "/sys/kernel/pinned"
#define MODULE_MAX_NODES 1024
#define MODULE_ABSENT "the pinned module is not loaded; as root, run 'modprobe pinned'"

enum module_count {
	MODULE_RESERVED,
	MODULE_TARGET,
	MODULE_FREE,
	MODULE_LEASED,
	MODULE_DIRTY,
	MODULE_COUNTS,
};

/* The names of the sysfs files, which are also JSON keys and metrics. */
extern const char *const module_count_names[MODULE_COUNTS];

struct module_node {
	int id;
	uint64_t bytes[MODULE_COUNTS];
};

struct module_nodes {
	size_t count; /* 0 if the module is not loaded */
	struct module_node at[MODULE_MAX_NODES];
};

/* False if the module has no such node. */
bool module_node_read(int id, struct module_node *node);
void module_nodes_read(struct module_nodes *nodes);

void module_nodes_print(const struct module_nodes *nodes);
void module_nodes_json(struct json *json, const struct module_nodes *nodes);

#endif
