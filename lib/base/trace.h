/* SPDX-License-Identifier: MIT */
/* The log of a pool's calls, in RMM's CSV format. Rows are not buffered, so a crash loses none. */
#ifndef PINNED_BASE_TRACE_H
#define PINNED_BASE_TRACE_H

#include <stdatomic.h>

#include "base/util.h"

struct trace {
	pthread_mutex_t lock;
	int fd;
	int err;
	atomic_bool on;
};

#define TRACE_INIT ((struct trace){ .lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1 })

/* Sends further rows to a duplicate of @fd. With -1 it stops, and reports any failed write. */
int trace_switch(struct trace *trace, int fd);
void trace_destroy(struct trace *trace);

/* Call with trace->lock held. */
void trace_write(struct trace *trace, const char *action, const void *ptr, size_t size,
		 const void *stream);

#endif
