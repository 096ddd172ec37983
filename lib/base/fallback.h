/* SPDX-License-Identifier: MIT */
/* What a pool wanted and had to do without, and why. Needs no lock. */
#ifndef PINNED_BASE_FALLBACK_H
#define PINNED_BASE_FALLBACK_H

#include <stdatomic.h>

#include "pinned.h"

#define FALLBACK_KINDS 10

struct fallbacks {
	atomic_uint taken; /* every enum pinned_fallback so far */
	_Atomic(char *) reasons[FALLBACK_KINDS];
};

/* Notes and logs a fallback, with the thread's last error as its cause. Only the first counts. */
void fallback_take(struct fallbacks *fallbacks, enum pinned_fallback fallback,
		   enum pinned_log_level level, const char *consequence);

/* NULL unless @fallback is a single one that was taken. */
const char *fallback_reason(struct fallbacks *fallbacks, enum pinned_fallback fallback);

void fallbacks_destroy(struct fallbacks *fallbacks);

#endif
