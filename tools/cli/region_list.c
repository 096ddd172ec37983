// SPDX-License-Identifier: MIT
#include "region_list.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/size.h"

struct reading {
	struct region_list *list;
	const char *only;
	struct wish wish; /* with a size of 0, so that opening creates nothing */
	int err;
};

/* Reads the region's header, unless its name has gone to another file since it was listed. */
static void row_open(struct region_row *row, const struct wish *wish)
{
	struct header *header = NULL;
	struct store store;
	struct stat st;
	bool created;

	store_init(&store, STORE_SHMEM);
	row->opened = !name_open(row->entry.name, wish, &store, &created) &&
		      !fstat(store.fd, &st) && store.kind == row->entry.kind &&
		      st.st_ino == row->entry.inode &&
		      !header_map(&store, row->entry.name, &row->layout, &header);
	if (row->opened) {
		row->size = row->layout.size;
		label_read(header, row->label);
	}
	header_unmap(header, &store);
	store_destroy(&store);
}

static void row_add(const struct home_entry *entry, void *arg)
{
	struct reading *reading = arg;
	struct region_list *list = reading->list;
	size_t header = entry->kind == STORE_SHMEM ? SMALL_PAGE : store_grain(entry->kind);
	struct region_row *row;

	if (name_check(entry->name) || (reading->only && strcmp(reading->only, entry->name) != 0))
		return;
	row = reallocarray(list->rows, list->count + 1, sizeof(*row));
	if (!row) {
		reading->err = -ENOMEM;
		return;
	}
	list->rows = row;
	row += list->count++;
	*row = (struct region_row){
		.entry = *entry,
		.size = sub_or_zero(entry->file_bytes, store_grain(entry->kind)),
	};
	row_open(row, &reading->wish);
	row->resident = MIN(sub_or_zero(entry->held_bytes, header), row->size);
}

static int row_compare(const void *left, const void *right)
{
	const struct region_row *a = left, *b = right;

	return strcmp(a->entry.name, b->entry.name) ?:
		       (a->entry.scope > b->entry.scope) - (a->entry.scope < b->entry.scope);
}

int region_list_read(struct region_list *list, const char *only)
{
	struct reading reading = { .list = list, .only = only };
	int err = settings_load(&reading.wish.settings, NULL);

	*list = (struct region_list){ 0 };
	err = err ?: names_list(&reading.wish.settings, row_add, &reading);
	if (list->count)
		qsort(list->rows, list->count, sizeof(*list->rows), row_compare);
	return reading.err ? error_no_memory() : err;
}

const char *region_home(const struct region_row *row)
{
	return row->entry.kind == STORE_KMOD  ? "kmod" :
	       row->entry.kind == STORE_SHMEM ? "tmpfs" :
						"hugetlbfs";
}

static void row_print(const struct region_row *row)
{
	const struct passwd *user = getpwuid(row->entry.uid);
	char uid[16], node[16] = "-", home[32];

	snprintf(home, sizeof(home), row->entry.scope ? "%s:%u" : "%s", region_home(row),
		 row->entry.scope);
	snprintf(uid, sizeof(uid), "%u", row->entry.uid);
	if (row->opened && row->layout.node == HEADER_NODE_INTERLEAVE)
		snprintf(node, sizeof(node), "all");
	else if (row->opened && row->layout.node >= 0)
		snprintf(node, sizeof(node), "%d", row->layout.node);
	printf("%-16s %-12s %04o %11s %11s %4s %-9s %s\n", row->entry.name,
	       user ? user->pw_name : uid, row->entry.mode, SIZE_TEXT(row->size),
	       SIZE_TEXT(row->resident), node, home, row->label[0] ? row->label : "-");
}

void region_list_print(const struct region_list *list)
{
	printf("%-16s %-12s %4s %11s %11s %4s %-9s %s\n", "REGION", "USER", "MODE", "SIZE",
	       "RESIDENT", "NODE", "HOME", "LABEL");
	for (size_t i = 0; i < list->count; i++)
		row_print(&list->rows[i]);
}

static void uint_or_null(struct json *json, const char *key, bool known, uint64_t value)
{
	if (known)
		json_uint(json, key, value);
	else
		json_null(json, key);
}

static void row_json(struct json *json, const struct region_row *row)
{
	const struct passwd *user = getpwuid(row->entry.uid);
	const struct layout *layout = &row->layout;
	char mode[8];

	snprintf(mode, sizeof(mode), "%04o", row->entry.mode);
	json_object(json, NULL);
	json_string(json, "name", row->entry.name);
	json_string(json, "home", region_home(row));
	json_uint(json, "scope", row->entry.scope);
	json_uint(json, "uid", row->entry.uid);
	json_string(json, "user", user ? user->pw_name : NULL);
	json_uint(json, "gid", row->entry.gid);
	json_string(json, "mode", mode);
	json_uint(json, "size_bytes", row->size);
	json_uint(json, "resident_bytes", row->resident);
	uint_or_null(json, "record_bytes", row->opened && layout->record, layout->record);
	uint_or_null(json, "node", row->opened && layout->node >= 0, (uint64_t)layout->node);
	if (row->opened)
		json_bool(json, "interleaved", layout->node == HEADER_NODE_INTERLEAVE);
	else
		json_null(json, "interleaved");
	json_string(json, "label", row->label[0] ? row->label : NULL);
	json_close(json);
}

void region_list_json(struct json *json, const struct region_list *list)
{
	json_array(json, "regions");
	for (size_t i = 0; i < list->count; i++)
		row_json(json, &list->rows[i]);
	json_close(json);
}
