#!/bin/sh
# SPDX-License-Identifier: MIT
# `pinned load` and the examples, on the fake driver and with no GPU.
set -u

build=${BUILD:-build}
pinned=$build/bin/pinned
dir=$(mktemp -d "$build/io-XXXXXX")
trap 'rm -rf "$dir"' EXIT
passed=0
failed=0

# expect STATUS PATTERN COMMAND...
expect() {
	status=$1
	pattern=$2
	shift 2
	"$@" >"$dir/output" 2>&1
	if [ $? -eq "$status" ] && grep -q -- "$pattern" "$dir/output"; then
		passed=$((passed + 1))
	else
		failed=$((failed + 1))
		echo "failed: $*: wanted status $status and '$pattern'"
		cat "$dir/output"
	fi
}

load_json() {
	"$pinned" load --json "$@" 2>/dev/null | python3 -c '
import json, sys
print([(file.get("size_bytes"), bool(file["error"])) for file in json.load(sys.stdin)["files"]])'
}

file=$dir/data
odd=$(printf '%s/a "b"\nc' "$dir")
head -c 20000001 /dev/urandom >"$file"
: >"$odd"
mkfifo "$dir/pipe"

expect 0 '19.* MiB to GPU 0 .* GB/s' "$pinned" load "$file"
expect 0 'to GPU 1' "$pinned" load --device 1 "$file"
expect 0 'path: *pread, buffered$' "$pinned" load --host --buffered "$file"
expect 0 'reason: .*page cache' "$pinned" load --cold "$file"
expect 0 'io_uring was declined' "$pinned" load --direct --no-uring "$file"
expect 0 'to host memory' env FAKE_CUDA_DEVICES=0 "$pinned" load "$file"
expect 0 'to host memory' env PINNED_CONF='cuda:off,host_max:4M' "$pinned" load "$file"
expect 0 '(20000001, False), (None, True), (0, False)' load_json "$file" "$dir/none" "$odd"
expect 1 'No such file' "$pinned" load "$dir/none" "$file"
expect 1 'not a regular file' "$pinned" load "$dir"
expect 1 'not a regular file' "$pinned" load "$dir/pipe"
expect 1 'device 7' "$pinned" load --device 7 "$file"
expect 2 'no file' "$pinned" load
expect 2 'not both' "$pinned" load --direct --buffered "$file"

expect 0 'all 20000001 bytes match' "$build/examples/loader" "$file"
expect 0 'host memory, because' env FAKE_CUDA_DEVICES=0 "$build/examples/loader" "$file"
expect 1 'No such file' "$build/examples/loader" "$dir/none"
expect 0 'all match' "$build/examples/shared"
expect 0 'all match' env FAKE_CUDA_DEVICES=0 "$build/examples/shared"
expect 0 'left out of this build' "$build/tests/io/load-no-uring" --direct "$file"

echo "test_tools: $passed passed, $failed failed, 0 skipped"
[ "$failed" -eq 0 ]
