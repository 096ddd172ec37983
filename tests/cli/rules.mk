# SPDX-License-Identifier: MIT

TEST_DEBS += xz-utils groff-base
TEST_SUITES += test-cli

.PHONY: test-cli test-cli-plain test-cli-asan

test-cli:
	@$(RUN_TESTS) suites cli test-cli-plain test-cli-asan

test-cli-plain: $(BUILD)/bin/pinned $(LIB_SHARED) fake-cuda
	@$(TEST_ENV) SANITIZE=$(SANITIZE) tests/run.sh pytest cli $(VENV)/bin/pytest -q -rs tests/cli

test-cli-asan:
	@$(MAKE) -s -j$(JOBS) test-cli-plain BUILD=$(BUILD)/asan SANITIZE=address,undefined
