/* SPDX-License-Identifier: MIT */
/* The named regions, as `region` and `status` read and show them. */
#ifndef PINNED_CLI_REGION_LIST_H
#define PINNED_CLI_REGION_LIST_H

#include "json.h"
#include "shared/names.h"

struct region_row {
	struct home_entry entry;
	uint64_t size, resident;

	bool opened; /* the caller may use the region, so what follows is known */
	struct layout layout;
	char label[PINNED_LABEL_MAX + 1];
};

struct region_list {
	struct region_row *rows; /* by name; the caller frees them */
	size_t count;
};

/* Those that PINNED_CONF leads to; with @only, just those of that name. Sets the last error. */
int region_list_read(struct region_list *list, const char *only);

void region_list_print(const struct region_list *list);
void region_list_json(struct json *json, const struct region_list *list);

/* "kmod", "tmpfs" or "hugetlbfs". */
const char *region_home(const struct region_row *row);

#endif
