// SPDX-License-Identifier: MIT
#include "base/size.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"

#define BLANKS " \t\r\n"
#define FRACTION_SCALE_MAX 1000000000000000000ULL

/* <ctype.h> and strtod() would follow the program's locale. */
static bool is_digit(char c)
{
	return c >= '0' && c <= '9';
}

static bool is_letter(char c, char lower)
{
	return c == lower || c == lower - 'a' + 'A';
}

/* The power of two that the unit stands for, or -1. */
static int unit_shift(const char *text)
{
	static const char prefixes[] = "kmgtp";
	int shift = 0;

	text += strspn(text, BLANKS);
	for (int i = 0; prefixes[i] && !shift; i++) {
		if (is_letter(*text, prefixes[i]))
			shift = 10 * (i + 1);
	}
	if (shift)
		text += is_letter(text[1], 'i') ? 2 : 1;
	if (is_letter(*text, 'b'))
		text++;
	return text[strspn(text, BLANKS)] ? -1 : shift;
}

int size_parse(const char *text, size_t *size)
{
	const char *at = text + strspn(text, BLANKS);
	unsigned __int128 whole = 0, fraction = 0;
	uint64_t scale = 1;
	int digits = 0, shift;

	for (; is_digit(*at); at++, digits++) {
		if (whole <= SIZE_MAX)
			whole = whole * 10 + (unsigned int)(*at - '0');
	}
	if (*at == '.') {
		for (at++; is_digit(*at); at++, digits++) {
			if (scale == FRACTION_SCALE_MAX)
				continue;
			fraction = fraction * 10 + (unsigned int)(*at - '0');
			scale *= 10;
		}
	}
	shift = unit_shift(at);
	if (!digits || shift < 0 || (scale > 1 && !shift))
		return error_set(EINVAL, "\"%.64s\" is not a size such as 512M, 0.5G or 2 GiB",
				 text);

	whole = (whole << shift) + (fraction << shift) / scale;
	if (whole > SIZE_MAX)
		return error_set(EINVAL, "the size \"%.64s\" is too large", text);
	*size = (size_t)whole;
	return 0;
}

struct size_text size_format(uint64_t size)
{
	static const char *const units[] = { "B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB" };
	unsigned int unit = 0, whole, hundredths;
	struct size_text out;

	while (unit + 1 < ARRAY_SIZE(units) && size >> (10 * (unit + 1)))
		unit++;
	hundredths = (unsigned int)(((unsigned __int128)size * 100) >> (10 * unit));
	whole = hundredths / 100;
	hundredths %= 100;

	if (!hundredths)
		snprintf(out.text, sizeof(out.text), "%u %s", whole, units[unit]);
	else if (hundredths % 10 == 0)
		snprintf(out.text, sizeof(out.text), "%u.%u %s", whole, hundredths / 10,
			 units[unit]);
	else
		snprintf(out.text, sizeof(out.text), "%u.%02u %s", whole, hundredths, units[unit]);
	return out;
}
