# SPDX-License-Identifier: MIT

DEVICE_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/device/test_*.c))
TEST_PROGRAMS += $(DEVICE_TESTS)

$(DEVICE_TESTS): $(BUILD)/tests/device/device.o
$(DEVICE_TESTS): TEST_LDLIBS += $(WITH_FAKE)
