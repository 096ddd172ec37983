#!/bin/bash
# SPDX-License-Identifier: MIT
# Usage: install-debs.sh PACKAGE...
# Installs those of the Debian packages that are missing, saying so first.
set -euo pipefail

if ! command -v dpkg-query >/dev/null; then
	echo "This is not a Debian system; assuming that the equivalents of these are installed: $*"
	exit 0
fi

installed=$(dpkg-query -W -f '${Package} ${db:Status-Status}\n' "$@" 2>/dev/null || true)
missing=()
for package in "$@"; do
	[[ $'\n'$installed == *$'\n'"$package installed"* ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

echo "Installing missing Debian packages: ${missing[*]}"
apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=600)
if ((EUID != 0)); then
	if ! command -v sudo >/dev/null; then
		echo "There is no sudo. As root, run: apt-get install ${missing[*]}" >&2
		exit 1
	fi
	apt=(sudo "${apt[@]}")
fi
# One broken source must not stop an installation that does not need it.
"${apt[@]}" update || echo "Could not refresh every package list; trying with those at hand."
"${apt[@]}" install -y --no-install-recommends "${missing[@]}"
