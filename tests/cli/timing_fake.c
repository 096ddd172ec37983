// SPDX-License-Identifier: MIT
/* Linked into a copy of the command, so that tests can take `pinned bench` down its GPU paths. */
#include <stdbool.h>

bool never_fake(void) __asm__("__wrap_gpu_is_fake");

bool never_fake(void)
{
	return false;
}
