// SPDX-License-Identifier: MIT
/*
 * No JSON library is used because `pip install` builds this command, `doctor --json` included,
 * on hosts that have only a C compiler and make.
 */
#include "json.h"

#include <inttypes.h>
#include <math.h>

#include "base/utf8.h"

/* The output is plain ASCII, so it survives any locale and terminal. */
static void text_write(FILE *out, const char *text)
{
	fputc('"', out);
	while (*text) {
		uint32_t code = utf8_next(&text);

		if (code == '"' || code == '\\')
			fprintf(out, "\\%c", (int)code);
		else if (code >= ' ' && code <= '~')
			fputc((int)code, out);
		else if (code <= 0xffff)
			fprintf(out, "\\u%04x", code);
		else
			fprintf(out, "\\u%04x\\u%04x", 0xd800 + ((code - 0x10000) >> 10),
				0xdc00 + (code & 0x3ff));
	}
	fputc('"', out);
}

static void member_start(struct json *json, const char *key)
{
	fprintf(json->out, "%s\n%*s", json->empty ? "" : ",", 2 * (int)json->depth, "");
	json->empty = false;
	if (!key)
		return;
	text_write(json->out, key);
	fputs(": ", json->out);
}

static void level_open(struct json *json, bool array)
{
	fputc(array ? '[' : '{', json->out);
	json->arrays = json->arrays << 1 | array;
	json->depth++;
	json->empty = true;
}

void json_begin(struct json *json, FILE *out)
{
	*json = (struct json){ .out = out };
	level_open(json, false);
}

void json_end(struct json *json)
{
	while (json->depth)
		json_close(json);
	fputc('\n', json->out);
}

void json_object(struct json *json, const char *key)
{
	member_start(json, key);
	level_open(json, false);
}

void json_array(struct json *json, const char *key)
{
	member_start(json, key);
	level_open(json, true);
}

void json_close(struct json *json)
{
	json->depth--;
	if (!json->empty)
		fprintf(json->out, "\n%*s", 2 * (int)json->depth, "");
	fputc(json->arrays & 1 ? ']' : '}', json->out);
	json->arrays >>= 1;
	json->empty = false;
}

void json_string(struct json *json, const char *key, const char *value)
{
	member_start(json, key);
	if (value)
		text_write(json->out, value);
	else
		fputs("null", json->out);
}

void json_uint(struct json *json, const char *key, uint64_t value)
{
	member_start(json, key);
	fprintf(json->out, "%" PRIu64, value);
}

void json_int(struct json *json, const char *key, int64_t value)
{
	member_start(json, key);
	fprintf(json->out, "%" PRId64, value);
}

void json_bool(struct json *json, const char *key, bool value)
{
	member_start(json, key);
	fputs(value ? "true" : "false", json->out);
}

void json_null(struct json *json, const char *key)
{
	json_string(json, key, NULL);
}

void json_double(struct json *json, const char *key, double value)
{
	member_start(json, key);
	if (isfinite(value))
		fprintf(json->out, "%.9g", value);
	else
		fputs("null", json->out);
}
