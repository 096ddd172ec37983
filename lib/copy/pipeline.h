/* SPDX-License-Identifier: MIT */
/* Moves one copy through a ring, as a single step of its stream. */
#ifndef PINNED_COPY_PIPELINE_H
#define PINNED_COPY_PIPELINE_H

#include "copy/legs.h"

/* Whether we can expect to be faster than the driver, which mostly depends on the helpers. */
bool pipeline_would_gain(const struct transfer *transfer);

/*
 * Call it between cuda_enter() and cuda_leave(). -EFAULT if the program's own handler would have to
 * deal with a fault. After another failure, a part may have been copied.
 */
int pipeline_run(struct transfer *transfer, struct ring *ring);

#endif
