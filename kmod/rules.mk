# SPDX-License-Identifier: MIT

KDIR ?= /lib/modules/$(shell uname -r)/build
# modprobe reads /etc, whichever of the two usual prefixes the rest goes to.
SYSCONFDIR ?= $(if $(filter /usr /usr/local,$(PREFIX:/=)),,$(PREFIX))/etc

KMOD_SOURCES := kmod/Kbuild kmod/dkms.conf \
	$(filter-out %.mod.c kmod/features.h,$(wildcard kmod/*.[ch]))
KMOD_SOURCE_DIR = $(PREFIX)/src/pinned-$(VERSION)
KMOD_OPTIONS_FILE = $(DESTDIR)$(SYSCONFDIR)/modprobe.d/pinned.conf

.PHONY: kmod install-kmod lint-kmod

# Kbuild writes beside the sources, so it gets a copy of them.
kmod:
	@mkdir -p $(BUILD)/kmod
	cp -p $(KMOD_SOURCES) $(BUILD)/kmod
	$(MAKE) -C $(KDIR) M=$(abspath $(BUILD)/kmod) modules

# Only files: nothing is built or loaded. The administrator's options are never overwritten.
install-kmod:
	install -D -m 644 -t $(DESTDIR)$(KMOD_SOURCE_DIR) $(KMOD_SOURCES)
	sed -i 's/^PACKAGE_VERSION=.*/PACKAGE_VERSION="$(VERSION)"/' \
		$(DESTDIR)$(KMOD_SOURCE_DIR)/dkms.conf
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/lib/modules-load.d kmod/config/modules-load.d/*
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/lib/sysusers.d kmod/config/sysusers.d/*
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/lib/udev/rules.d kmod/config/udev/*
	install -D -m 644 -t $(DESTDIR)$(SYSCONFDIR)/cdi kmod/config/cdi/*
	test -e $(KMOD_OPTIONS_FILE) || \
		install -D -m 644 kmod/config/modprobe.d/pinned.conf $(KMOD_OPTIONS_FILE)

lint-kmod:
	@tests/vm/lint.sh $(BUILD)/vm/lint
