// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Names for sealed leases. A name is one more reference to the lease's file, so
 * it keeps the pages, their charge and this module for as long as it exists.
 */
#include "internal.h"

#include <linux/capability.h>
#include <linux/cred.h>
#include <linux/file.h>
#include <linux/fs.h>
#include <linux/slab.h>
#include <linux/string.h>
#include <linux/uaccess.h>
#include <linux/user_namespace.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

/*
 * Names are looked up within a scope, so that containers do not see each other's.
 * The scope is the host's user ID for root in the caller's user namespace. The
 * namespace itself would not do, as a container gets a new one when it restarts.
 */
kuid_t pinned_current_scope(void)
{
	kuid_t root = make_kuid(current_user_ns(), 0);

	return uid_valid(root) ? root : current_fsuid();
}

static bool name_is_valid(const char *text)
{
	size_t length = strnlen(text, PINNED_NAME_SIZE);

	return length && length < PINNED_NAME_SIZE && strspn(text, NAME_CHARACTERS) == length &&
	       text[0] != '.' && text[0] != '-';
}

static struct pinned_name *name_find(struct pinned_reserve *reserve, kuid_t scope, const char *text)
{
	struct pinned_name *name;

	lockdep_assert_held(&reserve->names_lock);
	list_for_each_entry(name, &reserve->names, link)
		if (uid_eq(name->scope, scope) && !strcmp(name->text, text))
			return name;
	return NULL;
}

static int name_add(struct pinned_owner *owner, struct file *file, const char *text, umode_t mode)
{
	struct pinned_name *name = kzalloc(sizeof(*name), GFP_KERNEL_ACCOUNT);
	struct pinned_reserve *reserve = owner->reserve;
	int err = 0;

	if (!name)
		return -ENOMEM;
	name->owner = owner;
	name->scope = pinned_current_scope();
	name->uid = current_fsuid();
	name->gid = current_fsgid();
	name->mode = mode;
	strscpy(name->text, text, sizeof(name->text));

	mutex_lock(&reserve->names_lock);
	if (owner->named) {
		err = -EMLINK;
	} else if (name_find(reserve, name->scope, text)) {
		err = -EEXIST;
	} else {
		name->file = get_file(file);
		WRITE_ONCE(owner->named, true);
		list_add_tail(&name->link, &reserve->names);
	}
	mutex_unlock(&reserve->names_lock);
	if (err)
		kfree(name);
	return err;
}

/* Root gets no exception, since the lease's creator could read whatever root put in it. */
static bool name_admits_caller(const struct pinned_name *name)
{
	return uid_eq(name->uid, current_fsuid()) || (name->mode == 0660 && in_group_p(name->gid));
}

static struct file *name_get_file(struct pinned_reserve *reserve, const char *text)
{
	struct pinned_name *name;
	struct file *file;

	mutex_lock(&reserve->names_lock);
	name = name_find(reserve, pinned_current_scope(), text);
	if (!name)
		file = ERR_PTR(-ENOENT);
	else if (!name_admits_caller(name))
		file = ERR_PTR(-EACCES);
	else
		file = get_file(name->file);
	mutex_unlock(&reserve->names_lock);
	return file;
}

static bool name_yields_to_caller(const struct pinned_name *name)
{
	struct user_namespace *ns = current_user_ns();

	return uid_eq(name->uid, current_fsuid()) ||
	       (kuid_has_mapping(ns, name->uid) && ns_capable(ns, CAP_SYS_ADMIN));
}

static int name_remove(struct pinned_reserve *reserve, kuid_t scope, const char *text)
{
	struct pinned_name *name;
	int err = 0;

	mutex_lock(&reserve->names_lock);
	name = name_find(reserve, scope, text);
	if (!name) {
		err = -ENOENT;
	} else if (!name_yields_to_caller(name)) {
		err = -EACCES;
	} else {
		list_del(&name->link);
		WRITE_ONCE(name->owner->named, false);
	}
	mutex_unlock(&reserve->names_lock);
	if (err)
		return err;
	fput(name->file);
	kfree(name);
	return 0;
}

static int name_args_get(struct pinned_name_args *args, struct pinned_name_args __user *uargs,
			 u32 known_flags)
{
	if (copy_from_user(args, uargs, sizeof(*args)))
		return -EFAULT;
	if ((args->flags & ~known_flags) ||
	    (args->scope && !(args->flags & PINNED_NAME_IN_SCOPE)) || args->pad ||
	    memchr_inv(args->reserved, 0, sizeof(args->reserved)))
		return -EINVAL;
	return name_is_valid(args->name) ? 0 : -EINVAL;
}

/* @file is @owner's lease, which is sealed and has no holes. */
long pinned_name_link(struct pinned_owner *owner, struct file *file,
		      struct pinned_name_args __user *uargs)
{
	struct pinned_name_args args;
	int err = name_args_get(&args, uargs, 0);

	if (err)
		return err;
	if (args.mode != 0600 && args.mode != 0660)
		return -EINVAL;
	return name_add(owner, file, args.name, args.mode);
}

long pinned_name_open(struct pinned_reserve *reserve, struct pinned_name_args __user *uargs)
{
	struct pinned_name_args args;
	int fd, err = name_args_get(&args, uargs, 0);
	struct file *file;

	if (err)
		return err;
	if (args.mode)
		return -EINVAL;
	fd = get_unused_fd_flags(O_CLOEXEC);
	if (fd < 0)
		return fd;
	file = name_get_file(reserve, args.name);
	if (IS_ERR(file)) {
		put_unused_fd(fd);
		return PTR_ERR(file);
	}
	fd_install(fd, file);
	return fd;
}

long pinned_name_unlink(struct pinned_reserve *reserve, struct pinned_name_args __user *uargs)
{
	struct pinned_name_args args;
	int err = name_args_get(&args, uargs, PINNED_NAME_IN_SCOPE);

	if (err)
		return err;
	if (args.mode)
		return -EINVAL;
	if (!(args.flags & PINNED_NAME_IN_SCOPE))
		return name_remove(reserve, pinned_current_scope(), args.name);
	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	return name_remove(reserve, make_kuid(&init_user_ns, args.scope), args.name);
}
