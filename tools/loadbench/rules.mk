# SPDX-License-Identifier: MIT
#
# make bench-loader LOADBENCH_DIR=DIR measures the disk that holds DIR, with a 4 GiB file.

LOADBENCH := $(BUILD)/bin/loadbench
LOADBENCH_DIR ?= $(BUILD)
LOADBENCH_SOURCES := $(wildcard tools/loadbench/*.c)

$(LOADBENCH): $(LOADBENCH_SOURCES:%.c=$(BUILD)/%.o) $(BUILD)/tools/cli/gpu.o $(LIB_INTERNAL)
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ $(LIB_LDLIBS)

.PHONY: bench-loader
bench: bench-loader
bench-loader: $(LOADBENCH)
	$(LOADBENCH) $(LOADBENCH_DIR)
