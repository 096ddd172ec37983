/* SPDX-License-Identifier: MIT */
/* The named regions, as `region` and `status` read and show them. */
#ifndef PINNED_CLI_REGION_LIST_H
#define PINNED_CLI_REGION_LIST_H

#include "json.h"
#include "shared/names.h"

struct region_row {
	struct home_entry entry;
	uint64_t size, resident;

	bool opened; /* this user may open the region, so the next two are known */
	struct layout layout;
	char label[PINNED_LABEL_MAX + 1];
};

struct region_list {
	struct region_row *rows; /* sorted by name; the caller frees them */
	size_t count;
};

/*
 * Lists the regions in the places that PINNED_CONF selects, or only those called @only if that is
 * not NULL. Errors go to pinned_last_error().
 */
int region_list_read(struct region_list *list, const char *only);

void region_list_print(const struct region_list *list);
void region_list_json(struct json *json, const struct region_list *list);

/* "kmod", "tmpfs" or "hugetlbfs". */
const char *region_home(const struct region_row *row);

#endif
