#!/bin/sh
# SPDX-License-Identifier: MIT
# Runs a command without address randomization, where that is allowed: the sanitizers of
# Debian 12's compilers crash at random on kernels that use 32 random bits.
if setarch -R true 2>/dev/null; then
	exec setarch -R "$@"
fi
exec "$@"
