# SPDX-License-Identifier: MIT
# Turns a guest's test output into one line for each test: "ok", "FAIL" or "skip", then its name.
# Understands TAP and tests/support/harness.c. A failure is followed by what its test printed, indented.

function result(verdict, name, note) {
	printf "%-4s %s/%s%s%s\n", verdict, guest, suite, name == "" ? "" : ": " name, note
	if (verdict == "FAIL") {
		printf "%s", output
		failed++
	}
	output = running = ""
	reported++
	fflush()
}

{ sub(/\r$/, "") }

/^@@ begin / { suite = $3; reported = failed = 0; output = ""; next }
/: 0 passed, 0 failed, 0 skipped$/ { result("FAIL", "", " (no test matched)"); next }
/^@@ end / {
	if ($3 != 0 && (!failed || running != ""))
		result("FAIL", running, " (exit status " $3 ")")
	else if (!reported)
		result("ok", "", "")
	suite = ""
	next
}
/^@@ done 0$/ { done = 1; next }

/^not ok [0-9]+ / { result("FAIL", $4, ""); next }
/^ok [0-9]+ .*# SKIP/ { why = $0; sub(/.*# SKIP */, "", why); result("skip", $3, " (" why ")"); next }
/^ok [0-9]+ / { result("ok", $3, ""); next }

/^\[ RUN      \] / { running = $4; output = ""; next }
running != "" && /^\[       OK \] / { result("ok", running, ""); next }
/failed: [^ ]+ \(status [0-9]+\)$/ { output = output "       " $0 "\n"; result("FAIL", $(NF - 2), ""); next }
/^skipped: / { why = $0; sub(/^skipped: [^ ]* /, "", why); result("skip", running, " (" why ")"); next }

/^note: / { print "     " substr($0, 7); next }
/./ { output = output "       " $0 "\n" }

END {
	if (!done)
		result("FAIL", running, " (the guest did not finish)")
}
