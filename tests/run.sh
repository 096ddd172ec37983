#!/bin/bash
# SPDX-License-Identifier: MIT
#
# Runs every item, whatever becomes of the others, and ends with
# "NAME: N passed, N failed, N skipped". Fails if anything failed.
#
#   run.sh programs NAME PROGRAM...  each prints cmocka's report or a line of counts
#   run.sh pytest NAME COMMAND...    one pytest command line
#   run.sh suites NAME TARGET...     make targets that end with a line of counts
#   run.sh checks NAME TARGET...     make targets that count as one test each
#
# A crash, a time-out, a build error or a missing report counts as a failure.
set -uo pipefail

mode=$1 name=$2
shift 2
passed=0 failed=0 skipped=0
failures=()
log=$(mktemp)
trap 'rm -f "$log"' EXIT

count_cmocka() {
	awk '/^\[ RUN      \]/ { started++; open = 1 }
	     open && /\[       OK \]/ { ok++; open = 0 }
	     open && /\[  SKIPPED \]/ { skipped++; open = 0 }
	     END { if (started) print ok + 0, started - ok - skipped, skipped + 0 }' "$log"
}

count_line() {
	tr -d '\r' <"$log" |
		sed -nE 's/^([^ ]+: )?([0-9]+) passed, ([0-9]+) failed, ([0-9]+) skipped$/\2 \3 \4/p' |
		tail -n 1
}

count_program() {
	count_line | grep . || count_cmocka
}

count_pytest() {
	grep -E '[0-9]+ (passed|failed|skipped|errors?).* in [0-9.]+s' "$log" | tail -n 1 |
		awk '{ for (i = 2; i <= NF; i++) { word = $i; sub(/,/, "", word); n[word] = $(i - 1) }
		       print n["passed"] + 0, n["failed"] + n["error"] + n["errors"],
			     n["skipped"] + n["xfailed"] }'
}

# Usage: tally ITEM STATUS [PASSED FAILED SKIPPED]
tally() {
	local item=$1 status=$2 bad=${4:-0} why

	if ((status == 124)); then
		why="timed out"
	elif ((status)); then
		why="exit status $status"
	elif (($# < 3)); then
		why="reported no tests"
	elif ((bad)); then
		why="$bad failed"
	fi
	if [[ -v why ]]; then
		failures+=("$item ($why)")
		((bad)) || bad=1
	fi
	((passed += ${3:-0}, failed += bad, skipped += ${5:-0}))
	[[ ! -v why ]]
}

# Usage: tally_log ITEM STATUS COUNTER
tally_log() {
	local counts

	read -ra counts < <("$3")
	tally "$1" "$2" "${counts[@]}"
}

# Shows all the output of a failing program, and only the findings of a passing one.
run_program() {
	local start=$SECONDS

	timeout -k 10 "${TEST_TIMEOUT:-600}" tests/fixed-layout.sh "$1" >"$log" 2>&1 </dev/null
	if tally_log "$1" $? count_program; then
		echo "ok   $1 ($((SECONDS - start)) s)"
		grep -E '^(note|skipped): ' "$log" | sed 's/^/       /'
	else
		cat "$log"
		echo "FAIL $1"
	fi
}

# In the foreground, Ctrl-C and sudo's prompt work, but a time-out spares the command's children.
run_logged() {
	local foreground=(--foreground)

	[[ -n ${CI:-} ]] && foreground=()
	timeout "${foreground[@]}" -k 10 "${SUITE_TIMEOUT:-3600}" "$@" 2>&1 </dev/null | tee "$log"
}

run_target() {
	echo "== $1"
	run_logged "${MAKE:-make}" --no-print-directory "$1"
}

case $mode in
programs)
	for program; do run_program "$program"; done
	;;
pytest)
	run_logged "$@"
	tally_log pytest $? count_pytest
	;;
suites)
	for target; do
		run_target "$target"
		tally_log "$target" $? count_line
	done
	;;
checks)
	for target; do
		if run_target "$target"; then tally "$target" 0 1; else tally "$target" $?; fi
	done
	;;
*)
	echo "run.sh: unknown mode $mode" >&2
	exit 2
	;;
esac

((failed)) && printf 'FAILED: %s\n' "${failures[@]}"
echo "${name:+$name: }$passed passed, $failed failed, $skipped skipped"
((!failed))
