# SPDX-License-Identifier: MIT
# shellcheck shell=sh
# Reporting for the guests' shell tests.

count=0
MB=1048576

# Runs each named function in a shell of its own, which stops at the first failure.
tests_run() {
	for test; do
		count=$((count + 1))
		(
			set -ex
			"$test"
		) >/tmp/test.log 2>&1
		# shellcheck disable=SC2181 # `if (...)` would switch off set -e
		if [ $? = 0 ]; then
			echo "ok $count $test"
		else
			sed 's/^/# /' /tmp/test.log
			echo "not ok $count $test"
		fi
	done
}

# Usage: exits STATUS COMMAND...
# Leaves the command's output in /tmp/out and /tmp/err.
exits() {
	wanted=$1 got=0
	shift
	"$@" >/tmp/out 2>/tmp/err || got=$?
	cat /tmp/out /tmp/err
	[ "$got" = "$wanted" ]
}

# Usage: reserved_are MIB_ON_NODE_0 MIB_ON_NODE_1
reserved_are() {
	[ "$(cat /sys/kernel/pinned/node0/reserved_bytes)" = $(($1 * MB)) ]
	[ "$(cat /sys/kernel/pinned/node1/reserved_bytes)" = $(($2 * MB)) ]
}
