// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Charges each page that is not free to a lease and a user. reserve->lock protects all counts. */
#include "internal.h"

#include <linux/pid.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

/*
 * Finds the user, or adds *@spare as that user. The caller allocates it beforehand,
 * because an allocation that entered reclaim under the lock would stall everybody.
 */
static struct pinned_user *user_get(struct pinned_reserve *reserve, kuid_t uid,
				    struct pinned_user **spare)
{
	struct pinned_user *user;

	hash_for_each_possible(reserve->users, user, link, __kuid_val(uid))
		if (uid_eq(user->uid, uid))
			break;
	if (!user) {
		swap(user, *spare);
		user->uid = uid;
		hash_add(reserve->users, &user->link, __kuid_val(uid));
	}
	user->nr_owners++;
	return user;
}

static void user_free_if_done(struct pinned_user *user)
{
	if (user->nr_owners || user->dirty)
		return;
	hash_del(&user->link);
	kfree(user);
}

/* Returns an owner with no pages, for the calling process and charged to @uid; or NULL. */
struct pinned_owner *pinned_owner_create(struct pinned_reserve *reserve, kuid_t uid)
{
	struct pinned_user *spare = kzalloc(sizeof(*spare), GFP_KERNEL);
	struct pinned_owner *owner;

	if (!spare)
		return NULL;
	owner = kzalloc(struct_size(owner, on_node, nr_node_ids), GFP_KERNEL_ACCOUNT);
	if (owner) {
		owner->reserve = reserve;
		owner->creator = get_pid(task_tgid(current));
		mutex_lock(&reserve->lock);
		owner->user = user_get(reserve, uid, &spare);
		mutex_unlock(&reserve->lock);
	}
	kfree(spare);
	return owner;
}

static void owner_free_if_done(struct pinned_owner *owner)
{
	if (!owner->closed || owner->pages)
		return;
	owner->user->nr_owners--;
	user_free_if_done(owner->user);
	put_pid(owner->creator);
	kfree(owner);
}

void pinned_owner_close(struct pinned_owner *owner)
{
	struct pinned_reserve *reserve = owner->reserve;

	mutex_lock(&reserve->lock);
	owner->closed = true;
	owner_free_if_done(owner);
	mutex_unlock(&reserve->lock);
}

/* Counts @page as leased. */
void pinned_owner_charge(struct pinned_owner *owner, struct pinned_page *page)
{
	lockdep_assert_held(&owner->reserve->lock);
	page->owner = owner;
	page->user = owner->user;
	page->node->leased++;
	owner->on_node[page->node->id].leased++;
	owner->user->pages++;
	if (!owner->pages++)
		list_add_tail(&owner->link, &owner->reserve->owners);
}

/* Counts a leased @page as pinned. Its user is still charged. */
void pinned_owner_mark_pinned(struct pinned_page *page)
{
	struct pinned_owner *owner = page->owner;

	lockdep_assert_held(&owner->reserve->lock);
	page->node->leased--;
	page->node->pinned++;
	owner->on_node[page->node->id].leased--;
	owner->on_node[page->node->id].pinned++;
	page->pinned_at = jiffies;
	page->stuck = false;
}

void pinned_owner_mark_stuck(struct pinned_page *page)
{
	page->owner->on_node[page->node->id].stuck += !page->stuck;
	page->stuck = true;
}

/* Takes a pinned @page off its owner. Its user is still charged, now for a dirty page. */
void pinned_owner_uncharge(struct pinned_page *page)
{
	struct pinned_owner *owner = page->owner;

	lockdep_assert_held(&owner->reserve->lock);
	page->owner = NULL;
	page->node->pinned--;
	owner->on_node[page->node->id].pinned--;
	owner->on_node[page->node->id].stuck -= page->stuck;
	page->user->pages--;
	page->user->dirty++;
	if (!--owner->pages)
		list_del(&owner->link);
	owner_free_if_done(owner);
}

/* @page has been zeroed or is leaving the reserve. It may never have had a user. */
void pinned_user_uncharge(struct pinned_page *page)
{
	lockdep_assert_held(&page->node->reserve->lock);
	if (!page->user)
		return;
	page->user->dirty--;
	user_free_if_done(page->user);
	page->user = NULL;
}

/*
 * Guesses whether the lease is about to be closed. That usually happens soon after
 * its creator exits, once the children that inherited it have gone too. But a lease is
 * sealed in order to be shared, so a sealed one that outlives its creator is likely to
 * stay. A named one always stays.
 */
static bool owner_is_ending(struct pinned_owner *owner)
{
	struct task_struct *task;
	bool ending;

	if (READ_ONCE(owner->named))
		return false;
	rcu_read_lock();
	task = pid_task(owner->creator, PIDTYPE_TGID);
	if (task)
		ending = READ_ONCE(task->signal->flags) & SIGNAL_GROUP_EXIT;
	else
		ending = !READ_ONCE(owner->sealed);
	rcu_read_unlock();

	if (ending && !owner->orphaned) {
		owner->orphaned = true;
		owner->orphaned_at = jiffies;
	}
	return ending && time_before(jiffies, owner->orphaned_at + owner->reserve->wait);
}

/*
 * How many of @owner's pages on a node are likely to be back soon. Pages that
 * have already taken longer than reserve->wait are left out.
 */
unsigned long pinned_owner_returning(struct pinned_owner *owner, int node_id)
{
	unsigned long leased = owner->on_node[node_id].leased;
	unsigned long count = owner->on_node[node_id].pinned - owner->on_node[node_id].stuck;

	return leased && owner_is_ending(owner) ? count + leased : count;
}
