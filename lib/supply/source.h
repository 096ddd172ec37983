/* SPDX-License-Identifier: MIT */
/* What a source of memory, the host or a device, does for a pool. It knows nothing of the pool. */
#ifndef PINNED_SUPPLY_SOURCE_H
#define PINNED_SUPPLY_SOURCE_H

#include "base/fallback.h"
#include "base/settings.h"
#include "base/span.h"
#include "gpu/driver.h"
#include "gpu/meter.h"

/* The smallest unit that any source grows by, or can map a second time. */
#define SOURCE_GRAIN (2 * MIB)

/* A pool's settings at one moment. The generation counts changes that make cached memory unfit. */
struct config {
	struct settings settings;
	unsigned int generation;
};

struct growth {
	struct config config;
	size_t size;
	size_t piece; /* a source that has the choice makes pieces of up to this size */
	bool apart; /* it should not adjoin other memory */
	const atomic_bool *cancel; /* set for a reserve, which yields to allocations */

	struct extent extent;
	struct obtained {
		enum pinned_backend backend;
		size_t page_size;
		int node;
		bool registered, locked;
		bool remappable; /* the supply fills this in */
	} obtained;
};

/* The steps in which a source grows under the present settings. */
struct increments {
	size_t unit; /* growth is a multiple of this */
	size_t reserve_step;
	unsigned int reserve_threads; /* steps that may overlap */
};

/* Memory that the source could still give, and what bounds it. */
struct availability {
	size_t available, total;
	char limit[320];
};

struct source {
	const struct source_ops *ops;
	struct meter meter;
	struct fallbacks fallbacks;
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
			 struct increments *increments);
	int (*available)(struct source *source, const struct config *config,
			 struct availability *availability);

	/* Where growth would go on from, or 0. Quick, as the pool's lock is held. */
	uintptr_t (*next_address)(struct source *source, unsigned int generation);
	int (*grow)(struct source *source, struct growth *growth);
	/* On failure the memory is as it was. */
	int (*release)(struct source *source, const struct extent *extent);

	/* Fills in remapping->addr. */
	int (*map)(struct source *source, struct remapping *remapping);
	int (*unmap)(struct source *source, const struct remapping *remapping);
	/* Optional. A block is going to use the first @size bytes of @mapping. */
	void (*use)(struct source *source, const struct remapping *mapping, size_t size);

	/* Optional. @extents are all mappings; no other operation runs meanwhile. */
	int (*grant)(struct source *source, int peer, const struct extent *extents, size_t count);
	/* Fills in device, threads and huge_bytes, and adds what it could not release. */
	void (*describe)(struct source *source, struct pinned_stats *stats);
	void (*destroy)(struct source *source);
};

#endif
