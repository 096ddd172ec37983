#!/bin/bash
# SPDX-License-Identifier: MIT
# Usage: build-deb.sh VERSION BUILD_DIR JOBS
# Builds the Debian packages in a copy of the sources, and leaves them in BUILD_DIR.
set -euo pipefail

version=$1 build=$2 jobs=$3
work=$build/deb
source=$work/libpinned-$version
epoch=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}

umask 022
rm -rf "$work" "$build"/{libpinned0,libpinned-dev,pinned-tools,pinned-dkms}_*.deb
mkdir -p "$source"
cp -r Makefile LICENSE Documentation kmod lib tools tools/packaging/debian "$source"
sed -i "s/^PACKAGE_VERSION=.*/PACKAGE_VERSION=\"$version\"/" "$source/kmod/dkms.conf"
cat >"$source/debian/changelog" <<EOF
libpinned ($version) unstable; urgency=medium

  * Release $version.

 -- $(sed -n 's/^Maintainer: //p' "$source/debian/control")  $(date -uR -d "@$epoch")
EOF

# Debian's flags and layout apply, whatever the calling make was given.
echo "Building the packages; the log is $work/log"
(cd "$source" && env -i PATH=/usr/bin:/bin LANG=C.UTF-8 TMPDIR="${TMPDIR:-/tmp}" \
	DEB_BUILD_OPTIONS="noautodbgsym ${DEB_BUILD_OPTIONS-}" \
	dpkg-buildpackage --build=binary --no-sign --jobs="$jobs") >"$work/log" 2>&1 || {
	tail -n 40 "$work/log"
	exit 1
}
for deb in "$work"/*.deb; do
	ln "$deb" "$build"
	echo "$build/${deb##*/}"
done
