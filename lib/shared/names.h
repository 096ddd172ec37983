/* SPDX-License-Identifier: MIT */
/* Finding, making and removing regions by name, in the homes that the settings allow. */
#ifndef PINNED_SHARED_NAMES_H
#define PINNED_SHARED_NAMES_H

#include "shared/header.h"
#include "shared/home.h"

int name_check(const char *name);

/*
 * Opens the region's file into @store, which must have no file yet. A missing region is created,
 * unless @wish->size is 0.
 */
int name_open(const char *name, const struct wish *wish, struct store *store, bool *created);

int name_unlink(const struct settings *settings, const char *name);

/* Calls @fn for every region, whoever owns it. Those in a folder may have invalid names. */
int names_list(const struct settings *settings, home_entry_fn fn, void *arg);

#endif
