# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Sourced by the scripts of this folder, which run from the top of the checkout.

# Usage: modules_copy DIR
# Kbuild writes beside the sources, so each kernel gets a copy of them.
modules_copy() {
	mkdir -p "$1/kunit" "$1/gup"
	cp -p kmod/Kbuild kmod/*.[ch] "$1"
	cp -p kmod/kunit/Kbuild kmod/kunit/*.c "$1/kunit"
	cp -p tests/vm/gup/Kbuild tests/vm/gup/*.[ch] "$1/gup"
}

# Usage: module_build KERNEL_BUILD_DIR MODULE_DIR [MAKE_ARGUMENT]...
module_build() {
	env -u MAKEFLAGS -u MAKELEVEL make -s -j"$(nproc)" -C "$1" M="$(realpath "$2")" \
		CONFIG_DEBUG_INFO_BTF_MODULES= KCFLAGS=-Werror "${@:3}" modules
}
