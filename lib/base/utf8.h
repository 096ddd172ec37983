/* SPDX-License-Identifier: MIT */
#ifndef PINNED_BASE_UTF8_H
#define PINNED_BASE_UTF8_H

#include <stdint.h>

#define UTF8_REPLACEMENT 0xfffd

/* Steps over one character of a C string, or over one byte that is not UTF-8. */
static inline uint32_t utf8_next(const char **text)
{
	static const uint32_t least[] = { 0, 0x80, 0x800, 0x10000 };
	const unsigned char *byte = (const unsigned char *)(*text)++;
	int more = byte[0] >= 0xf0 ? 3 : byte[0] >= 0xe0 ? 2 : 1;
	uint32_t code = byte[0] & (0x3f >> more);

	if (byte[0] < 0x80)
		return byte[0];
	if (byte[0] < 0xc0 || byte[0] > 0xf4)
		return UTF8_REPLACEMENT;
	for (int i = 1; i <= more; i++) {
		if ((byte[i] & 0xc0) != 0x80)
			return UTF8_REPLACEMENT;
		code = code << 6 | (byte[i] & 0x3f);
	}
	if (code < least[more] || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
		return UTF8_REPLACEMENT;
	*text += more;
	return code;
}

#endif
