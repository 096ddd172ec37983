# SPDX-License-Identifier: MIT
#
# make test-kmod [GUESTS="module@debug library@6.1"] [ONLY=suite]
# A guest is PLAN@KERNEL, with a plan from tests/vm/plans; "build" needs none.
# Logs stay in $(BUILD)/vm/GUEST.

GUESTS ?= module@debug settings@6.1.0-47 module@6.1 module@6.12 library@6.1 library@6.12 \
	hosts@6.1 hosts@6.12 build

VM := $(BUILD)/tests/vm
VM_SELFTESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/vm/selftests/test_*.c))
VM_TOOLS := $(VM)/selftests/lease_hold $(VM)/selftests/bench_lease
VM_HOSTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/vm/hosts/test_*.c))
VM_FILES = $(VM_SELFTESTS) $(VM_TOOLS) $(VM_HOSTS) $(CLI) $(BUILD)/$(LIB_SONAME) $(FAKE_CUDA) \
	$(addprefix $(BUILD)/tests/,pool/test_contract shared/test_shared pool/soak io/test_ranges \
	io/test_paths io/test_shared pool/host/test_backends pages/test_prefault preload/contract) \
	$(PRELOAD)
VM_RUN = BUILD=$(BUILD) ONLY='$(ONLY)' VM_FILES='$(strip $(VM_FILES))' tests/vm/run.sh

.PHONY: test-kmod bench-kmod vm-files vm-kernels vm-setup

# kselftest's harness comes from the kernel's source. Its macros set off these warnings.
$(VM_SELFTESTS:=.o): BASE_CFLAGS += -Wno-sign-compare -Wno-missing-prototypes \
	-isystem $(shell tests/vm/kernels.sh source)/tools/testing/selftests

$(VM_SELFTESTS) $(VM_TOOLS): %: %.o $(VM)/selftests/guest.o
	$(LINK) -o $@ $^

$(VM_HOSTS): $(VM)/hosts/host.o $(VM)/selftests/guest.o
$(VM_HOSTS): TEST_LDLIBS += $(WITH_FAKE)
# This one reaches internal names.
$(VM)/hosts/test_machines: $(LIB_INTERNAL)
$(VM)/hosts/test_machines: TEST_LDLIBS += $(LIB_LDLIBS)

vm-setup:
	@tools/dev/install-debs.sh $(sort $(BUILD_DEBS)) libcmocka-dev libnuma-dev
	@tests/vm/kernels.sh source >/dev/null

vm-files: vm-setup
	@$(MAKE) -s -j$(JOBS) $(filter-out %/$(LIB_SONAME),$(VM_FILES))

# The kernels come first, so that no guest has to share the cores with a kernel's build.
vm-kernels: vm-setup
	@for kernel in systemd $(sort $(foreach g,$(GUESTS),$(word 2,$(subst @, ,$(g))))); do \
		tests/vm/kernels.sh $$kernel >/dev/null || exit; \
	done

TEST_SHARED += vm-files vm-kernels
test-kmod: vm-files vm-kernels
	@$(VM_RUN) $(GUESTS)

# Outside CI, since these kernels come from other suites of Debian and change from week to week.
.PHONY: test-kernels
test-kernels: GUESTS = $(foreach plan,module defaults library hosts,$(plan)@oldest $(plan)@newest)
test-kernels: VM_FILES += $(addprefix $(BUILD)/tests/,shared/test_named \
	api/test_process api/lifetime pool/host/test_tracts)
test-kernels: test-kmod

bench-kmod: vm-files
	@$(VM_RUN) bench@6.12

# What the other checks pass over: programs that only the guests need, and scripts with no suffix.
.PHONY: lint-vm
LINT_TARGETS += lint-vm
lint-vm:
	@$(MAKE) -s -j$(JOBS) BUILD=$(BUILD)/werror WERROR=1 \
		$(patsubst %.c,$(BUILD)/werror/%.o,$(wildcard tests/vm/selftests/*.c tests/vm/hosts/*.c))
	@shellcheck -x tests/vm/guest/*
