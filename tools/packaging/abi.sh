#!/bin/bash
# SPDX-License-Identifier: MIT
# Usage: abi.sh check|record LIBRARY [HEADER]
#
# The record has two parts. libpinned.abi holds the functions and their types, for abidiff.
# values.txt holds what that cannot vouch for: macros, enums that no function takes, the
# module's ioctl numbers, and the old fields of structs that are allowed to grow.
set -euo pipefail
shopt -s inherit_errexit

action=$1 library=$2 header=${3:-lib/include/pinned.h}
uapi=kmod/pinned_uapi.h
record=$(dirname "$0")/abi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

functions_dump() {
	readelf -S "$library" | grep -F .debug_info >/dev/null || {
		echo "$library has no debug information; build it with -g" >&2
		exit 2
	}
	abidw --header-file "$header" --drop-private-types --exported-interfaces-only \
		--drop-undefined-syms --no-corpus-path --no-comp-dir-path --no-show-locs \
		--no-architecture --no-elf-needed --no-parameter-names --type-id-style hash "$library"
}

# Prints a statement for each constant and field, but for the fields kept for later use.
values_list() {
	awk '/^#define PINNED_[A-Z0-9_]+[ \t]+[^" \t]/ { print "VALUE(" $2 ");" }
	     /^\tPINNED_[A-Z0-9_]+ =/ { print "VALUE(" $1 ");" }
	     /^struct pinned_[a-z_]+ \{/ { name = $2 }
	     /^\};/ { name = "" }
	     name && match($0, /[a-z0-9_]+(\[[0-9]+\])?;/) && !/^\t(\/| \*)| (reserved\[|pad;)/ {
		type = substr($0, 2, RSTART - 2)
		field = substr($0, RSTART)
		sub(/[[;].*/, "", field)
		printf "FIELD(%s, \"%s\", %s);\n", name, type, field
	     }' "$header" "$uapi"
}

values_dump() {
	cat >"$work/values.c" <<-EOF
		#include <stdio.h>
		#define VALUE(name) printf("%s = %lld\n", #name, (long long)(name))
		#define FIELD(s, type, f) printf("%s: %s%s at %zu, size %zu\n", #s, type, #f, \\
			offsetof(struct s, f), sizeof(((struct s *)0)->f))
		int main(void) { $(values_list) }
	EOF
	"${CC:-cc}" -include "$header" -include "$uapi" -o "$work/values" "$work/values.c"
	"$work/values"
}

functions_dump >"$work/libpinned.abi"
values_dump >"$work/values.txt"

if [[ $action == record ]]; then
	cp "$work/libpinned.abi" "$work/values.txt" "$record"
	exit
fi

broken=0
abidiff --no-default-suppression --no-added-syms --suppressions "$record/growth.abignore" \
	"$record/libpinned.abi" "$work/libpinned.abi" || broken=1
if grep -vxFf "$work/values.txt" "$record/values.txt" | sed 's/^/changed or gone: /' | grep .; then
	broken=1
fi
((!broken)) || echo "The change breaks programs built against the recorded ABI." >&2
exit "$broken"
