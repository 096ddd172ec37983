# SPDX-License-Identifier: MIT

TEST_SUITES += test-dev

.PHONY: test-dev
test-dev:
	@tests/run.sh pytest dev $(VENV)/bin/pytest -q -rs tests/dev
