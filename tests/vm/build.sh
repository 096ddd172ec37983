#!/bin/bash
# SPDX-License-Identifier: MIT
# Usage: build.sh WORK_DIR
# Checks of how the module builds and installs, which need no guest.
set -uo pipefail
. tests/vm/common.sh

mkdir -p "$1"
work=$(realpath "$1")

install_into() {
	env -u MAKEFLAGS make -s install-kmod DESTDIR="$1" PREFIX=/usr
}

# Debian's 6.1 with vm_flags_set() of 6.3 added.
installed_source_builds_on_a_backported_kernel() {
	local kernel dir=$work/backport

	kernel=$(tests/vm/kernels.sh 6.1)
	install_into "$dir"
	mkdir -p "$dir/include/linux"
	cp "$kernel"/root/usr/src/*-common/include/linux/mm.h "$dir/include/linux"
	sed -i '/^static inline void vma_set_anonymous/i\
static inline void vm_flags_set(struct vm_area_struct *vma, unsigned long flags)\
{\
	vma->vm_flags |= flags;\
}' "$dir/include/linux/mm.h"

	module_build "$kernel/build" "$dir"/usr/src/pinned-*
	[[ $(cat "$dir"/usr/src/pinned-*/features.h) != *HAVE_VM_FLAGS_SET* ]]
	module_build "$kernel/build" "$dir"/usr/src/pinned-* CC="gcc-12 -I$dir/include"
	grep HAVE_VM_FLAGS_SET "$dir"/usr/src/pinned-*/features.h
}

# Debian's 6.1 with sysfs_emit() of 5.10 taken away.
build_names_the_oldest_kernel() {
	local kernel dir=$work/old

	kernel=$(tests/vm/kernels.sh 6.1)
	install_into "$dir"
	mkdir -p "$dir/include/linux"
	sed 's/sysfs_emit(/sysfs_emit_hidden(/' "$kernel"/root/usr/src/*-common/include/linux/sysfs.h \
		>"$dir/include/linux/sysfs.h"
	module_build "$kernel/build" "$dir"/usr/src/pinned-* CC="gcc-12 -I$dir/include" \
		2>"$dir/errors" && return 1
	grep -m 1 'error:' "$dir/errors" | grep 'needs Linux 5.10'
}

no_version_number_is_consulted() {
	! grep -E 'LINUX_VERSION|KERNEL_VERSION|PATCHLEVEL' kmod/*.[ch] kmod/Kbuild
}

install_keeps_edited_options() {
	local dir=$work/again

	install_into "$dir"
	echo 'options pinned reserve=4G' >"$dir/etc/modprobe.d/pinned.conf"
	install_into "$dir"
	grep reserve=4G "$dir/etc/modprobe.d/pinned.conf"
	cmp kmod/dkms.conf "$dir"/usr/src/pinned-*/dkms.conf
}

rm -rf "${work:?}"/*
for test in installed_source_builds_on_a_backported_kernel build_names_the_oldest_kernel \
	no_version_number_is_consulted install_keeps_edited_options; do
	(
		set -ex
		"$test"
	) >"$work/log" 2>&1
	# shellcheck disable=SC2181 # `if (...)` would switch off set -e
	if (($? == 0)); then
		echo "ok   build: $test"
	else
		echo "FAIL build: $test"
		sed 's/^/       /' "$work/log"
	fi
done
