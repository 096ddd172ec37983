// SPDX-License-Identifier: GPL-2.0 OR MIT
/* What an administrator sees: /sys/kernel/pinned and /proc/driver/pinned{,_names}. */
#include "internal.h"

#include <linux/cred.h>
#include <linux/fs.h>
#include <linux/kobject.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>
#include <linux/string.h>
#include <linux/sysfs.h>

#define OWNERS_PATH "driver/pinned"
#define NAMES_PATH "driver/pinned_names"

static struct pinned_reserve *reserve;
static struct kobject *root_kobj;

static struct pinned_node *node_of(const struct kobject *kobj)
{
	int id;

	for_each_node_mask(id, reserve->node_mask)
		if (reserve->nodes[id]->kobj == kobj)
			break;
	return reserve->nodes[id];
}

/* A consistent copy of a node's counts, as sysfs names them. */
struct node_counts {
	unsigned long reserved, target, free, leased, dirty;
};

static struct node_counts node_counts(const struct kobject *kobj)
{
	const struct pinned_node *node = node_of(kobj);
	struct node_counts counts;

	mutex_lock(&reserve->lock);
	counts.reserved = pinned_node_held(node);
	counts.target = node->target;
	counts.free = node->free;
	counts.leased = node->leased;
	counts.dirty = node->pinned + node->dirty;
	mutex_unlock(&reserve->lock);
	return counts;
}

static ssize_t bytes_emit(char *buf, unsigned long pages)
{
	return sysfs_emit(buf, "%llu\n", pinned_bytes(pages));
}

static ssize_t reserved_bytes_show(struct kobject *kobj, struct kobj_attribute *attr, char *buf)
{
	return bytes_emit(buf, node_counts(kobj).reserved);
}

static ssize_t target_bytes_show(struct kobject *kobj, struct kobj_attribute *attr, char *buf)
{
	return bytes_emit(buf, node_counts(kobj).target);
}

static ssize_t free_bytes_show(struct kobject *kobj, struct kobj_attribute *attr, char *buf)
{
	return bytes_emit(buf, node_counts(kobj).free);
}

static ssize_t leased_bytes_show(struct kobject *kobj, struct kobj_attribute *attr, char *buf)
{
	return bytes_emit(buf, node_counts(kobj).leased);
}

static ssize_t dirty_bytes_show(struct kobject *kobj, struct kobj_attribute *attr, char *buf)
{
	return bytes_emit(buf, node_counts(kobj).dirty);
}

/* The parser would stop at a NUL: "16G" in UTF-16 must not be taken for "1". */
static bool text_is_whole(const char *buf, size_t len)
{
	size_t end = strnlen(buf, len);

	return !memchr_inv(buf + end, 0, len - end);
}

static ssize_t reserved_bytes_store(struct kobject *kobj, struct kobj_attribute *attr,
				    const char *buf, size_t len)
{
	struct pinned_node *node = node_of(kobj);
	unsigned long pages;
	int err = text_is_whole(buf, len) ? pinned_parse_size(buf, &pages) : -EINVAL;

	if (err)
		return err;
	err = pinned_node_resize(node, pages);
	pinned_scrub_wait(node);
	return err ?: len;
}

static struct kobj_attribute reserved_bytes_attr = __ATTR_RW(reserved_bytes);
static struct kobj_attribute target_bytes_attr = __ATTR_RO(target_bytes);
static struct kobj_attribute free_bytes_attr = __ATTR_RO(free_bytes);
static struct kobj_attribute leased_bytes_attr = __ATTR_RO(leased_bytes);
static struct kobj_attribute dirty_bytes_attr = __ATTR_RO(dirty_bytes);

static struct attribute *node_attrs[] = {
	&reserved_bytes_attr.attr, &target_bytes_attr.attr, &free_bytes_attr.attr,
	&leased_bytes_attr.attr,   &dirty_bytes_attr.attr,  NULL,
};

static const struct attribute_group node_group = {
	.attrs = node_attrs,
};

static ssize_t user_quota_bytes_show(struct kobject *kobj, struct kobj_attribute *attr, char *buf)
{
	unsigned long quota = READ_ONCE(reserve->user_quota);

	return quota == PINNED_UNLIMITED ? sysfs_emit(buf, "max\n") : bytes_emit(buf, quota);
}

static ssize_t user_quota_bytes_store(struct kobject *kobj, struct kobj_attribute *attr,
				      const char *buf, size_t len)
{
	unsigned long quota;
	int err = text_is_whole(buf, len) ? pinned_parse_quota(buf, &quota) : -EINVAL;

	if (err)
		return err;
	mutex_lock(&reserve->lock);
	WRITE_ONCE(reserve->user_quota, quota);
	mutex_unlock(&reserve->lock);
	return len;
}

static struct kobj_attribute user_quota_bytes_attr = __ATTR_RW(user_quota_bytes);

/* The tables are in /proc, since a sysfs file holds one value and Secure Boot disables debugfs. */
static void *owners_start(struct seq_file *m, loff_t *pos)
{
	mutex_lock(&reserve->lock);
	return seq_list_start_head(&reserve->owners, *pos);
}

static void *owners_next(struct seq_file *m, void *v, loff_t *pos)
{
	return seq_list_next(v, &reserve->owners, pos);
}

static void owners_stop(struct seq_file *m, void *v)
{
	mutex_unlock(&reserve->lock);
}

static void owner_show(struct seq_file *m, const struct pinned_owner *owner)
{
	uid_t uid = from_kuid_munged(seq_user_ns(m), owner->user->uid);
	/* Show 0 for a process that has gone, as its PID may have been reused. */
	pid_t pid = pid_has_task(owner->creator, PIDTYPE_TGID) ? pid_vnr(owner->creator) : 0;
	int id;

	for_each_node_mask(id, reserve->node_mask) {
		u64 leased = pinned_bytes(owner->on_node[id].leased);
		u64 pinned = pinned_bytes(owner->on_node[id].pinned);

		if (leased || pinned)
			seq_printf(m, "%lu %u %d %d %llu %llu\n", owner->id, uid, pid, id, leased,
				   pinned);
	}
}

static int owners_show(struct seq_file *m, void *v)
{
	if (v == &reserve->owners)
		seq_puts(m, "inode uid pid node leased_bytes pinned_bytes\n");
	else
		owner_show(m, list_entry(v, struct pinned_owner, link));
	return 0;
}

static const struct seq_operations owners_seq_ops = {
	.start = owners_start,
	.next = owners_next,
	.stop = owners_stop,
	.show = owners_show,
};

static void *names_start(struct seq_file *m, loff_t *pos)
{
	mutex_lock(&reserve->names_lock);
	return seq_list_start_head(&reserve->names, *pos);
}

static void *names_next(struct seq_file *m, void *v, loff_t *pos)
{
	return seq_list_next(v, &reserve->names, pos);
}

static void names_stop(struct seq_file *m, void *v)
{
	mutex_unlock(&reserve->names_lock);
}

/* The host sees every scope, and a container its own. */
static void name_show(struct seq_file *m, const struct pinned_name *name)
{
	struct user_namespace *ns = seq_user_ns(m);

	if (current_user_ns() != &init_user_ns && !uid_eq(name->scope, pinned_current_scope()))
		return;
	seq_printf(m, "%s %u %u %u %04o %lld %lu\n", name->text, from_kuid_munged(ns, name->scope),
		   from_kuid_munged(ns, name->uid), from_kgid_munged(ns, name->gid), name->mode,
		   i_size_read(file_inode(name->file)), name->owner->id);
}

static int names_show(struct seq_file *m, void *v)
{
	if (v == &reserve->names)
		seq_puts(m, "name scope uid gid mode bytes inode\n");
	else
		name_show(m, list_entry(v, struct pinned_name, link));
	return 0;
}

static const struct seq_operations names_seq_ops = {
	.start = names_start,
	.next = names_next,
	.stop = names_stop,
	.show = names_show,
};

static int tables_create(void)
{
	if (!proc_create_seq(OWNERS_PATH, 0444, NULL, &owners_seq_ops))
		return -ENOMEM;
	if (proc_create_seq(NAMES_PATH, 0444, NULL, &names_seq_ops))
		return 0;
	remove_proc_entry(OWNERS_PATH, NULL);
	return -ENOMEM;
}

static int kobjects_create(void)
{
	char name[16];
	int id, err;

	root_kobj = kobject_create_and_add("pinned", kernel_kobj);
	if (!root_kobj)
		return -ENOMEM;
	for_each_node_mask(id, reserve->node_mask) {
		struct pinned_node *node = reserve->nodes[id];

		snprintf(name, sizeof(name), "node%d", id);
		node->kobj = kobject_create_and_add(name, root_kobj);
		if (!node->kobj)
			return -ENOMEM;
		err = sysfs_create_group(node->kobj, &node_group);
		if (err)
			return err;
	}
	return sysfs_create_file(root_kobj, &user_quota_bytes_attr.attr);
}

/* kobject_del() waits for readers and writers. kobject_put() alone might return before them. */
static void kobjects_remove(void)
{
	int id;

	for_each_node_mask(id, reserve->node_mask) {
		kobject_del(reserve->nodes[id]->kobj);
		kobject_put(reserve->nodes[id]->kobj);
	}
	kobject_del(root_kobj);
	kobject_put(root_kobj);
}

int pinned_sysfs_create(struct pinned_reserve *shown)
{
	int err;

	reserve = shown;
	err = kobjects_create();
	if (!err)
		err = tables_create();
	if (err)
		kobjects_remove();
	return err;
}

void pinned_sysfs_remove(void)
{
	remove_proc_entry(NAMES_PATH, NULL);
	remove_proc_entry(OWNERS_PATH, NULL);
	kobjects_remove();
}
