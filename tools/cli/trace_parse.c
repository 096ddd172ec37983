// SPDX-License-Identifier: MIT
#include "trace_parse.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/size.h"
#include "base/util.h"
#include "csv.h"

#define HEADER "Thread,Time,Action,Pointer,Size,Stream"
#define SEPARATORS ",;\t|"
#define DIGITS "0123456789"
#define MAX_TITLE_LINES 100
#define NO_COLUMN SIZE_MAX
#define PER_THREAD_STREAM 2

enum column {
	THREAD,
	TIME,
	ACTION,
	POINTER,
	SIZE,
	STREAM,
	COLUMNS
};

static const char *const column_names[COLUMNS] = {
	"Thread", "Time", "Action", "Pointer", "Size", "Stream",
};

enum action {
	UNKNOWN,
	ALLOCATE,
	FREE,
	FAILURE
};

struct map_entry {
	uint64_t key; /* 0: unused */
	uint32_t number; /* keys are numbered from 0 as they appear */
	uint32_t latest; /* for an address: the index of its latest event, plus one */
};

/* A hash table with open addressing. Keys are never removed. */
struct map {
	struct map_entry *entries;
	unsigned int bits;
	uint32_t count;
};

struct parser {
	struct csv csv;
	char separator; /* 0 until the layout is known */
	size_t columns[COLUMNS];
	size_t width;
	unsigned int title_lines;

	struct trace *trace;
	size_t capacity;
	uint64_t live_bytes;
	struct map addresses, streams;
};

static int memory_error(void)
{
	return error_set(ENOMEM, "the trace does not fit in memory");
}

static struct map_entry *map_probe(const struct map *map, uint64_t key)
{
	size_t mask = ((size_t)1 << map->bits) - 1;
	/* Hash twice, since once leaves clusters when addresses lie at certain strides. */
	size_t i = hash_bits(key ^ hash_bits(key, 32), map->bits);

	while (map->entries[i].key && map->entries[i].key != key)
		i = (i + 1) & mask;
	return &map->entries[i];
}

static bool map_grow(struct map *map)
{
	struct map bigger = { .bits = MAX(map->bits + 1, 8), .count = map->count };

	bigger.entries = calloc((size_t)1 << bigger.bits, sizeof(*bigger.entries));
	if (!bigger.entries)
		return false;
	for (size_t i = 0; map->entries && i < (size_t)1 << map->bits; i++) {
		if (map->entries[i].key)
			*map_probe(&bigger, map->entries[i].key) = map->entries[i];
	}
	free(map->entries);
	*map = bigger;
	return true;
}

/* Finds or adds @key, which is not 0. NULL when out of memory. */
static struct map_entry *map_get(struct map *map, uint64_t key)
{
	struct map_entry *entry;

	if ((!map->entries || map->count >= (size_t)1 << (map->bits - 1)) && !map_grow(map))
		return NULL;
	entry = map_probe(map, key);
	if (!entry->key)
		*entry = (struct map_entry){ .key = key, .number = map->count++ };
	return entry;
}

/* Compares letters and digits only, in any case, and stops at a note such as " (bytes)". */
static bool word_is(const char *text, const char *word)
{
	for (; *text && *text != '(' && *text != '['; text++) {
		if (isalnum((unsigned char)*text) &&
		    tolower((unsigned char)*text) != tolower((unsigned char)*word++))
			return false;
	}
	return !*word;
}

static enum action action_parse(const char *text)
{
	if (word_is(text, "allocate") || word_is(text, "alloc"))
		return ALLOCATE;
	if (word_is(text, "free") || word_is(text, "deallocate"))
		return FREE;
	return word_is(text, "allocatefailure") ? FAILURE : UNKNOWN;
}

static const char *field(const struct parser *parser, enum column column)
{
	return csv_field(&parser->csv, parser->columns[column]);
}

static int field_refuse(const struct parser *parser, enum column column, const char *wanted)
{
	const char *text = field(parser, column);

	if (!*text)
		return error_set(EINVAL, "line %u: %s is missing; expected %s", parser->csv.line,
				 column_names[column], wanted);
	return error_set(EINVAL, "line %u: %s is '%.40s'; expected %s", parser->csv.line,
			 column_names[column], text, wanted);
}

/* RMM has written a null pointer as 0x0, 0 and (nil). */
static int address_parse(const struct parser *parser, enum column column, uint64_t *value)
{
	const char *text = field(parser, column);
	char *end;

	*value = 0;
	if (!strcasecmp(text, "(nil)") || !strcasecmp(text, "null") || !strcasecmp(text, "nullptr"))
		return 0;
	errno = 0;
	*value = strtoull(text, &end, 16);
	if (!isxdigit((unsigned char)*text) || *end || errno)
		return field_refuse(parser, column, "a hexadecimal address such as 0x7f00a0000000");
	return 0;
}

/* Reads 1048576, also as a spreadsheet writes it: 1,048,576 or 1 048 576 or 1048576.0. */
static bool count_parse(const char *text, uint64_t *value)
{
	size_t digits = strspn(text, DIGITS);
	char mark = text[digits];
	bool grouped = digits <= 3 && *text != '0' && mark && strchr(",. '_", mark);

	if (!digits)
		return false;
	for (*value = 0;; text++, digits = 3) {
		for (; digits; digits--) {
			if (__builtin_mul_overflow(*value, 10, value) ||
			    __builtin_add_overflow(*value, *text++ - '0', value))
				return false;
		}
		if (!grouped || *text != mark || strspn(text + 1, DIGITS) != 3)
			break;
	}
	return !*text || ((*text == '.' || *text == ',') && !text[1 + strspn(text + 1, "0")]);
}

static int bytes_parse(const struct parser *parser, uint64_t *value)
{
	const char *text = field(parser, SIZE);
	size_t digits = strspn(text, DIGITS);
	size_t size;

	if (digits >= 1 && digits <= 3 && *text != '0' &&
	    (!strcmp(text + digits, ".000") ||
	     (!strcmp(text + digits, ",000") && parser->separator != ',')))
		return field_refuse(parser, SIZE, "plain digits, as this may be ones or thousands");
	if (count_parse(text, value))
		return 0;
	if (digits && isalpha((unsigned char)text[strlen(text) - 1]) && !size_parse(text, &size)) {
		*value = size;
		return 0;
	}
	return field_refuse(parser, SIZE, "a whole number of bytes, in plain digits");
}

static int stream_parse(struct parser *parser, uint32_t *stream)
{
	struct map_entry *entry;
	uint64_t handle = 0;
	int err = parser->columns[STREAM] == NO_COLUMN ? 0 : address_parse(parser, STREAM, &handle);

	*stream = 0;
	if (err || !handle)
		return err;
	/*
	 * This handle is a different stream in each thread, so make up one for the thread. Its top
	 * bit is set, which no real handle's is.
	 */
	if (handle == PER_THREAD_STREAM) {
		for (const char *c = field(parser, THREAD); *c; c++)
			handle = handle * 131 + (unsigned char)*c;
		handle |= 1ULL << 63;
	}
	entry = map_get(&parser->streams, handle);
	if (!entry)
		return memory_error();
	if (entry->number >= TRACE_MAX_STREAMS)
		return error_set(E2BIG, "line %u: a trace can have at most %d streams",
				 parser->csv.line, TRACE_MAX_STREAMS);
	*stream = entry->number + 1;
	return 0;
}

static int event_append(struct parser *parser, const struct trace_event *event)
{
	struct trace *trace = parser->trace;

	if (!trace->events || trace->count == parser->capacity) {
		size_t capacity = MAX(2 * parser->capacity, 1024);
		struct trace_event *events = reallocarray(trace->events, capacity, sizeof(*events));

		if (!events)
			return memory_error();
		trace->events = events;
		parser->capacity = capacity;
	}
	if (event->is_free) {
		parser->live_bytes -= event->size;
		trace->frees++;
	} else {
		if (__builtin_add_overflow(parser->live_bytes, event->size, &parser->live_bytes))
			return error_set(EINVAL, "line %u: the live sizes add up to more than 2^64",
					 event->line);
		trace->peak_bytes = MAX(trace->peak_bytes, parser->live_bytes);
		trace->allocs++;
	}
	trace->events[trace->count++] = *event;
	return 0;
}

/* Pairs an event with the earlier one at its address. */
static int event_add(struct parser *parser, uint64_t address, struct trace_event *event)
{
	struct map_entry *entry = map_get(&parser->addresses, address);
	const struct trace_event *events = parser->trace->events, *earlier;

	if (!entry)
		return memory_error();
	earlier = events && entry->latest ? &events[entry->latest - 1] : NULL;
	if (earlier && earlier->is_free == event->is_free)
		return error_set(EINVAL, "line %u: %.40s was already %s on line %u", event->line,
				 field(parser, POINTER), event->is_free ? "freed" : "allocated",
				 earlier->line);
	if (event->is_free && !earlier) {
		parser->trace->unknown_frees++;
		return 0;
	}
	if (event->is_free)
		event->size = earlier->size;
	event->slot = entry->number;
	entry->latest = (uint32_t)parser->trace->count + 1;
	return event_append(parser, event);
}

static int row_parse(struct parser *parser)
{
	struct trace_event event = { .line = parser->csv.line };
	enum action action = action_parse(field(parser, ACTION));
	uint64_t address;
	int err;

	/* Logs that were concatenated repeat the header line. */
	if (action == UNKNOWN && word_is(field(parser, ACTION), column_names[ACTION]))
		return 0;
	if (parser->csv.count > parser->width)
		return error_set(EINVAL, "line %u: %zu fields where %zu are expected", event.line,
				 parser->csv.count, parser->width);
	if (action == UNKNOWN)
		return field_refuse(parser, ACTION, "allocate, free or allocate failure");
	err = address_parse(parser, POINTER, &address);
	if (!err)
		err = bytes_parse(parser, &event.size);
	if (!err)
		err = stream_parse(parser, &event.stream);
	if (err)
		return err;

	event.is_free = action == FREE;
	if (action == FAILURE)
		parser->trace->failed_allocs++;
	if (action == ALLOCATE && event.size && !address)
		return field_refuse(parser, POINTER, "the address of the block");
	if (action == FAILURE || !address)
		return 0;
	/* A block of 0 bytes that has an address is replayed as 1 byte, so that it gets one. */
	event.size = MAX(event.size, 1);
	return event_add(parser, address, &event);
}

/* The number of known columns that the latest split names. */
static int header_match(struct parser *parser)
{
	int found = 0;

	for (int column = 0; column < COLUMNS; column++) {
		parser->columns[column] = NO_COLUMN;
		for (size_t i = parser->csv.count; i--;) {
			if (word_is(parser->csv.fields[i], column_names[column]))
				parser->columns[column] = i;
		}
		found += parser->columns[column] != NO_COLUMN;
	}
	return found;
}

static int header_accept(struct parser *parser, char separator)
{
	const struct csv *csv = &parser->csv;
	const char *unit = strpbrk(field(parser, SIZE), "([");

	for (int column = 0; column < COLUMNS; column++) {
		size_t index = parser->columns[column];

		if (index == NO_COLUMN && column >= ACTION && column <= SIZE)
			return error_set(EINVAL,
					 "line %u: the header has no %s column; expected " HEADER,
					 csv->line, column_names[column]);
		for (size_t i = 0; i < csv->count; i++) {
			if (i != index && word_is(csv->fields[i], column_names[column]))
				return error_set(EINVAL, "line %u: the header has two %s columns",
						 csv->line, column_names[column]);
		}
	}
	if (unit && !word_is(unit + 1, "bytes") && !word_is(unit + 1, "b"))
		return field_refuse(parser, SIZE, "a column of bytes");
	parser->separator = separator;
	parser->width = csv->count;
	return 0;
}

/* Rows cut from a larger log have no header, and then the columns are RMM's. */
static int headerless_accept(struct parser *parser, char separator)
{
	if (parser->title_lines)
		return error_set(EINVAL, "line %u: a row comes before the header, " HEADER,
				 parser->csv.line);
	for (size_t column = 0; column < COLUMNS; column++)
		parser->columns[column] = column;
	parser->separator = separator;
	parser->width = COLUMNS;
	return row_parse(parser);
}

static int layout_find(struct parser *parser)
{
	for (const char *separator = SEPARATORS; *separator; separator++) {
		if (csv_split(&parser->csv, *separator))
			continue;
		if (header_match(parser) >= 3)
			return header_accept(parser, *separator);
		if (action_parse(csv_field(&parser->csv, ACTION)) != UNKNOWN)
			return headerless_accept(parser, *separator);
	}
	if (++parser->title_lines > MAX_TITLE_LINES)
		return error_set(EINVAL, "line %u: still no header; expected " HEADER,
				 parser->csv.line);
	return 0;
}

/* A line that starts with # is a comment, unless that is a spreadsheet's #N/A, #REF! or #####. */
static bool is_comment(const char *text)
{
	size_t length;

	if (*text != '#')
		return !strncmp(text, "```", 3);
	length = strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZ#/0!?");
	return length < 4 || !text[length] || !strchr(SEPARATORS, text[length]);
}

static int line_parse(struct parser *parser)
{
	const char *start = parser->csv.text + strspn(parser->csv.text, " \t");
	int err;

	if (is_comment(start) || !start[strspn(start, " \"" SEPARATORS)])
		return 0;
	if (!parser->separator)
		return layout_find(parser);
	err = csv_split(&parser->csv, parser->separator);
	if (err || !parser->csv.count)
		return err;
	/* The job was killed while it wrote this row. */
	if (parser->csv.unended && parser->csv.count < parser->width) {
		parser->trace->cut_line = parser->csv.line;
		return 0;
	}
	return row_parse(parser);
}

int trace_parse(FILE *in, struct trace *trace)
{
	struct parser parser = { .csv.in = in, .trace = trace };
	int err;

	*trace = (struct trace){ 0 };
	while ((err = csv_read(&parser.csv)) > 0) {
		err = line_parse(&parser);
		if (err)
			break;
	}
	if (!err && !parser.separator)
		err = error_set(EINVAL, "line 1: %s; expected " HEADER,
				parser.title_lines ? "no header" : "the trace is empty");
	trace->slots = parser.addresses.count;
	trace->streams = parser.streams.count;
	free(parser.addresses.entries);
	free(parser.streams.entries);
	if (err)
		trace_free(trace);
	return err;
}

void trace_free(struct trace *trace)
{
	free(trace->events);
	*trace = (struct trace){ 0 };
}
