/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* /dev/pinned_gup: each open file holds one pin, until it is closed. */
#ifndef PINNED_GUP_H
#define PINNED_GUP_H

#include <linux/ioctl.h>
#include <linux/types.h>

struct gup_range {
	__u64 address;
	__u64 size;
};

#define GUP_PIN _IOW('g', 0xe0, struct gup_range)
/* These take a byte, and reach the pages as a device would: not through any mapping. */
#define GUP_FILL _IO('g', 0xe1)
#define GUP_EXPECT _IO('g', 0xe2) /* EILSEQ unless every byte equals it */

#endif
