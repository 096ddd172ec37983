/* SPDX-License-Identifier: MIT */
#ifndef PINNED_CLI_TRACE_FILE_H
#define PINNED_CLI_TRACE_FILE_H

#include "trace_parse.h"

/* Parses a file, which xz, gzip or zstd may have packed, or standard input for "-". */
int trace_load(const char *path, struct trace *trace);

/* What to call @path in a message or a chart. */
const char *trace_name(const char *path);

/* Whether writing to @other_path would destroy the trace at @path. */
bool trace_is_file(const char *path, const char *other_path);

#endif
