# SPDX-License-Identifier: MIT
#
# make test-packaging [PYTEST_FLAGS="-k docs"]

PACKAGING_TEST_DEBS := $(PACKAGING_DEBS) abigail-tools cmake pkgconf groff-base man-db lintian mmdebstrap \
	debian-archive-keyring ca-certificates python3 python3-venv
TEST_DEBS += $(PACKAGING_TEST_DEBS)

.PHONY: test-packaging

test-packaging:
	@tools/dev/install-debs.sh $(sort $(BUILD_DEBS) $(PACKAGING_TEST_DEBS))
	@PYTHON=$(PYTHON) tools/dev/install-pips.sh $(VENV) pytest
	@$(MAKE) -s -j$(JOBS) all fake-cuda
	@BUILD=$(BUILD) tests/run.sh pytest packaging $(VENV)/bin/pytest -q -rs tests/packaging \
		$(PYTEST_FLAGS)
