#!/bin/bash
# SPDX-License-Identifier: MIT
# Usage: install-man.sh MANDIR PAGE...
# Installs each page, and a link to it for every other name in its NAME section.
set -euo pipefail

mandir=$1
shift
for page; do
	file=${page##*/}
	section=${file##*.}
	install -D -m 644 "$page" "$mandir/man$section/$file"
	names=$(sed -n '/^\.SH NAME/,/\\-/{/^\./d;s/\\-.*//;s/,/ /g;p}' "$page")
	for name in $names; do
		[[ $name.$section == "$file" ]] || ln -sf "$file" "$mandir/man$section/$name.$section"
	done
done
