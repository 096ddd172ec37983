# SPDX-License-Identifier: MIT

TEST_DEBS += xz-utils
TEST_SUITES += test-cli

CLI_TIMING_FAKE := $(BUILD)/tests/cli/pinned-timing-fake

$(CLI_TIMING_FAKE): $(BUILD)/tests/cli/timing_fake.o $(CLI_SOURCES:%.c=$(BUILD)/%.o) \
		$(BENCH_OBJECTS) $(LIB_INTERNAL)
	$(LINK) -Wl,--wrap=gpu_is_fake -o $@ $^ $(LIB_LDLIBS) -lm

.PHONY: test-cli test-cli-plain test-cli-asan

test-cli:
	@$(RUN_TESTS) suites cli test-cli-plain test-cli-asan

test-cli-plain: $(BUILD)/bin/pinned $(CLI_TIMING_FAKE) $(LIB_SHARED) fake-cuda
	@$(TEST_ENV) SANITIZE=$(SANITIZE) tests/run.sh pytest cli $(VENV)/bin/pytest -q -rs tests/cli

test-cli-asan:
	@$(MAKE) -s -j$(JOBS) test-cli-plain $(WITH_ASAN)

# What test-cli-asan and test-asan both need in that build folder.
.PHONY: cli-asan
TEST_SHARED += cli-asan
cli-asan:
	@$(MAKE) -s -j$(JOBS) $(WITH_ASAN) $(BUILD)/asan/bin/pinned $(BUILD)/asan/libpinned.so fake-cuda
