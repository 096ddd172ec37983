/* SPDX-License-Identifier: MIT */
/* What `pinned doctor` finds out about a machine. */
#ifndef PINNED_CLI_DOCTOR_H
#define PINNED_CLI_DOCTOR_H

#include "base/error.h"
#include "gpu/driver.h"

#define DOCTOR_FALLBACKS 9
#define DOCTOR_MAX_CHECKS (CUDA_MAX_DEVICES + 16)

enum verdict {
	VERDICT_OK,
	VERDICT_NOTE, /* something optional is not in use */
	VERDICT_WARNING, /* pools work, but worse than they could */
	VERDICT_FAILED,
};

struct check {
	char name[16];
	enum verdict verdict;
	char detail[ERROR_MAX];
	char remedy[ERROR_MAX]; /* or empty */
};

struct doctor_gpu {
	char name[128];
	char bus[32];
	size_t bytes;
	int node;
};

/* What became of a small pool, made for the purpose. */
struct trial {
	int err;
	char error[ERROR_MAX];
	struct pinned_stats stats;
};

struct doctor {
	struct trial host, device;
	bool device_tried;
	char reasons[DOCTOR_FALLBACKS][ERROR_MAX]; /* by bit of enum pinned_fallback, or empty */

	int gpu_count;
	struct doctor_gpu gpus[CUDA_MAX_DEVICES];
	size_t check_count;
	struct check checks[DOCTOR_MAX_CHECKS];
};

/* Fills in the checks and the GPUs, given the trials. */
void doctor_check(struct doctor *doctor);

#endif
