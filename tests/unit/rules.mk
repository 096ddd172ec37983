# SPDX-License-Identifier: MIT

UNIT_PROGRAMS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/test_*.c))
TEST_PROGRAMS += $(UNIT_PROGRAMS)

# These reach internal names, so they take the library's objects rather than the library.
$(UNIT_PROGRAMS): %: %.o $(TEST_SUPPORT) $(LIB_INTERNAL)
	$(LINK) -o $@ $^ $(LIB_LDLIBS) -lcmocka
