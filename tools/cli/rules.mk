# SPDX-License-Identifier: MIT

CLI := $(BUILD)/bin/pinned
CLI_SOURCES := $(wildcard tools/cli/*.c)
REGION_UNIT = $(DESTDIR)$(PREFIX)/lib/systemd/system/pinned-region@.service

all: $(CLI)

$(CLI): $(CLI_SOURCES:%.c=$(BUILD)/%.o) $(LIB_INTERNAL)
	@mkdir -p $(@D)
	$(LINK) -o $@ $(filter %.o,$^) $(LIB_INTERNAL) $(LIB_LDLIBS) -lm

.PHONY: install-cli
install: install-cli
install-cli: $(CLI)
	install -D -m 755 $(CLI) $(DESTDIR)$(BINDIR)/pinned
	install -D -m 644 Documentation/man/pinned.1 $(DESTDIR)$(MANDIR)/man1/pinned.1
	install -D -m 644 tools/cli/pinned.bash \
		$(DESTDIR)$(DATADIR)/bash-completion/completions/pinned
	install -d -m 755 $(dir $(REGION_UNIT))
	sed 's|@BINDIR@|$(BINDIR)|' tools/cli/pinned-region@.service.in >$(REGION_UNIT)
	chmod 644 $(REGION_UNIT)

.PHONY: lint-completion
LINT_TARGETS += lint-completion
lint-completion:
	@shellcheck tools/cli/pinned.bash
