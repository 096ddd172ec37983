#!/bin/bash
# SPDX-License-Identifier: MIT
# Prepares a guest kernel in the cache and prints its folder, which holds:
#
#   vmlinuz   the image
#   build/    what `make -C` needs to build a module for it
#   root/     its unpacked packages (stock kernels), or its source (debug)
#
# `oldest` is Debian 11's kernel, and `newest` the latest in Debian's unstable or experimental.
# `source` and `systemd` give the folder of that unpacked package instead.
# Kernels are only ever unpacked, never installed on this machine.
#
# usage: kernels.sh debug | 6.1 | 6.1.0-47 | 6.12 | oldest | newest | source | systemd
set -euo pipefail

here=$(dirname "$(readlink -f "$0")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/libpinned

PACKAGES=(qemu-system-x86 busybox-static cpio kmod e2fsprogs xz-utils build-essential flex bison
	bc libelf-dev libssl-dev libdw1 sparse perl libsystemd-shared)
KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg

say() {
	echo "kernels.sh: $*" >&2
}

apt_update() {
	local apt=(apt-get -o DPkg::Lock::Timeout=600 -qq update)

	if ((EUID == 0)); then "${apt[@]}"; else sudo "${apt[@]}"; fi >&2
}

# Containers switch apt's own cache file off, and each look-up then takes seconds.
package_field() {
	apt-cache -o "Dir::Cache::pkgcache=${APT_CONFIG:-$cache/apt}.pkgcache" \
		show --no-all-versions "$1" 2>/dev/null | sed -n "s/^$2: //p"
}

# Debian drops superseded kernels, so a version that is not cached yet needs fresh lists.
package_version() {
	local version

	version=$(package_field "$1" Version) || true
	if [ ! -e "$cache/$2-$version/ready" ]; then
		apt_update || true
		version=$(package_field "$1" Version) || true
	fi
	grep . <<<"$version" || {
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

# The package that has the kernel. A series' package only points to its newest release.
image_package() {
	package_depends "linux-image-$1" '^linux-image' || echo "linux-image-$1"
}

stock_unpack() {
	local suffix=$1 dir=$2 image headers support release

	image=$(image_package "$suffix")
	headers=${image/image/headers}
	mapfile -t support < <(
		package_depends "$headers" '^linux-(headers|kbuild)'
		package_depends "$image" '^linux-(base-|binary|modules)'
	)
	release=${image#linux-image-}
	say "unpacking $image"
	packages_unpack "$dir/root" "$image" "$headers" "${support[@]}"

	# The headers expect to be installed under /usr/src.
	sed -i "s|\([ =]\)/usr/src/|\1$dir/root/usr/src/|" "$dir/root/usr/src/$headers/Makefile"
	[ -d "$dir/root/lib" ] || ln -s usr/lib "$dir/root/lib"
	depmod -b "$dir/root" "$release"
	ln -sr "$(find "$dir/root" -type f -name 'vmlinuz*')" "$dir/vmlinuz"
	ln -s "root/usr/src/$headers" "$dir/build"
}

# From here on apt sees only these suites of Debian, and leaves this machine's own lists alone.
suites_use() {
	local dir=$cache/apt-$1 suite archive

	mkdir -p "$dir"/{lists,archives}/partial
	for suite; do
		archive=debian
		[[ $suite != *-security ]] || archive=debian-security
		echo "deb [signed-by=$KEYRING] http://deb.debian.org/$archive $suite main"
	done >"$dir/sources.list"
	# With one priority for all, the highest version wins, even in experimental.
	printf 'Package: *\nPin: release o=Debian\nPin-Priority: 500\n' >"$dir/preferences"
	printf '%s "%s";\n' Dir::Etc::SourceList "$dir/sources.list" Dir::Etc::SourceParts /dev/null \
		Dir::Etc::Preferences "$dir/preferences" Dir::State::Lists "$dir/lists" \
		Dir::State::Status /dev/null Dir::Cache "$dir" APT::Sandbox::User root >"$dir/apt.conf"
	export APT_CONFIG=$dir/apt.conf
	[ -n "$(find "$dir" -name updated -mtime -1)" ] || { apt-get -qq update >&2 && touch "$dir/updated"; }
}

# Another suite's kernel needs that suite's compiler, and both need its C library.
foreign_unpack() {
	local dir=$1 root=$1/root image tools program
	local libraries=$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu

	image=$(image_package amd64)
	mapfile -t tools < <(apt-get -s --no-install-recommends install "${image/image/headers}" |
		awk '$1 == "Inst" && $2 !~ /^linux-/ { print $2 }')
	packages_unpack "$root" "${tools[@]}"
	stock_unpack amd64 "$dir"
	find "$root"/usr/{bin,lib/gcc,libexec/gcc,lib/linux-kbuild-*} -type f -executable 2>/dev/null |
		while read -r program; do
			patchelf --print-interpreter "$program" &>/dev/null || continue
			patchelf --set-interpreter "$root/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2" "$program"
			patchelf --force-rpath --set-rpath "$libraries" "$program"
		done || true
	sed -i "s|\$(CROSS_COMPILE)gcc|$root/usr/bin/&|" "$dir/build/.kernelvariables"
	printf '%s\n' "LD = $root/usr/bin/x86_64-linux-gnu-ld" "export PATH := $root/usr/bin:\$(PATH)" \
		>>"$dir/build/.kernelvariables"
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

foreign_prepare() {
	"$here/../../tools/dev/install-debs.sh" patchelf >&2
	suites_use "$@"
	once "$cache/stock-$(package_field linux-image-amd64 Version)" foreign_unpack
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
	# The build is long and needs no apt, so other kernels need not wait for it.
	flock -u 8
	once "$cache/debug-${source##*/source-}-${sum:0:12}" debug_build "$source"
}

shopt -s inherit_errexit
export PATH=$PATH:/usr/sbin:/sbin
# Guests start side by side, and apt knows no package while another caller refreshes its lists.
mkdir -p "$cache"
exec 8>"$cache/apt.lock"
flock 8
"$here/../../tools/dev/install-debs.sh" "${PACKAGES[@]}" >&2
case ${1-} in
debug) debug_prepare ;;
6.1) stock_prepare amd64 ;;
6.1.0-47) stock_prepare 6.1.0-47-amd64 ;;
6.12) stock_prepare 6.12-amd64 ;;
oldest) foreign_prepare bullseye bullseye-security ;;
newest) foreign_prepare unstable experimental ;;
source) source_prepare ;;
systemd) systemd_prepare ;;
*)
	say "usage: kernels.sh debug | 6.1 | 6.1.0-47 | 6.12 | oldest | newest | source | systemd"
	exit 2
	;;
esac
