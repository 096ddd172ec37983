# SPDX-License-Identifier: MIT
#
# libFuzzer, with a fixed seed. For a longer run: make test-fuzz FUZZ_RUNS=10000000 FUZZ_SEED=7

TEST_DEBS += clang libclang-rt-dev
TEST_SUITES += test-fuzz

FUZZ_CC ?= clang
FUZZ_RUNS ?= 200000
FUZZ_SEED ?= 1
FUZZERS := fuzz-settings fuzz-trace

.PHONY: test-fuzz $(FUZZERS)

$(BUILD)/fuzz/settings: lib/base/settings.c
$(BUILD)/fuzz/trace: tools/cli/trace_parse.c tools/cli/csv.c
$(BUILD)/fuzz/settings $(BUILD)/fuzz/trace: $(BUILD)/fuzz/%: tests/fuzz/fuzz_%.c \
		lib/base/error.c lib/base/size.c $(wildcard lib/base/*.h tools/cli/*.h)
	@mkdir -p $(@D)
	$(FUZZ_CC) $(BASE_CPPFLAGS) $(TEST_CPPFLAGS) -std=gnu11 -O1 -g -fno-sanitize-recover=all \
		-fsanitize=fuzzer,address,undefined -o $@ $(filter %.c,$^)

$(FUZZERS): fuzz-%: $(BUILD)/fuzz/%
	@tests/fixed-layout.sh $< -seed=$(FUZZ_SEED) -runs=$(FUZZ_RUNS) -max_len=5000 -timeout=20 \
		-dict=tests/fuzz/$*.dict -seed_inputs=tests/fuzz/$*.seed \
		-artifact_prefix=$<- 2>$<.log || { tail -n 80 $<.log; exit 1; }
	@tail -n 1 $<.log

test-fuzz:
	@$(RUN_TESTS) checks fuzz $(FUZZERS)
