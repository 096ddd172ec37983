#!/bin/bash
# SPDX-License-Identifier: MIT
# Usage: man.sh VERSION DIR
# Has Doxygen make the C API's man pages from pinned.h, in DIR/man3 and DIR/man7.
set -euo pipefail

version=$1 out=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
pages=$work/man/man3

# Usage: page_finish NAME SECTION SEE_ALSO
# Sets the title and the closing section, replaces a font that terminals lack with bold, and gives
# each error number a paragraph of its own.
page_finish() {
	echo ".TH $1 $2 \"\" \"libpinned $version\" \"libpinned Manual\""
	sed -e 1d -e '/^\.SH "Author"/,$d' -e 's/\\fC/\\fB/g' \
		-e 's/^\\fI-\(E[A-Z0-9]*\)\\fP /.TP\n.B \\-\1\n/' \
		-e '/^\.SH SYNOPSIS/a .B #include <pinned.h>' "$pages/$1.3"
	printf '.SH SEE ALSO\n%s\n' "$3"
}

{ cat tools/packaging/Doxyfile && echo "OUTPUT_DIRECTORY = \"$work\""; } | "${DOXYGEN:-doxygen}" -

rm -rf "$out"/man[37]
mkdir -p "$out"/man{3,7}
# These are links to the topics. Doxygen also makes one for each field and constant.
cp "$pages"/pinned_*.3 "$out/man3"

index='.BR pinned (1)'
for page in "$pages"/libpinned-*.3; do
	topic=$(basename "$page" .3)
	page_finish "$topic" 3 '\fBlibpinned\fP(7) has the terms, rules and errors that all calls share.' \
		>"$out/man3/$topic.3"
	index+=$'\n'".TP"$'\n'".BR $topic (3)"$'\n'$(sed -n "s/^$topic \\\\- //p" "$page")
done
page_finish libpinned 7 "$index" >"$out/man7/libpinned.7"
