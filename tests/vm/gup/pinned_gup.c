// SPDX-License-Identifier: GPL-2.0 OR MIT
/* For tests only: pins user memory the way NVIDIA's driver registers it. */
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "pinned_gup.h"

struct pin {
	long count;
	struct page *pages[];
};

static long gup_pin(struct file *file, struct gup_range __user *urange)
{
	struct gup_range range;
	struct pin *pin;
	long count;

	if (copy_from_user(&range, urange, sizeof(range)))
		return -EFAULT;
	count = range.size >> PAGE_SHIFT;
	if (file->private_data || count > INT_MAX)
		return -EINVAL;
	pin = kvzalloc(struct_size(pin, pages, count), GFP_KERNEL);
	if (!pin)
		return -ENOMEM;

	/* It falls back on pin_user_pages(), whose own signature varies between kernels. */
	pin->count =
		pin_user_pages_fast(range.address, count, FOLL_WRITE | FOLL_LONGTERM, pin->pages);
	if (pin->count != count) {
		if (pin->count > 0)
			unpin_user_pages(pin->pages, pin->count);
		kvfree(pin);
		return -EFAULT;
	}
	file->private_data = pin;
	return 0;
}

static long gup_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	struct pin *pin = file->private_data;
	long i;

	if (cmd == GUP_PIN)
		return gup_pin(file, (void __user *)arg);
	if (!pin || (cmd != GUP_FILL && cmd != GUP_EXPECT))
		return -EINVAL;

	for (i = 0; i < pin->count; i++) {
		if (cmd == GUP_FILL)
			memset(page_address(pin->pages[i]), arg, PAGE_SIZE);
		else if (memchr_inv(page_address(pin->pages[i]), arg, PAGE_SIZE))
			return -EILSEQ;
		cond_resched();
	}
	return 0;
}

static int gup_open(struct inode *inode, struct file *file)
{
	file->private_data = NULL;
	return 0;
}

static int gup_release(struct inode *inode, struct file *file)
{
	struct pin *pin = file->private_data;

	if (pin)
		unpin_user_pages_dirty_lock(pin->pages, pin->count, true);
	kvfree(pin);
	return 0;
}

static const struct file_operations gup_fops = {
	.owner = THIS_MODULE,
	.open = gup_open,
	.unlocked_ioctl = gup_ioctl,
	.release = gup_release,
};

static struct miscdevice gup_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "pinned_gup",
	.fops = &gup_fops,
	.mode = 0666,
};
module_misc_device(gup_device);

MODULE_DESCRIPTION("Long-term pins for the tests of pinned.ko");
MODULE_LICENSE("Dual MIT/GPL");
