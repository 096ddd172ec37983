# SPDX-License-Identifier: MIT
#
# make test-kmod [GUESTS="module@debug library@6.1"] [ONLY=suite]
# A guest is PLAN@KERNEL, with a plan from tests/vm/plans. Logs stay in $(BUILD)/vm/GUEST.

GUESTS ?= build module@debug module@6.1 module@6.12

VM := $(BUILD)/tests/vm
VM_SELFTESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/vm/selftests/test_*.c))
VM_TOOLS := $(VM)/selftests/lease_hold $(VM)/selftests/bench_lease
VM_FILES = $(VM_SELFTESTS) $(VM_TOOLS) $(CLI)
VM_RUN = BUILD=$(BUILD) ONLY='$(ONLY)' VM_FILES='$(strip $(VM_FILES))' tests/vm/run.sh

.PHONY: test-kmod bench-kmod vm-files vm-setup

# kselftest's harness comes from the kernel's source. Its macros set off these warnings.
$(VM_SELFTESTS:=.o): BASE_CFLAGS += -Wno-sign-compare -Wno-missing-prototypes \
	-isystem $(shell tests/vm/kernels.sh source)/tools/testing/selftests

$(VM_SELFTESTS) $(VM_TOOLS): %: %.o $(VM)/selftests/guest.o
	$(LINK) -o $@ $^

vm-setup:
	@tools/dev/install-debs.sh $(sort $(BUILD_DEBS)) libcmocka-dev
	@tests/vm/kernels.sh source >/dev/null

vm-files: vm-setup
	@$(MAKE) -s -j$(JOBS) $(VM_FILES)

test-kmod: vm-files
	@$(VM_RUN) $(GUESTS)

bench-kmod: vm-files
	@$(VM_RUN) bench@6.12
