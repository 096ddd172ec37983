# SPDX-License-Identifier: MIT

CLI := $(BUILD)/bin/pinned
CLI_SOURCES := $(wildcard tools/cli/*.c)

all: $(CLI)

$(CLI): $(CLI_SOURCES:%.c=$(BUILD)/%.o) $(LIB_INTERNAL)
	@mkdir -p $(@D)
	$(LINK) -o $@ $(filter %.o,$^) $(LIB_INTERNAL) $(LIB_LDLIBS) -lm

.PHONY: install-cli
install: install-cli
install-cli: $(CLI)
	install -D -m 755 $(CLI) $(DESTDIR)$(BINDIR)/pinned
