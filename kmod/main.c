// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The module's parameters, and /dev/pinned. */
#include "internal.h"

#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/slab.h>

#define WAIT_MS_MAX 600000

static char *reserve_param = "";
module_param_named(reserve, reserve_param, charp, 0444);
MODULE_PARM_DESC(reserve, "Size to hold on each node with memory (4G), or by node (0:4G,1:2G)");

static char *user_quota = "max";
module_param(user_quota, charp, 0444);
MODULE_PARM_DESC(user_quota, "Size that one user may hold (default: max)");

static unsigned int wait_ms = 10000;
module_param(wait_ms, uint, 0444);
MODULE_PARM_DESC(wait_ms, "Longest wait for pages that are on their way back (default: 10000)");

static struct pinned_reserve *reserve;

static long device_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	void __user *uargs = (void __user *)arg;

	switch (cmd) {
	case PINNED_IOC_LEASE:
		return pinned_lease_create(reserve, uargs);
	case PINNED_IOC_OPEN:
		return pinned_name_open(reserve, uargs);
	case PINNED_IOC_UNLINK:
		return pinned_name_unlink(reserve, uargs);
	default:
		return -ENOTTY;
	}
}

static const struct file_operations device_fops = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = device_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

/* Only root can open it until the udev rule gives it to the group "pinned". */
static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "pinned",
	.fops = &device_fops,
	.mode = 0600,
};

static int __init params_parse(unsigned long *targets)
{
	const char *mistake = pinned_parse_reserve(reserve_param, &reserve->node_mask, targets);

	if (mistake) {
		pr_err("reserve=%s: %s\n", reserve_param, mistake);
		return -EINVAL;
	}
	if (pinned_parse_quota(user_quota, &reserve->user_quota)) {
		pr_err("user_quota=%s: expected a size such as 4G, or max\n", user_quota);
		return -EINVAL;
	}
	if (wait_ms > WAIT_MS_MAX) {
		pr_err("wait_ms=%u: at most %u\n", wait_ms, WAIT_MS_MAX);
		return -EINVAL;
	}
	reserve->wait = msecs_to_jiffies(wait_ms);
	return 0;
}

/* The module loads even if it gets less than was asked for: a smaller reserve is still useful. */
static void __init reserve_fill(const unsigned long *targets)
{
	int id;

	for_each_node_mask(id, reserve->node_mask) {
		struct pinned_node *node = reserve->nodes[id];

		if (pinned_node_resize(node, targets[id]))
			pr_warn("node %d: reserved only %llu of %llu MiB\n", id,
				pinned_bytes(node->target) >> 20, pinned_bytes(targets[id]) >> 20);
	}
	for_each_node_mask(id, reserve->node_mask)
		pinned_scrub_wait(reserve->nodes[id]);
}

static int __init params_apply(void)
{
	unsigned long *targets = kcalloc(nr_node_ids, sizeof(*targets), GFP_KERNEL);
	int err;

	if (!targets)
		return -ENOMEM;
	err = params_parse(targets);
	if (!err)
		reserve_fill(targets);
	kfree(targets);
	return err;
}

static int __init pinned_init(void)
{
	int err;

	reserve = pinned_reserve_create();
	if (!reserve)
		return -ENOMEM;
	err = params_apply();
	if (err)
		goto err_reserve;
	err = pinned_sysfs_create(reserve);
	if (err)
		goto err_reserve;
	err = misc_register(&device);
	if (err)
		goto err_sysfs;
	return 0;

err_sysfs:
	pinned_sysfs_remove();
err_reserve:
	pinned_reserve_destroy(reserve);
	return err;
}
module_init(pinned_init);

static void __exit pinned_exit(void)
{
	misc_deregister(&device);
	pinned_sysfs_remove();
	pinned_reserve_destroy(reserve);
}
module_exit(pinned_exit);

MODULE_DESCRIPTION("A reserve of zeroed huge pages for pinned memory");
MODULE_LICENSE("Dual MIT/GPL");
