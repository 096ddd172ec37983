// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Who is charged for each leased or pinned page. All under reserve->lock. */
#include "internal.h"

#include <linux/pid.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

static struct pinned_user *user_get(struct pinned_reserve *reserve, kuid_t uid)
{
	struct pinned_user *user = xa_load(&reserve->users, __kuid_val(uid));

	if (!user) {
		user = kzalloc(sizeof(*user), GFP_KERNEL);
		if (!user)
			return NULL;
		user->uid = uid;
		if (xa_insert(&reserve->users, __kuid_val(uid), user, GFP_KERNEL)) {
			kfree(user);
			return NULL;
		}
	}
	user->nr_owners++;
	return user;
}

static void user_put(struct pinned_reserve *reserve, struct pinned_user *user)
{
	if (--user->nr_owners)
		return;
	xa_erase(&reserve->users, __kuid_val(user->uid));
	kfree(user);
}

/* An empty account for the calling process, charged to @uid; or NULL. */
struct pinned_owner *pinned_owner_create(struct pinned_reserve *reserve, kuid_t uid)
{
	struct pinned_owner *owner;

	owner = kzalloc(struct_size(owner, on_node, nr_node_ids), GFP_KERNEL_ACCOUNT);
	if (!owner)
		return NULL;

	mutex_lock(&reserve->lock);
	owner->user = user_get(reserve, uid);
	mutex_unlock(&reserve->lock);
	if (!owner->user) {
		kfree(owner);
		return NULL;
	}
	owner->reserve = reserve;
	owner->creator = get_pid(task_tgid(current));
	return owner;
}

static void owner_free_if_done(struct pinned_owner *owner)
{
	if (!owner->closed || owner->pages)
		return;
	user_put(owner->reserve, owner->user);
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
	owner->given_back_at = jiffies;
}

/* Stops counting a pinned @page. */
void pinned_owner_uncharge(struct pinned_page *page)
{
	struct pinned_owner *owner = page->owner;

	lockdep_assert_held(&owner->reserve->lock);
	page->owner = NULL;
	page->node->pinned--;
	owner->on_node[page->node->id].pinned--;
	owner->user->pages--;
	if (!--owner->pages)
		list_del(&owner->link);
	owner_free_if_done(owner);
}

/* Killed or exiting, and not yet done closing its files. */
static bool process_is_dying(struct pid *pid)
{
	struct task_struct *task;
	bool dying;

	rcu_read_lock();
	task = pid_task(pid, PIDTYPE_TGID);
	dying = task && (READ_ONCE(task->signal->flags) & SIGNAL_GROUP_EXIT) &&
		!(READ_ONCE(task->exit_state) && thread_group_empty(task));
	rcu_read_unlock();
	return dying;
}

/*
 * How many of @owner's pages on a node are likely to be back soon. A pin that
 * has outlasted one whole wait is not waited for again.
 */
unsigned long pinned_owner_returning(const struct pinned_owner *owner, int node_id)
{
	unsigned long leased = owner->on_node[node_id].leased;
	unsigned long count = 0;

	if (time_before(jiffies, owner->given_back_at + owner->reserve->wait))
		count += owner->on_node[node_id].pinned;
	if (leased && process_is_dying(owner->creator))
		count += leased;
	return count;
}
