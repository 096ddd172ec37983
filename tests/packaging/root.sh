#!/bin/bash
# SPDX-License-Identifier: MIT
# Throw-away Debian roots, made from the Debian sources that this machine's apt uses.
#
#   root.sh usable                  says why not, and fails, if there can be none
#   root.sh create DIR PACKAGE...   unpacks a minimal system with those packages in DIR
#   root.sh run DIR COMMAND...      runs the command there
set -euo pipefail
shopt -s inherit_errexit

cache=${XDG_CACHE_HOME:-$HOME/.cache}/libpinned

# Mounts and processes end with the command, and nothing under it can load a kernel module.
confine() {
	setpriv --bounding-set -sys_module --inh-caps -sys_module \
		unshare --mount --pid --ipc --uts --kill-child --mount-proc "$@"
}

refuse() {
	echo "$*"
	exit 1
}

root_usable() {
	grep -qsx VERSION_CODENAME=bookworm /etc/os-release || refuse "this is not Debian 12"
	((EUID == 0)) || refuse "a chroot needs root"
	confine chroot / true 2>/dev/null || refuse "namespaces or chroot are not permitted here"
}

apt_sources() {
	# shellcheck disable=SC2016 # apt's own variables
	apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) $(COMPONENT)' \
		'Origin: Debian' 'Component: main' 'Created-By: Packages' | sort -u | grep .
}

# Proxies and the like.
apt_options() {
	apt-config dump | grep -E '^Acquire::(https?::|Check-|Retries|Force)' || true
}

image_build() {
	local image=$1 sources

	shift
	mapfile -t sources < <(apt_sources)
	rm -f "$cache"/root-"$family"-*.tar
	confine mmdebstrap --mode=root --variant=apt --format=tar --include="$*" \
		--dpkgopt=force-unsafe-io \
		--aptopt="$(apt_options; echo 'APT::Install-Recommends "false";')" \
		bookworm "$image.part" "${sources[@]}" >&2
	mv "$image.part" "$image"
}

# The image is made again when apt offers a newer version of one of the packages.
root_create() {
	local dir=$1 family versions image

	shift
	apt_sources >/dev/null || apt-get -o DPkg::Lock::Timeout=600 -qq update
	family=$(sha256sum <<<"$*" | cut -c-8)
	versions=$(apt-cache show --no-all-versions "$@" | grep ^Version: | sha256sum | cut -c-8)
	image=$cache/root-$family-$versions.tar

	mkdir -p "$cache" "$dir"
	exec 9>"$cache/root-$family.lock"
	flock 9
	[[ -e $image ]] || image_build "$image" "$@"
	tar -C "$dir" --numeric-owner -xpf "$image"
	cp /etc/hosts /etc/resolv.conf "$dir/etc"
	install -D -m 644 -t "$dir/etc/ssl/certs" /etc/ssl/certs/ca-certificates.crt
}

root_run() {
	# shellcheck disable=SC2016 # for the inner shell
	confine sh -c 'mount -t proc -o ro proc "$0/proc" && exec "$@"' "$1" \
		env -i HOME=/root LANG=C.UTF-8 PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive \
		chroot "$@"
}

PATH=$PATH:/usr/sbin:/sbin
case ${1-} in
usable | create | run) "root_$1" "${@:2}" ;;
*) refuse "usage: root.sh usable | create DIR PACKAGE... | run DIR COMMAND..." ;;
esac
