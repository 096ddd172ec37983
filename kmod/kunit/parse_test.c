// SPDX-License-Identifier: GPL-2.0 OR MIT
#include "../parse.c"

#include <kunit/test.h>

#define GIB 512UL

static void size_accepts_what_people_type(struct kunit *test)
{
	static const struct {
		const char *text;
		unsigned long pages;
	} rows[] = {
		{ "0", 0 },
		{ "0G", 0 },
		{ "1K", 1 },
		{ "2097152", 1 },
		{ "2097153 B", 2 },
		{ "2048k", 1 },
		{ "3M", 2 },
		{ "4G", 4 * GIB },
		{ "4g\n", 4 * GIB },
		{ "4GB", 4 * GIB },
		{ "4Gi", 4 * GIB },
		{ "\t4 gib \r\n", 4 * GIB },
		{ "\357\273\2774G", 4 * GIB },
		{ "010G", 10 * GIB },
		{ "1.5G", 3 * GIB / 2 },
		{ "0.250000000000G", GIB / 4 },
		{ "2t", 2048 * GIB },
	};
	unsigned long pages;
	int i;

	for (i = 0; i < ARRAY_SIZE(rows); i++) {
		KUNIT_ASSERT_EQ_MSG(test, pinned_parse_size(rows[i].text, &pages), 0, "row %d", i);
		KUNIT_EXPECT_EQ_MSG(test, pages, rows[i].pages, "row %d", i);
	}
}

static void size_refuses_the_rest(struct kunit *test)
{
	static const char *const bad[] = {
		"",	 " ",	 "G",	"-1G", "4GG",  "4P",  "4i",
		"4G 4G", "0x10", "1.5", "1.G", "1,5G", "max", "4096",
	};
	unsigned long pages;
	int i;

	for (i = 0; i < ARRAY_SIZE(bad); i++)
		KUNIT_EXPECT_EQ_MSG(test, pinned_parse_size(bad[i], &pages), -EINVAL, "%s", bad[i]);
}

static void size_does_not_wrap(struct kunit *test)
{
	unsigned long pages;

	KUNIT_EXPECT_EQ(test, pinned_parse_size("18446744073709551615", &pages), -ERANGE);
	KUNIT_EXPECT_EQ(test, pinned_parse_size("18446744073709551617", &pages), -ERANGE);
	KUNIT_EXPECT_EQ(test, pinned_parse_size("17179869185G", &pages), -ERANGE);
	KUNIT_EXPECT_EQ(test, pinned_parse_size("16777216T", &pages), -ERANGE);
}

static void quota_is_a_size_or_max(struct kunit *test)
{
	unsigned long pages;

	KUNIT_ASSERT_EQ(test, pinned_parse_quota(" Max\r\n", &pages), 0);
	KUNIT_EXPECT_EQ(test, pages, PINNED_UNLIMITED);
	KUNIT_ASSERT_EQ(test, pinned_parse_quota("1G", &pages), 0);
	KUNIT_EXPECT_EQ(test, pages, GIB);
	KUNIT_EXPECT_EQ(test, pinned_parse_quota("ma", &pages), -EINVAL);
	KUNIT_EXPECT_EQ(test, pinned_parse_quota("maximal", &pages), -EINVAL);
}

/* On a machine whose node 1 has no memory. */
static const char *reserve_parse(const char *text, unsigned long pages[3])
{
	nodemask_t nodes = NODE_MASK_NONE;

	node_set(0, nodes);
	node_set(2, nodes);
	memset(pages, 0, 3 * sizeof(*pages));
	return pinned_parse_reserve(text, &nodes, pages);
}

static void reserve_is_a_size_or_a_list(struct kunit *test)
{
	static const struct {
		const char *text;
		unsigned long pages[3];
	} rows[] = {
		{ "", { 0, 0, 0 } },
		{ "4G", { 4 * GIB, 0, 4 * GIB } },
		{ "2:1g", { 0, 0, GIB } },
		{ "0:4G,2:2G", { 4 * GIB, 0, 2 * GIB } },
		{ " 2 : 2 GiB ; 0=4g\r\n", { 4 * GIB, 0, 2 * GIB } },
		{ "0:4G 2:2G", { 4 * GIB, 0, 2 * GIB } },
	};
	unsigned long pages[3];
	int i;

	for (i = 0; i < ARRAY_SIZE(rows); i++) {
		KUNIT_EXPECT_NULL_MSG(test, reserve_parse(rows[i].text, pages), "row %d", i);
		KUNIT_EXPECT_MEMEQ_MSG(test, pages, rows[i].pages, sizeof(pages), "row %d", i);
	}
}

static void reserve_names_the_mistake(struct kunit *test)
{
	static const char *const rows[][2] = {
		{ "lots", "expected a size" },	 { "4G,2G", "expected a size" },
		{ "0:", "expected a size" },	 { "4G,2:2G", "NODE:SIZE" },
		{ "0:1,5G", "expected a size" }, { "-1:4G", "node number" },
		{ "1:4G", "no such node" },	 { "4294967296:4G", "no such node" },
		{ "0:4G,0:2G", "twice" },	 { "0:4G,", "quote it" },
	};
	unsigned long pages[3];
	int i;

	for (i = 0; i < ARRAY_SIZE(rows); i++) {
		const char *mistake = reserve_parse(rows[i][0], pages) ?: "accepted";

		KUNIT_EXPECT_NOT_NULL_MSG(test, strstr(mistake, rows[i][1]), "%s: %s", rows[i][0],
					  mistake);
	}
}

static struct kunit_case parse_cases[] = {
	KUNIT_CASE(size_accepts_what_people_type),
	KUNIT_CASE(size_refuses_the_rest),
	KUNIT_CASE(size_does_not_wrap),
	KUNIT_CASE(quota_is_a_size_or_max),
	KUNIT_CASE(reserve_is_a_size_or_a_list),
	KUNIT_CASE(reserve_names_the_mistake),
	{},
};

static struct kunit_suite parse_suite = {
	.name = "pinned_parse",
	.test_cases = parse_cases,
};

kunit_test_suite(parse_suite);
