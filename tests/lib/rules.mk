# SPDX-License-Identifier: MIT

LIB_TESTS := $(BUILD)/tests/lib
CONTRACT := $(LIB_TESTS)/test_contract
SOAK := $(LIB_TESTS)/soak
FAKE_ONLY := $(filter-out $(CONTRACT),$(patsubst %.c,$(BUILD)/%,$(wildcard tests/lib/test_*.c)))

TEST_PROGRAMS += $(CONTRACT) $(FAKE_ONLY) $(SOAK)

$(CONTRACT) $(FAKE_ONLY) $(SOAK): TEST_LDLIBS += $(WITH_FAKE)
$(CONTRACT): $(patsubst %.c,$(BUILD)/%.o,$(wildcard tests/lib/contract_*.c))
$(FAKE_ONLY): $(LIB_TESTS)/fake.o
$(SOAK): $(LIB_TESTS)/soak_work.o
$(LIB_TESTS)/test_process: | $(LIB_TESTS)/lifetime

$(LIB_TESTS)/lifetime: tests/lib/lifetime.cc $(LIB_SHARED)
	@mkdir -p $(@D)
	$(CXX) -Ilib/include $(filter-out -std=% -W%-prototypes,$(BASE_CFLAGS)) $(CFLAGS) $(LDFLAGS) \
		-o $@ $< $(LINK_SHARED)

# Uses the driver that the dynamic linker finds.
SOAK_SECONDS ?= 300

.PHONY: soak
soak: $(SOAK)
	$< $(SOAK_SECONDS)
