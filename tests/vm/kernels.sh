#!/bin/bash
# SPDX-License-Identifier: MIT
# Prepares a guest kernel in the cache and prints its folder, which holds:
#
#   vmlinuz   the image
#   build/    what `make -C` needs to build a module for it
#   root/     its unpacked packages (stock kernels), or its source (debug)
#
# `source` and `systemd` give the folder of that unpacked package instead.
# Kernels are only ever unpacked, never installed on this machine.
#
# usage: kernels.sh debug | 6.1 | 6.1.0-47 | 6.12 | source | systemd
set -euo pipefail

here=$(dirname "$(readlink -f "$0")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/libpinned

PACKAGES=(qemu-system-x86 busybox-static cpio kmod e2fsprogs xz-utils build-essential flex bison
	bc libelf-dev libssl-dev libdw1 sparse perl libsystemd-shared)

say() {
	echo "kernels.sh: $*" >&2
}

apt_update() {
	local apt=(apt-get -o DPkg::Lock::Timeout=600 -qq update)

	if ((EUID == 0)); then "${apt[@]}"; else sudo "${apt[@]}"; fi >&2
}

package_field() {
	apt-cache show --no-all-versions "$1" 2>/dev/null | sed -n "s/^$2: //p"
}

# Debian drops superseded kernels, so a version that is not cached yet needs fresh lists.
package_version() {
	[ -e "$cache/$2-$(package_field "$1" Version)/ready" ] || apt_update || true
	package_field "$1" Version | grep . || {
		say "apt has no $1: the guests need Debian 12 with its security archive"
		return 1
	}
}

# The dependencies of package $1 whose names match $2.
package_depends() {
	package_field "$1" Depends | tr ',|' '\n' | awk '{ print $1 }' | grep -E "$2"
}

packages_unpack() {
	local dest=$1 deb

	shift
	mkdir -p "$dest/debs"
	(cd "$dest/debs" && apt-get -o APT::Sandbox::User=root -qq download "$@" >&2)
	for deb in "$dest"/debs/*.deb; do
		dpkg -x "$deb" "$dest"
	done
	rm -r "$dest/debs"
}

# Runs the command on folder $1 unless that has been done, and prints the folder.
once() {
	local dir=$1

	shift
	(
		flock 9
		[ ! -e "$dir/ready" ] || exit 0
		rm -rf "$dir"
		mkdir "$dir"
		"$@" "$dir"
		touch "$dir/ready"
	) 9>"$dir.lock" >&2
	echo "$dir"
}

stock_unpack() {
	local suffix=$1 dir=$2 image headers support release

	# A series' package only points to its newest release.
	image=$(package_depends "linux-image-$suffix" '^linux-image') || image=linux-image-$suffix
	headers=${image/image/headers}
	mapfile -t support < <(package_depends "$headers" '^linux-(headers|kbuild)')
	release=${image#linux-image-}
	say "unpacking $image"
	packages_unpack "$dir/root" "$image" "$headers" "${support[@]}"

	# The headers expect to be installed under /usr/src.
	sed -i "s| /usr/src/| $dir/root/usr/src/|" "$dir/root/usr/src/$headers/Makefile"
	[ -d "$dir/root/lib" ] || ln -s usr/lib "$dir/root/lib"
	depmod -b "$dir/root" "$release"
	ln -s "root/boot/vmlinuz-$release" "$dir/vmlinuz"
	ln -s "root/usr/src/$headers" "$dir/build"
}

source_unpack() {
	local dir=$1

	say "unpacking linux-source-6.12"
	packages_unpack "$dir/package" linux-source-6.12
	tar -C "$dir" --strip-components=1 -xf "$dir"/package/usr/src/linux-source-6.12.tar.xz \
		--exclude='*/drivers/gpu/drm/amd/include' --exclude='*/boot/dts'
	rm -r "$dir/package"
}

systemd_unpack() {
	packages_unpack "$1" systemd libsystemd-shared udev
}

debug_build() {
	local source=$1 dir=$2 lost
	local make=(make -s -C "$source" O="$dir/build")

	say "building the debug kernel, once: 10 to 20 minutes on two cores"
	unset MAKEFLAGS MAKELEVEL MFLAGS
	"${make[@]}" tinyconfig >/dev/null
	"$source/scripts/kconfig/merge_config.sh" -m -O "$dir/build" "$dir/build/.config" \
		"$here/kernel-debug.config" >/dev/null
	"${make[@]}" olddefconfig
	if lost=$(grep '^CONFIG' "$here/kernel-debug.config" | grep -vxFf "$dir/build/.config"); then
		say "these options did not take: $lost"
		return 1
	fi
	"${make[@]}" -j"$(nproc)" bzImage modules >"$dir/build.log" 2>&1 || {
		tail -n 30 "$dir/build.log"
		return 1
	}
	ln -s build/arch/x86/boot/bzImage "$dir/vmlinuz"
	ln -s "$source" "$dir/root"
}

stock_prepare() {
	local version

	version=$(package_version "linux-image-$1" stock)
	once "$cache/stock-$version" stock_unpack "$1"
}

# For the boot test. Installing udev would change how this machine treats its devices.
systemd_prepare() {
	local version

	version=$(package_version systemd systemd)
	once "$cache/systemd-$version" systemd_unpack
}

source_prepare() {
	local version

	version=$(package_version linux-source-6.12 source)
	once "$cache/source-$version" source_unpack
}

debug_prepare() {
	local source sum

	source=$(source_prepare)
	sum=$(sha256sum <"$here/kernel-debug.config")
	once "$cache/debug-${source##*/source-}-${sum:0:12}" debug_build "$source"
}

shopt -s inherit_errexit
export PATH=$PATH:/usr/sbin:/sbin
# Guests start side by side, and apt knows no package while another caller refreshes its lists.
mkdir -p "$cache"
exec 8>"$cache/kernels.lock"
flock 8
"$here/../../tools/dev/install-debs.sh" "${PACKAGES[@]}" >&2
case ${1-} in
debug) debug_prepare ;;
6.1) stock_prepare amd64 ;;
6.1.0-47) stock_prepare 6.1.0-47-amd64 ;;
6.12) stock_prepare 6.12-amd64 ;;
source) source_prepare ;;
systemd) systemd_prepare ;;
*)
	say "usage: kernels.sh debug | 6.1 | 6.1.0-47 | 6.12 | source | systemd"
	exit 2
	;;
esac
