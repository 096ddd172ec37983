/* SPDX-License-Identifier: MIT */
/* What the program gets in place of the driver's calls, once the driver has been found. */
#ifndef PINNED_PRELOAD_SERVE_H
#define PINNED_PRELOAD_SERVE_H

#include "preload/driver.h"

#define SERVE_DECLARE(member, symbol, name, version, parameters, arguments) \
	CUresult serve_##member parameters;

MEMORY_CALLS(SERVE_DECLARE)
CONTEXT_CALLS(SERVE_DECLARE)

#endif
