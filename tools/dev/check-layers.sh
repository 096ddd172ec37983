#!/bin/bash
# SPDX-License-Identifier: MIT
# Usage: check-layers.sh lib/LAYER/FILE...
# Fails on an include that points against the layers: host, device -> pool -> sys -> base.
set -euo pipefail

declare -A allowed=(
	[include]='^$'
	[base]='^base/'
	[sys]='^(sys|base)/'
	[pool]='^(pool|sys|base)/'
	[host]='^(host|pool|sys|base)/'
	[device]='^(device|pool|sys|base)/'
	[io]='^((io|sys|base)/|pool/extension\.h$)'
	[python]='^(python|base)/'
)

status=0
for file in "$@"; do
	layer=${file#lib/}
	layer=${layer%%/*}
	while read -r line name; do
		# Resolve the name as the compiler would, so that "../pool/x.h" is seen through.
		for path in "${file%/*}/$name" "lib/$name"; do
			[[ -f $path ]] || continue
			header=$(realpath --relative-to=lib "$path")
			if [[ $header != include/* && ! $header =~ ${allowed[$layer]:-^$} ]]; then
				echo "$file:$line: the $layer layer may not include $header"
				status=1
			fi
			break
		done
	done < <(grep -n '^\s*#\s*include' "$file" | sed -E 's/:[^<"]*[<"]([^>"]*).*/ \1/')
done
exit "$status"
