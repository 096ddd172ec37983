#!/bin/bash
# SPDX-License-Identifier: MIT
# Usage: lint.sh WORK_DIR
# Runs checkpatch, sparse and the W=1 warnings on all kernel code.
set -euo pipefail
. tests/vm/common.sh

work=$1
source=$(tests/vm/kernels.sh source)
kernel=$(tests/vm/kernels.sh 6.12)

rm -rf "$work"
modules_copy "$work"
find "$work" \( -name '*.mod.c' -o -name features.h \) -delete

# clang-format owns the layout, and the UAPI header cannot use BIT().
(cd "$work" && "$source/scripts/checkpatch.pl" --no-tree --quiet --strict --terse --no-summary \
	--show-types --ignore PARENTHESIS_ALIGNMENT,BIT_MACRO --file ./*.[ch] ./*/*.[ch])

for dir in "$work" "$work/gup"; do
	module_build "$kernel/build" "$dir" W=1 C=1 2>&1
done | tee "$work/sparse.log" | { grep -F "$(realpath "$work")" || true; }
# What sparse says of the kernel's own headers is not ours to fix.
! grep -qE "^$(realpath "$work").*(warning|error):" "$work/sparse.log"
