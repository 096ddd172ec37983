/* SPDX-License-Identifier: MIT */
/* The seam between a pool and its source of memory, the host or a device. */
#ifndef PINNED_POOL_SOURCE_H
#define PINNED_POOL_SOURCE_H

#include "base/settings.h"
#include "base/span.h"
#include "pinned.h"
#include "sys/driver.h"
#include "sys/meter.h"

#define SOURCE_GRAIN (2 * MIB)

/* A pool's settings at one moment. The generation counts changes that make cached memory unfit. */
struct config {
	struct settings settings;
	unsigned int generation;
};

struct growth {
	struct config config;
	size_t size;
	const atomic_bool *cancel; /* set for a reserve, which yields to allocations */

	struct extent extent;
	struct obtained {
		enum pinned_backend backend;
		size_t page_size;
		int node;
		bool registered, locked;
		bool remappable; /* the pool fills this in */
	} obtained;
};

/* How a source likes to grow under the present settings. */
struct appetite {
	size_t unit; /* growth is a multiple of this */
	size_t reserve_step;
	unsigned int reserve_threads; /* steps that may overlap */
};

/* Memory that the source could still give, and what bounds it. */
struct supply {
	size_t available, total;
	char limit[320];
};

struct source {
	const struct source_ops *ops;
	struct pinned_pool *pool;
	struct meter meter;
	bool on_device;
	/* Releasing waits for kernels and stalls the process, so it is a last resort. */
	bool slow_release;
};

/* Called from any thread, several at once, with no lock held unless it says so. */
struct source_ops {
	/* The context that the pool belongs to, or NULL if it does without CUDA. */
	int (*context)(struct source *source, CUcontext *ctx);
	/* Checks settings before they take effect, and says how it will grow under them. */
	int (*configure)(struct source *source, const struct settings *settings,
			 struct appetite *appetite);
	int (*supply)(struct source *source, const struct config *config, struct supply *supply);

	/* Where growth would go on from, or 0. Quick, as the pool's lock is held. */
	uintptr_t (*frontier)(struct source *source, unsigned int generation);
	int (*grow)(struct source *source, struct growth *growth);
	/* On failure the memory is as it was. */
	int (*release)(struct source *source, const struct extent *extent);

	/* A second mapping of whole grains, coarsest first, that add up to @size. */
	int (*map)(struct source *source, const struct extent *extents, size_t count, size_t size,
		   uintptr_t *addr);
	/* @first is the first of the extents that were mapped. */
	int (*unmap)(struct source *source, const struct extent *first, uintptr_t addr,
		     size_t size);

	/* Optional. @extents are all mappings; no other operation runs meanwhile. */
	int (*grant)(struct source *source, int peer, const struct extent *extents, size_t count);
	/* Fills in device, threads and huge_bytes. */
	void (*describe)(struct source *source, struct pinned_stats *stats);
	void (*destroy)(struct source *source);
};

/* The pool owns @source from here on, also on failure. */
int pool_create(struct source *source, const struct settings *settings, struct pinned_pool **pool);

/* The source of a pool that this process may use; otherwise sets the error. */
int pool_source(struct pinned_pool *pool, struct source **source);

void pool_config(struct pinned_pool *pool, struct config *config);

/* Notes and logs a fallback, with the thread's last error as its cause. Only the first counts. */
void pool_fallback(struct pinned_pool *pool, enum pinned_fallback fallback,
		   enum pinned_log_level level, const char *consequence);

/*
 * Memory that the pool counts and tracks streams for, but does not carve. A
 * charge passes the cap check, and must be either adopted or given up.
 */
int pool_charge(struct pinned_pool *pool, size_t size);
void pool_uncharge(struct pinned_pool *pool, size_t size);
int pool_adopt(struct pinned_pool *pool, uintptr_t addr, size_t size,
	       const struct obtained *obtained);
/* Waits for the streams that use it. Its charge remains. */
int pool_disown(struct pinned_pool *pool, uintptr_t addr);

#endif
