// SPDX-License-Identifier: GPL-2.0 OR MIT
#include "../names.c"

#include <kunit/test.h>
#include <linux/shmem_fs.h>

/* Any file stands in for a lease. */
struct names_fixture {
	struct pinned_reserve *reserve;
	struct pinned_owner *owners[2];
	struct file *file;
};

static int names_init(struct kunit *test)
{
	struct names_fixture *f = kunit_kzalloc(test, sizeof(*f), GFP_KERNEL);
	int i;

	KUNIT_ASSERT_NOT_NULL(test, f);
	f->reserve = pinned_reserve_create();
	KUNIT_ASSERT_NOT_NULL(test, f->reserve);
	for (i = 0; i < ARRAY_SIZE(f->owners); i++) {
		f->owners[i] = pinned_owner_create(f->reserve, GLOBAL_ROOT_UID);
		KUNIT_ASSERT_NOT_NULL(test, f->owners[i]);
	}
	f->file = shmem_file_setup("lease", 0, 0);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, f->file);
	test->priv = f;
	return 0;
}

static void names_exit(struct kunit *test)
{
	struct names_fixture *f = test->priv;
	int i;

	if (!f)
		return;
	KUNIT_EXPECT_TRUE(test, list_empty(&f->reserve->names));
	KUNIT_EXPECT_EQ(test, file_count(f->file), 1);
	fput(f->file);
	for (i = 0; i < ARRAY_SIZE(f->owners); i++)
		pinned_owner_close(f->owners[i]);
	pinned_reserve_destroy(f->reserve);
}

static int try_open(struct names_fixture *f, const char *text)
{
	struct file *file = name_get_file(f->reserve, text);

	if (IS_ERR(file))
		return PTR_ERR(file);
	fput(file);
	return 0;
}

static int try_remove(struct names_fixture *f, const char *text)
{
	return name_remove(f->reserve, pinned_current_scope(), text);
}

/* Calls @fn on "kv" as a user who has one group and no capability. */
static int as_user(struct names_fixture *f, uid_t uid, gid_t gid,
		   int (*fn)(struct names_fixture *f, const char *text))
{
	struct cred *cred = prepare_creds();
	const struct cred *old;
	int err;

	if (!cred)
		return -ENOMEM;
	cred->fsuid = KUIDT_INIT(uid);
	cred->fsgid = KGIDT_INIT(gid);
	cap_clear(cred->cap_effective);
	old = override_creds(cred);
	err = fn(f, "kv");
	revert_creds(old);
	put_cred(cred);
	return err;
}

static int add_private(struct names_fixture *f, const char *text)
{
	return name_add(f->owners[0], f->file, text, 0600);
}

static int add_for_group(struct names_fixture *f, const char *text)
{
	return name_add(f->owners[0], f->file, text, 0660);
}

static void name_is_plain_text(struct kunit *test)
{
	static const char *const bad[] = { "", ".", "-a", "a/b", "a b", "a\n", "\xc3\xa9" };
	char longest[PINNED_NAME_SIZE];
	int i;

	for (i = 0; i < ARRAY_SIZE(bad); i++)
		KUNIT_EXPECT_FALSE_MSG(test, name_is_valid(bad[i]), "row %d", i);
	KUNIT_EXPECT_TRUE(test, name_is_valid("_Kv-1.a"));
	memset(longest, 'x', sizeof(longest));
	KUNIT_EXPECT_FALSE(test, name_is_valid(longest));
	longest[PINNED_NAME_SIZE - 1] = '\0';
	KUNIT_EXPECT_TRUE(test, name_is_valid(longest));
}

static void name_and_lease_are_one_to_one(struct kunit *test)
{
	struct names_fixture *f = test->priv;

	KUNIT_ASSERT_EQ(test, add_private(f, "kv"), 0);
	KUNIT_EXPECT_EQ(test, file_count(f->file), 2);
	KUNIT_EXPECT_EQ(test, add_private(f, "other"), -EMLINK);
	KUNIT_EXPECT_EQ(test, name_add(f->owners[1], f->file, "kv", 0600), -EEXIST);
	KUNIT_EXPECT_FALSE(test, f->owners[1]->named);
	KUNIT_EXPECT_EQ(test, try_open(f, "k"), -ENOENT);
	KUNIT_EXPECT_EQ(test, name_remove(f->reserve, KUIDT_INIT(7), "kv"), -ENOENT);
	KUNIT_EXPECT_EQ(test, try_remove(f, "kv"), 0);
	KUNIT_EXPECT_FALSE(test, f->owners[0]->named);
	KUNIT_EXPECT_EQ(test, try_open(f, "kv"), -ENOENT);
}

static void private_name_admits_only_its_owner(struct kunit *test)
{
	struct names_fixture *f = test->priv;

	KUNIT_ASSERT_EQ(test, as_user(f, 1, 10, add_private), 0);
	KUNIT_EXPECT_EQ(test, as_user(f, 1, 11, try_open), 0);
	KUNIT_EXPECT_EQ(test, as_user(f, 2, 10, try_open), -EACCES);
	KUNIT_EXPECT_EQ(test, try_open(f, "kv"), -EACCES);
	KUNIT_EXPECT_EQ(test, try_remove(f, "kv"), 0);
}

static void group_may_open_but_not_remove(struct kunit *test)
{
	struct names_fixture *f = test->priv;

	KUNIT_ASSERT_EQ(test, as_user(f, 1, 10, add_for_group), 0);
	KUNIT_EXPECT_EQ(test, as_user(f, 2, 10, try_open), 0);
	KUNIT_EXPECT_EQ(test, as_user(f, 2, 11, try_open), -EACCES);
	KUNIT_EXPECT_EQ(test, as_user(f, 2, 10, try_remove), -EACCES);
	KUNIT_EXPECT_EQ(test, as_user(f, 1, 11, try_remove), 0);
}

static struct kunit_case names_cases[] = {
	KUNIT_CASE(name_is_plain_text),
	KUNIT_CASE(name_and_lease_are_one_to_one),
	KUNIT_CASE(private_name_admits_only_its_owner),
	KUNIT_CASE(group_may_open_but_not_remove),
	{},
};

static struct kunit_suite names_suite = {
	.name = "pinned_names",
	.init = names_init,
	.exit = names_exit,
	.test_cases = names_cases,
};

kunit_test_suite(names_suite);
