// SPDX-License-Identifier: MIT
/*
 * libcsv could replace only the splitting of fields, not the reading of UTF-16 and no-break spaces,
 * and `pip install` builds this command on hosts that have only a C compiler and make.
 */
#include "csv.h"

#include <errno.h>
#include <string.h>

#include "base/error.h"

#define UTF8_BOM "\xef\xbb\xbf"
#define UTF8_NBSP "\xc2\xa0"
#define UTF8_NARROW_NBSP "\xe2\x80\xaf"

/*
 * Reads one character. UTF-16 outside ASCII becomes a space or '?', since no field that we use has
 * any.
 */
static int char_read(struct csv *csv)
{
	int first = getc_unlocked(csv->in);
	int second, code;

	if (!csv->utf16 || first == EOF)
		return first;
	second = getc_unlocked(csv->in);
	if (second == EOF)
		return '?';
	code = csv->big_endian ? first << 8 | second : second << 8 | first;
	if (code == 0xa0 || code == 0x202f || code == 0xfeff)
		return ' ';
	return code < 0x80 ? code : '?';
}

static bool utf16_detect(struct csv *csv)
{
	csv->big_endian = !memcmp(csv->text, "\xfe\xff", 2);
	csv->utf16 = csv->big_endian || !memcmp(csv->text, "\xff\xfe", 2);
	return csv->utf16;
}

/* Turns byte-order marks and no-break spaces into plain spaces. */
static void spaces_normalise(char *text)
{
	char *out = text;

	while (*text) {
		size_t length = 0;

		if (*text & 0x80) {
			if (!strncmp(text, UTF8_BOM, 3) || !strncmp(text, UTF8_NARROW_NBSP, 3))
				length = 3;
			else if (!strncmp(text, UTF8_NBSP, 2))
				length = 2;
		}
		*out++ = (char)(length ? ' ' : *text);
		text += length ? length : 1;
	}
	*out = '\0';
}

int csv_read(struct csv *csv)
{
	int c = char_read(csv);
	size_t length = 0;

	if (c == '\n' && csv->after_cr)
		c = char_read(csv);
	if (csv->line++ == UINT32_MAX)
		return error_set(EFBIG, "the file has more than %u lines", UINT32_MAX);
	for (; c != EOF && c != '\n' && c != '\r'; c = char_read(csv)) {
		if (!c)
			return error_set(
				EINVAL,
				"line %u: this is not text; if the file is compressed, unpack it first",
				csv->line);
		if (length == CSV_MAX_LINE)
			return error_set(EINVAL, "line %u: longer than %d bytes", csv->line,
					 CSV_MAX_LINE);
		csv->text[length++] = (char)c;
		if (length == 2 && csv->line == 1 && !csv->utf16 && utf16_detect(csv))
			length = 0;
	}
	if (c == EOF && ferror(csv->in))
		return error_errno("reading");
	csv->unended = c == EOF;
	csv->after_cr = c == '\r';
	csv->text[length] = '\0';
	spaces_normalise(csv->text);
	return c != EOF || length;
}

static bool is_blank(char c)
{
	/* Old DOS programs end a file with ^Z. */
	return c == ' ' || c == '\t' || c == '\f' || c == '\x1a';
}

/* Copies the field at *@in to *@out and moves both on. False if a quote is left open. */
static bool field_copy(const char **in, char **out, char separator)
{
	const char *from = *in;
	char *to = *out;
	bool quoted = false;

	for (; *from && (quoted || *from != separator); from++) {
		if (*from == '"' && quoted && from[1] == '"')
			*to++ = *from++;
		else if (*from == '"' && (quoted || to == *out))
			quoted = !quoted;
		else if (to != *out || !is_blank(*from))
			*to++ = *from;
	}
	while (to != *out && is_blank(to[-1]))
		to--;
	*to++ = '\0';
	*in = from;
	*out = to;
	return !quoted;
}

int csv_split(struct csv *csv, char separator)
{
	const char *in = csv->text;
	char *out = csv->storage;
	size_t index = 0;

	csv->count = 0;
	do {
		const char *field = out;

		if (!field_copy(&in, &out, separator))
			return error_set(EINVAL, "line %u: a quote is not closed", csv->line);
		if (index < CSV_MAX_FIELDS)
			csv->fields[index] = field;
		else if (*field)
			return error_set(EINVAL, "line %u: more than %d fields", csv->line,
					 CSV_MAX_FIELDS);
		index++;
		if (*field)
			csv->count = index;
	} while (*in++);
	return 0;
}

const char *csv_field(const struct csv *csv, size_t index)
{
	return index < csv->count ? csv->fields[index] : "";
}
