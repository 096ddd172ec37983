// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Sizes and node lists, as administrators type them. */
#include "internal.h"

#include <linux/ctype.h>
#include <linux/string.h>

/* An editor may have put a byte order mark in front. */
static const char *skip_lead(const char *s)
{
	return skip_spaces(s + str_has_prefix(s, "\xef\xbb\xbf"));
}

/* Always decimal: memparse() would read 010G as 8G, and wrap on overflow. */
static int scan_number(const char **s, u64 *value)
{
	if (!isdigit(**s))
		return -EINVAL;
	for (*value = 0; isdigit(**s); (*s)++) {
		if (*value > PINNED_LEASE_MAX * 1024)
			return -ERANGE;
		*value = *value * 10 + (**s - '0');
	}
	return 0;
}

/* Reads the digits after a decimal point, and returns them in millionths. */
static u64 scan_fraction(const char **s)
{
	u64 millionths = 0, weight = 100000;

	if (**s != '.' || !isdigit((*s)[1]))
		return 0;
	for ((*s)++; isdigit(**s); (*s)++, weight /= 10)
		millionths += (**s - '0') * weight;
	return millionths;
}

/* Reads an optional unit: B, or K, M, G or T with an optional B or iB. Returns its log2. */
static unsigned int scan_unit(const char **s)
{
	static const char units[] = "kmgt";
	const char *p = skip_spaces(*s);
	const char *unit = *p ? strchr(units, tolower(*p)) : NULL;

	if (unit) {
		*s = ++p;
		if (tolower(*p) == 'i')
			*s = ++p;
	}
	if (tolower(*p) == 'b')
		*s = p + 1;
	return unit ? 10 * (unit - units + 1) : 0;
}

/* Rounds up to whole pages. */
static int scan_size(const char **s, unsigned long *pages)
{
	u64 whole, millionths, bytes;
	unsigned int shift;
	int err;

	err = scan_number(s, &whole);
	if (err)
		return err;
	millionths = scan_fraction(s);
	shift = scan_unit(s);
	/*
	 * A number with no unit that is less than a page must be a mistake. It may be
	 * a count of pages, or "4 G" that the kernel has cut at the space.
	 */
	if (!shift && (millionths || (whole && whole < PINNED_PAGE_SIZE)))
		return -EINVAL;
	if (whole >= BIT_ULL(60) >> shift)
		return -ERANGE;

	bytes = (whole << shift) + (millionths << shift) / 1000000;
	*pages = DIV_ROUND_UP(bytes, PINNED_PAGE_SIZE);
	return 0;
}

int pinned_parse_size(const char *text, unsigned long *pages)
{
	const char *s = skip_lead(text);
	int err = scan_size(&s, pages);

	if (err)
		return err;
	return *skip_spaces(s) ? -EINVAL : 0;
}

/* A size, or "max" as in a cgroup. */
int pinned_parse_quota(const char *text, unsigned long *pages)
{
	const char *s = skip_lead(text);

	if (strncasecmp(s, "max", 3) || *skip_spaces(s + 3))
		return pinned_parse_size(text, pages);
	*pages = PINNED_UNLIMITED;
	return 0;
}

static const char *parse_node_list(const char *s, const nodemask_t *nodes, unsigned long *pages)
{
	nodemask_t seen = NODE_MASK_NONE;
	u64 id;

	for (;;) {
		if (scan_number(&s, &id))
			return "expected a node number";
		s = skip_spaces(s);
		if (*s != ':' && *s != '=')
			return "expected NODE:SIZE";
		if (id >= MAX_NUMNODES || !node_isset(id, *nodes))
			return "no such node, or it has no memory";
		if (node_test_and_set(id, seen))
			return "a node is named twice";

		s = skip_spaces(s + 1);
		if (scan_size(&s, &pages[id]))
			return "expected a size such as 512M or 4G";
		s = skip_spaces(s);
		if (!*s)
			return NULL;
		if (*s == ',' || *s == ';')
			s = skip_spaces(s + 1);
		/* The kernel cut "0:4G, 1:2G" at the space: do not load half of it. */
		if (!*s)
			return "the list ends in a separator; quote it if it has spaces";
	}
}

/*
 * Reads "SIZE", meaning each of @nodes, or "NODE:SIZE,..." into @pages, which
 * is indexed by node. Returns NULL, or what is wrong with @text.
 */
const char *pinned_parse_reserve(const char *text, const nodemask_t *nodes, unsigned long *pages)
{
	const char *s = skip_lead(text);
	unsigned long each;
	int id;

	if (!*s)
		return NULL;
	if (strpbrk(s, ":="))
		return parse_node_list(s, nodes, pages);
	if (pinned_parse_size(s, &each))
		return "expected a size such as 4G, or a list such as 0:4G,1:2G";
	for_each_node_mask(id, *nodes)
		pages[id] = each;
	return NULL;
}
