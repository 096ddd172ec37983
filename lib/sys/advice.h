/* SPDX-License-Identifier: MIT */
/* The advice for madvise() that older C libraries do not name. */
#ifndef PINNED_SYS_ADVICE_H
#define PINNED_SYS_ADVICE_H

#include <sys/mman.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#endif
