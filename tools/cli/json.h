/* SPDX-License-Identifier: MIT */
/* Writes one indented JSON object. Write errors are left in the stream's error flag. */
#ifndef PINNED_CLI_JSON_H
#define PINNED_CLI_JSON_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

struct json {
	FILE *out;
	unsigned int depth; /* below 64 */
	uint64_t arrays; /* a bit per level, the innermost lowest: set for an array */
	bool empty; /* the innermost level has no member yet */
};

/* Opens the outermost object; json_end() closes it and whatever is still open. */
void json_begin(struct json *json, FILE *out);
void json_end(struct json *json);

/* @key is NULL inside an array. json_close() ends the innermost object or array. */
void json_object(struct json *json, const char *key);
void json_array(struct json *json, const char *key);
void json_close(struct json *json);

/* Takes any bytes: what is not UTF-8 becomes U+FFFD, and NULL becomes null. */
void json_string(struct json *json, const char *key, const char *value);
void json_uint(struct json *json, const char *key, uint64_t value);
void json_int(struct json *json, const char *key, int64_t value);
void json_bool(struct json *json, const char *key, bool value);
void json_null(struct json *json, const char *key);

/* Infinity and NaN become null. */
void json_double(struct json *json, const char *key, double value);

#endif
