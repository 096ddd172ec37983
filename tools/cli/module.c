// SPDX-License-Identifier: MIT
#include "module.h"

#include <dirent.h>
#include <stdlib.h>

#include "base/size.h"
#include "sys/sysfile.h"

#define READ_ATTEMPTS 100

const char *const module_count_names[MODULE_COUNTS] = {
	[MODULE_RESERVED] = "reserved_bytes", [MODULE_TARGET] = "target_bytes",
	[MODULE_FREE] = "free_bytes",	      [MODULE_LEASED] = "leased_bytes",
	[MODULE_DIRTY] = "dirty_bytes",
};

/* Each count is a file of its own and may change meanwhile, so read until they add up. */
bool module_node_read(int id, struct module_node *node)
{
	uint64_t *bytes = node->bytes;

	node->id = id;
	for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++) {
		for (int i = 0; i < MODULE_COUNTS; i++) {
			if (!sysfile_number(&bytes[i], MODULE_SYSFS "/node%d/%s", id,
					    module_count_names[i]))
				return false;
		}
		if (bytes[MODULE_RESERVED] ==
		    bytes[MODULE_FREE] + bytes[MODULE_LEASED] + bytes[MODULE_DIRTY])
			break;
	}
	return true;
}

void module_nodes_read(struct module_nodes *nodes)
{
	struct dirent **entries = NULL;
	int count = scandir(MODULE_SYSFS, &entries, NULL, versionsort), id;

	nodes->count = 0;
	for (int i = 0; i < count; i++) {
		if (sscanf(entries[i]->d_name, "node%d", &id) == 1 &&
		    nodes->count < MODULE_MAX_NODES)
			nodes->count += module_node_read(id, &nodes->at[nodes->count]);
		free(entries[i]);
	}
	free(entries);
}

void module_nodes_print(const struct module_nodes *nodes)
{
	printf("%4s %11s %11s %11s %11s\n", "NODE", "RESERVED", "FREE", "LEASED", "DIRTY");
	for (size_t i = 0; i < nodes->count; i++) {
		const uint64_t *bytes = nodes->at[i].bytes;

		printf("%4d %11s %11s %11s %11s", nodes->at[i].id,
		       SIZE_TEXT(bytes[MODULE_RESERVED]), SIZE_TEXT(bytes[MODULE_FREE]),
		       SIZE_TEXT(bytes[MODULE_LEASED]), SIZE_TEXT(bytes[MODULE_DIRTY]));
		if (bytes[MODULE_TARGET] < bytes[MODULE_RESERVED])
			printf("  shrinking to %s", SIZE_TEXT(bytes[MODULE_TARGET]));
		putchar('\n');
	}
}

void module_nodes_json(struct json *json, const struct module_nodes *nodes)
{
	json_array(json, "nodes");
	for (size_t i = 0; i < nodes->count; i++) {
		json_object(json, NULL);
		json_int(json, "node", nodes->at[i].id);
		for (int count = 0; count < MODULE_COUNTS; count++)
			json_uint(json, module_count_names[count], nodes->at[i].bytes[count]);
		json_close(json);
	}
	json_close(json);
}
