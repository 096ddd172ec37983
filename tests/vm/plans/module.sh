# SPDX-License-Identifier: MIT
# shellcheck shell=sh
# The module alone, on every kernel.

if [ "$KERNEL" = debug ]; then
	run kunit test-kunit
else
	run boot test-boot
fi
run load test-load
run command test-command

insmod "/lib/modules/$(uname -r)/updates/pinned_gup.ko"
module-load
for suite in ioctl map return admin stress; do
	run $suite test_$suite
done
run unload rmmod pinned
