/* SPDX-License-Identifier: MIT */
/*
 * Slack for sizes that keep growing. A buffer that grows a little at every step never
 * fits where it was before, so each step would need new memory or a new view. Once that
 * is seen, its blocks are rounded up to the top of a geometric size class.
 */
#ifndef PINNED_POOL_SLACK_H
#define PINNED_POOL_SLACK_H

#include "base/util.h"

/* Enough for eight classes in every doubling, from 1 MiB to the largest block. */
#define SLACK_CLASSES (8 * 26)

struct slack {
	bool given; /* some live block may have slack */
	unsigned int bits; /* a doubling has 2^bits classes */
	struct size_class {
		size_t largest;
		unsigned int rises; /* misses that were larger than all before */
		unsigned int rests; /* requests since the latest that was */
	} classes[SLACK_CLASSES];
};

/* What a block of @size should be given. @missed: idle memory could not serve it. */
size_t slack_size(struct slack *slack, size_t size, bool missed);

/* Forgets what has been seen growing. */
void slack_forget(struct slack *slack);

#endif
