// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Serves a request for pages, in full or not at all. Until reserve->wait has
 * passed, a request is "patient": it waits for pages that are on their way back.
 */
#include "internal.h"

#include <linux/sched/signal.h>
#include <linux/topology.h>

/* The kernel does not tell us when a pin drops or a process exits, so waiting requests poll. */
#define RETRY_MS 4

/* How many pages @node could give once its dirty ones are zeroed and @returning more are back. */
static unsigned long node_supply(const struct pinned_node *node, unsigned long returning)
{
	unsigned long idle = node->free + node->dirty + returning;

	return idle - min(idle, pinned_node_surplus(node));
}

/* What the user may still take once its dirty pages, and @returning more, are zeroed. */
static unsigned long quota_room(const struct pinned_owner *owner, unsigned long returning)
{
	unsigned long quota = owner->reserve->user_quota;

	return quota - min(quota, owner->user->pages - returning);
}

static unsigned long request_supply(const struct pinned_request *req)
{
	unsigned long supply = 0;
	int id;

	for_each_node_mask(id, req->nodes)
		supply += node_supply(req->owner->reserve->nodes[id], 0);
	return supply;
}

/* What @req could get if the pages that are on their way back all arrived. */
static unsigned long request_prospect(const struct pinned_request *req)
{
	struct pinned_reserve *reserve = req->owner->reserve;
	unsigned long supply = 0, own = 0;
	struct pinned_owner *owner;
	int id;

	for_each_node_mask(id, reserve->node_mask) {
		unsigned long returning = 0;

		list_for_each_entry(owner, &reserve->owners, link) {
			unsigned long count = pinned_owner_returning(owner, id);

			returning += count;
			if (owner->user == req->owner->user)
				own += count;
		}
		if (node_isset(id, req->nodes))
			supply += node_supply(reserve->nodes[id], returning);
	}
	return min(supply, quota_room(req->owner, own));
}

/* Removes from @left the node that @req should use next. */
static struct pinned_node *request_next_node(const struct pinned_request *req, nodemask_t *left)
{
	int id, best = first_node(*left);

	if (best >= MAX_NUMNODES)
		return NULL;
	for_each_node_mask(id, *left)
		if (node_distance(req->near, id) < node_distance(req->near, best))
			best = id;
	node_clear(best, *left);
	return req->owner->reserve->nodes[best];
}

/*
 * Requests that wait for a node's scrubbers go in order. Otherwise a stream of small
 * ones would take each page as it is zeroed, and starve a large one.
 */
static bool request_is_behind_another(const struct pinned_request *req, struct pinned_node *node)
{
	const struct pinned_request *waiter;

	list_for_each_entry(waiter, &node->reserve->waiters, link) {
		if (waiter == req)
			break;
		if (waiter->awaited == node)
			return true;
	}
	return false;
}

/*
 * Are there enough zeroed pages? A @patient request waits for a near node's pages to be
 * zeroed rather than use a far node's: the wait is short, but far pages are always slower.
 */
static bool request_ready(struct pinned_request *req, bool patient)
{
	unsigned long wanted = req->count;
	nodemask_t left = req->nodes;
	struct pinned_node *node;

	while (wanted && (node = request_next_node(req, &left))) {
		unsigned long share = min(wanted, node_supply(node, 0));

		if (patient && share &&
		    (share > node->free || request_is_behind_another(req, node))) {
			req->awaited = node;
			return false;
		}
		wanted -= min(share, node->free);
	}
	return !wanted;
}

static void request_collect(struct pinned_request *req)
{
	unsigned long wanted = req->count;
	nodemask_t left = req->nodes;
	struct pinned_node *node;

	while (wanted && (node = request_next_node(req, &left))) {
		for (; wanted && node->free && node_supply(node, 0); wanted--) {
			struct pinned_page *page;

			page = list_first_entry(&node->free_list, struct pinned_page, link);
			list_move_tail(&page->link, &req->pages);
			node->free--;
			pinned_owner_charge(req->owner, page);
		}
	}
}

static int request_try(struct pinned_request *req, bool patient)
{
	unsigned long room = quota_room(req->owner, 0);

	req->awaited = NULL;
	/* A count of 0 asks what is available. That includes what a request would wait for. */
	if (!req->count) {
		req->available = request_prospect(req);
		return 0;
	}

	req->available = min(room, request_supply(req));
	if (req->count > req->available) {
		if (patient && req->count <= request_prospect(req))
			return -EAGAIN;
		return req->count > room ? -EDQUOT : -ENOMEM;
	}
	if (req->count + req->owner->user->dirty > room)
		return patient ? -EAGAIN : -EDQUOT;
	if (!request_ready(req, patient))
		return patient ? -EAGAIN : -ENOMEM;

	request_collect(req);
	req->available -= req->count;
	return 0;
}

/* Fills req->pages with req->count zeroed pages, charged to req->owner. */
int pinned_take(struct pinned_request *req)
{
	struct pinned_reserve *reserve = req->owner->reserve;
	unsigned long deadline = jiffies + reserve->wait;
	int err;

	INIT_LIST_HEAD(&req->pages);
	mutex_lock(&reserve->lock);
	list_add_tail(&req->link, &reserve->waiters);
	for (;;) {
		err = request_try(req, time_before(jiffies, deadline));
		if (err != -EAGAIN || fatal_signal_pending(current))
			break;
		mutex_unlock(&reserve->lock);
		schedule_timeout_killable(msecs_to_jiffies(RETRY_MS));
		mutex_lock(&reserve->lock);
	}
	list_del(&req->link);
	mutex_unlock(&reserve->lock);
	return err == -EAGAIN ? -EINTR : err;
}
