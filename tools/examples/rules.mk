# SPDX-License-Identifier: MIT

EXAMPLES := $(patsubst tools/examples/%.c,$(BUILD)/examples/%,$(wildcard tools/examples/*.c))
# make demo DEMO_FILE=PATH streams a file of your own. The compiler proper
# is a real file of some size that every build machine has.
DEMO_DEFAULT = $(firstword $(realpath \
	$(shell $(CC) -print-prog-name=cc1; command -v $(firstword $(CC)))))

.PHONY: demo demo-run examples

examples: $(EXAMPLES)

$(EXAMPLES): $(BUILD)/examples/%: $(BUILD)/tools/examples/%.o $(LIB_SHARED)
	@mkdir -p $(@D)
	$(LINK) -o $@ $< $(LINK_SHARED)

# A second make, because the first may have started without a compiler.
demo:
	@$(MAKE) -s setup-build || echo "Could not install them; going on with what is here."
	@echo "Building in $(BUILD)/ ..."
	@$(MAKE) -s -j$(JOBS) demo-run

demo-run: all examples
	@$(BUILD)/examples/loader "$${DEMO_FILE:-$(DEMO_DEFAULT)}"
	@$(BUILD)/examples/shared
