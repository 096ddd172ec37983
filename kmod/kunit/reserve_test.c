// SPDX-License-Identifier: GPL-2.0 OR MIT
#include "../owner.c"
#include "../reserve.c"
#include "../scrub.c"
#include "../take.c"

#include <kunit/test.h>
#include <linux/module.h>

#define PAGES 8

struct fixture {
	struct pinned_reserve *reserve;
	struct pinned_node *node;
	/* The first two belong to one user. */
	struct pinned_request requests[3];
};

/* Runs the poll and the scrubbers to the end. */
static void settle(struct fixture *f)
{
	flush_delayed_work(&f->reserve->pin_poll);
	flush_workqueue(f->reserve->wq);
}

static int fixture_init(struct kunit *test)
{
	struct fixture *f = kunit_kzalloc(test, sizeof(*f), GFP_KERNEL);
	int i;

	KUNIT_ASSERT_NOT_NULL(test, f);
	f->reserve = pinned_reserve_create();
	KUNIT_ASSERT_NOT_NULL(test, f->reserve);
	f->node = f->reserve->nodes[first_node(f->reserve->node_mask)];
	for (i = 0; i < ARRAY_SIZE(f->requests); i++) {
		struct pinned_request *req = &f->requests[i];

		req->owner = pinned_owner_create(f->reserve, KUIDT_INIT(i / 2));
		KUNIT_ASSERT_NOT_NULL(test, req->owner);
		req->nodes = f->reserve->node_mask;
		req->near = f->node->id;
		INIT_LIST_HEAD(&req->pages);
	}
	test->priv = f;
	KUNIT_ASSERT_EQ(test, pinned_node_resize(f->node, PAGES), 0);
	settle(f);
	return 0;
}

/* pinned_reserve_destroy() warns of any page or user that is left. */
static void fixture_exit(struct kunit *test)
{
	struct fixture *f = test->priv;
	int i;

	if (!f)
		return;
	for (i = 0; i < ARRAY_SIZE(f->requests); i++) {
		if (!f->requests[i].owner)
			continue;
		pinned_give_back(f->reserve, &f->requests[i].pages);
		pinned_owner_close(f->requests[i].owner);
	}
	pinned_reserve_destroy(f->reserve);
}

static int take(struct fixture *f, int who, unsigned long count)
{
	f->requests[who].count = count;
	return pinned_take(&f->requests[who]);
}

static void give_back(struct fixture *f, int who)
{
	pinned_give_back(f->reserve, &f->requests[who].pages);
	settle(f);
}

static struct folio *first_folio(struct fixture *f, int who)
{
	return list_first_entry(&f->requests[who].pages, struct pinned_page, link)->folio;
}

static void expect_counts(struct kunit *test, int free, int leased, int pinned)
{
	struct pinned_node *node = ((struct fixture *)test->priv)->node;

	KUNIT_EXPECT_EQ(test, node->free, free);
	KUNIT_EXPECT_EQ(test, list_count_nodes(&node->free_list), free);
	KUNIT_EXPECT_EQ(test, node->leased, leased);
	KUNIT_EXPECT_EQ(test, node->pinned, pinned);
	KUNIT_EXPECT_EQ(test, node->dirty, 0);
}

static void grow_gives_zeroed_huge_pages_of_the_node(struct kunit *test)
{
	struct fixture *f = test->priv;
	struct pinned_page *page;
	int id;

	for_each_node_mask(id, f->reserve->node_mask) {
		KUNIT_ASSERT_EQ(test, pinned_node_resize(f->reserve->nodes[id], 2), 0);
		settle(f);
		KUNIT_EXPECT_EQ(test, f->reserve->nodes[id]->free, 2);
		list_for_each_entry(page, &f->reserve->nodes[id]->free_list, link) {
			void *data = folio_address(page->folio);

			KUNIT_EXPECT_EQ(test, folio_nid(page->folio), id);
			KUNIT_EXPECT_EQ(test, folio_size(page->folio), PINNED_PAGE_SIZE);
			KUNIT_EXPECT_NULL(test, memchr_inv(data, 0, PINNED_PAGE_SIZE));
		}
	}
}

static void take_is_all_or_nothing(struct kunit *test)
{
	struct fixture *f = test->priv;

	KUNIT_EXPECT_EQ(test, take(f, 0, 3), 0);
	KUNIT_EXPECT_EQ(test, list_count_nodes(&f->requests[0].pages), 3);
	KUNIT_EXPECT_EQ(test, take(f, 1, PAGES - 2), -ENOMEM);
	KUNIT_EXPECT_EQ(test, f->requests[1].available, PAGES - 3);
	KUNIT_EXPECT_TRUE(test, list_empty(&f->requests[1].pages));
	expect_counts(test, PAGES - 3, 3, 0);
}

static void take_waits_for_the_scrub(struct kunit *test)
{
	struct fixture *f = test->priv;

	f->reserve->wait = 30 * HZ;
	KUNIT_ASSERT_EQ(test, take(f, 0, PAGES), 0);
	pinned_give_back(f->reserve, &f->requests[0].pages);
	KUNIT_EXPECT_EQ(test, take(f, 1, PAGES), 0);
}

static void scrub_waits_for_the_last_reference(struct kunit *test)
{
	struct fixture *f = test->priv;
	struct folio *folio;
	void *data;

	KUNIT_ASSERT_EQ(test, take(f, 0, 2), 0);
	folio = first_folio(f, 0);
	data = memset(folio_address(folio), 0x5a, PINNED_PAGE_SIZE);
	folio_get(folio);
	give_back(f, 0);
	expect_counts(test, PAGES - 1, 0, 1);
	KUNIT_EXPECT_NULL(test, memchr_inv(data, 0x5a, PINNED_PAGE_SIZE));

	folio_put(folio);
	settle(f);
	settle(f);
	expect_counts(test, PAGES, 0, 0);
	KUNIT_EXPECT_NULL(test, memchr_inv(data, 0, PINNED_PAGE_SIZE));
}

static void shrink_completes_as_pages_return(struct kunit *test)
{
	struct fixture *f = test->priv;

	KUNIT_ASSERT_EQ(test, take(f, 0, 2), 0);
	KUNIT_ASSERT_EQ(test, take(f, 1, 3), 0);
	KUNIT_ASSERT_EQ(test, pinned_node_resize(f->node, 1), 0);
	expect_counts(test, 0, 5, 0);
	give_back(f, 0);
	expect_counts(test, 0, 3, 0);
	give_back(f, 1);
	expect_counts(test, 1, 0, 0);
}

static void shrink_frees_the_folios(struct kunit *test)
{
	struct fixture *f = test->priv;
	struct folio *folio;

	KUNIT_ASSERT_EQ(test, take(f, 0, 1), 0);
	folio = first_folio(f, 0);
	give_back(f, 0);
	folio_get(folio);
	KUNIT_ASSERT_EQ(test, pinned_node_resize(f->node, 0), 0);
	KUNIT_EXPECT_EQ(test, folio_ref_count(folio), 1);
	folio_put(folio);
}

static void quota_is_per_user(struct kunit *test)
{
	struct fixture *f = test->priv;

	f->reserve->user_quota = 3;
	KUNIT_EXPECT_EQ(test, take(f, 0, 2), 0);
	KUNIT_EXPECT_EQ(test, take(f, 1, 2), -EDQUOT);
	KUNIT_EXPECT_EQ(test, f->requests[1].available, 1);
	KUNIT_EXPECT_EQ(test, take(f, 2, 3), 0);
	give_back(f, 0);
	KUNIT_EXPECT_EQ(test, take(f, 1, 3), 0);
}

static void page_counts_until_it_is_zeroed(struct kunit *test)
{
	struct fixture *f = test->priv;
	struct pinned_request *req = &f->requests[0];
	struct pinned_page *page, *next;

	f->reserve->user_quota = 2;
	KUNIT_ASSERT_EQ(test, take(f, 0, 2), 0);

	/* The lock keeps the scrubbers out. */
	mutex_lock(&f->reserve->lock);
	list_for_each_entry_safe(page, next, &req->pages, link) {
		pinned_owner_mark_pinned(page);
		page_try_queue(page);
	}
	KUNIT_EXPECT_EQ(test, request_try(req, true), -EAGAIN);
	KUNIT_EXPECT_EQ(test, req->available, 2);
	mutex_unlock(&f->reserve->lock);

	settle(f);
	KUNIT_EXPECT_EQ(test, take(f, 0, 2), 0);
}

static void only_owners_with_pages_are_listed(struct kunit *test)
{
	struct fixture *f = test->priv;

	KUNIT_EXPECT_TRUE(test, list_empty(&f->reserve->owners));
	KUNIT_ASSERT_EQ(test, take(f, 2, 3), 0);
	KUNIT_EXPECT_EQ(test, list_count_nodes(&f->reserve->owners), 1);
	KUNIT_EXPECT_EQ(test, f->requests[2].owner->on_node[f->node->id].leased, 3);
	give_back(f, 2);
	KUNIT_EXPECT_TRUE(test, list_empty(&f->reserve->owners));
}

static void charge_outlives_the_lease(struct kunit *test)
{
	struct fixture *f = test->priv;
	struct pinned_user *user = f->requests[0].owner->user;
	struct folio *folio;

	KUNIT_ASSERT_EQ(test, take(f, 0, 2), 0);
	folio = first_folio(f, 0);
	folio_get(folio);
	give_back(f, 0);
	pinned_owner_close(f->requests[0].owner);
	f->requests[0].owner = NULL;
	KUNIT_EXPECT_EQ(test, user->pages, 1);
	KUNIT_EXPECT_EQ(test, user->nr_owners, 2);

	folio_put(folio);
	settle(f);
	settle(f);
	KUNIT_EXPECT_EQ(test, user->pages, 0);
	KUNIT_EXPECT_EQ(test, user->nr_owners, 1);
}

static void only_a_recent_pin_counts_as_returning(struct kunit *test)
{
	struct fixture *f = test->priv;
	struct pinned_owner *owner = f->requests[0].owner;
	struct folio *folio;

	f->reserve->wait = 60 * HZ;
	KUNIT_ASSERT_EQ(test, take(f, 0, 2), 0);
	KUNIT_EXPECT_EQ(test, pinned_owner_returning(owner, f->node->id), 0);
	folio = first_folio(f, 0);
	folio_get(folio);
	give_back(f, 0);
	KUNIT_EXPECT_EQ(test, pinned_owner_returning(owner, f->node->id), 1);
	f->reserve->wait = 0;
	settle(f);
	f->reserve->wait = 60 * HZ;
	KUNIT_EXPECT_EQ(test, pinned_owner_returning(owner, f->node->id), 0);

	/* Giving back other pages does not make it young again. */
	KUNIT_EXPECT_EQ(test, take(f, 0, 1), 0);
	give_back(f, 0);
	KUNIT_EXPECT_EQ(test, pinned_owner_returning(owner, f->node->id), 0);
	folio_put(folio);
}

static struct kunit_case reserve_cases[] = {
	KUNIT_CASE(grow_gives_zeroed_huge_pages_of_the_node),
	KUNIT_CASE(take_is_all_or_nothing),
	KUNIT_CASE(take_waits_for_the_scrub),
	KUNIT_CASE(scrub_waits_for_the_last_reference),
	KUNIT_CASE(shrink_completes_as_pages_return),
	KUNIT_CASE(shrink_frees_the_folios),
	{},
};

static struct kunit_case accounting_cases[] = {
	KUNIT_CASE(quota_is_per_user),
	KUNIT_CASE(page_counts_until_it_is_zeroed),
	KUNIT_CASE(only_owners_with_pages_are_listed),
	KUNIT_CASE(charge_outlives_the_lease),
	KUNIT_CASE(only_a_recent_pin_counts_as_returning),
	{},
};

static struct kunit_suite reserve_suite = {
	.name = "pinned_reserve",
	.init = fixture_init,
	.exit = fixture_exit,
	.test_cases = reserve_cases,
};

static struct kunit_suite accounting_suite = {
	.name = "pinned_accounting",
	.init = fixture_init,
	.exit = fixture_exit,
	.test_cases = accounting_cases,
};

kunit_test_suites(&reserve_suite, &accounting_suite);

MODULE_DESCRIPTION("KUnit suites of pinned.ko");
MODULE_LICENSE("Dual MIT/GPL");
