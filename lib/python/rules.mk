# SPDX-License-Identifier: MIT
#
# The tests and benchmarks use the wheel that `pip install .` builds, unpacked in $(PY_SITE), and
# never the source folder.
# With GPU_PYTHON=python3, test-gpu and bench use a Python that already has PyTorch.
# BENCH_PYTHON_ARGS="--only generation" picks among the jobs of bench-python.

PY_TOOLS := numpy safetensors pillow hatchling hypothesis pytest pytest-timeout pytest-xdist
PY_PIPS := torch==2.11.0 $(PY_TOOLS)
# The DataLoader and checkpoints are tested and measured under these.
PY_FRAMEWORKS := accelerate==1.15.0 lightning==2.6.6 torchdata==0.11.0 torchvision==0.26.0 \
	transformers==5.17.0
TEST_PIPS += $(PY_PIPS) $(PY_FRAMEWORKS)
TEST_DEBS += g++

GPU_PYTHON ?= $(VENV)/bin/python
PY_SITE := $(BUILD)/python
PY_WHEEL := $(BUILD)/python-wheel
PY_ENV = PYTHONPATH=$(abspath $(PY_SITE)) PINNED_WHEELS=$(abspath $(PY_WHEEL)) BUILD=$(BUILD)

.PHONY: python-env python-site test-python test-python-gpu bench-python

$(BUILD)/helpers.so: $(BUILD)/lib/python/gather.o $(BUILD)/lib/python/status.o $(BUILD)/lib/copy/streaming.o
	$(LINK) -shared -o $@ $^

python-env: setup-build
	@tools/dev/install-debs.sh g++ python3 python3-venv ca-certificates
	@PYTHON=$(PYTHON) tools/dev/install-pips.sh $(VENV) $(PY_PIPS) $(PY_FRAMEWORKS)

.PHONY: setup-wheel
setup-wheel: setup-build
	@tools/dev/install-debs.sh python3 python3-venv ca-certificates
	@PYTHON=$(PYTHON) tools/dev/install-pips.sh $(VENV) hatchling

# Touched when a file that goes into the wheel changes, comes or goes.
$(BUILD)/wheel-sources: FORCE
	@mkdir -p $(@D)
	@sum=$$(find Makefile pyproject.toml LICENSE Documentation/python.md lib kmod tools -type f \
		! -path '*/__pycache__/*' -print0 | sort -z | xargs -0 cksum | cksum); \
		[ "$$(cat $@ 2>/dev/null)" = "$$sum" ] || echo "$$sum" >$@

python-site: $(PY_SITE)/.installed
$(PY_SITE)/.installed: $(BUILD)/wheel-sources
	@$(MAKE) -s setup-wheel
	@rm -rf $(PY_WHEEL) $(PY_SITE)
	@$(VENV)/bin/hatchling build -t wheel -d $(PY_WHEEL)
	@$(VENV)/bin/pip install -q --disable-pip-version-check --no-deps --no-index \
		--root-user-action=ignore --target $(PY_SITE) $(PY_WHEEL)/*.whl
	@touch $@

$(BUILD)/fake-cuda/runtime.so: $(BUILD)/tests/python/fake_runtime.o | fake-cuda
	$(LINK) -shared -o $@ $< $(FAKE_CUDA)

TEST_SHARED += python-site $(BUILD)/fake-cuda/runtime.so

test-python: python-env python-site $(BUILD)/fake-cuda/runtime.so
	@$(PY_ENV) OMP_NUM_THREADS=1 tests/run.sh pytest python $(VENV)/bin/pytest -q -rs -n 2 tests/python \
		--ignore tests/python/gpu $(PYTEST_FLAGS)

# The other PyTorch releases, each in an environment of its own. The last one for each major
# version of CUDA is installed as users install it, and lends its dependencies to the rest.
TORCH_CUDA12 := 2.8.0 2.9.1 2.10.0
TORCH_CUDA13 := 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0
TORCH_TESTS := $(addprefix tests/python/,test_shims.py test_install.py test_examples.py archive \
	$(patsubst %,loader/test_loader_%.py,results ending channel) \
	checkpoint/test_checkpoint_overrides.py test_postponed.py)
torch_donor = $(lastword $(if $(filter $(1),$(TORCH_CUDA12)),$(TORCH_CUDA12),$(TORCH_CUDA13)))

TEST_SUITES += test-torch-$(lastword $(TORCH_CUDA13))

.PHONY: test-torch-all
test-torch-all:
	@$(RUN_TESTS) suites torch test-python $(addprefix test-torch-,$(TORCH_CUDA12) $(TORCH_CUDA13))

test-torch-%: python-site $(BUILD)/fake-cuda/runtime.so
	@tools/dev/install-debs.sh g++
	@PYTHON=$(PYTHON) tests/python/torch-env.sh $(VENV)-torch $* $(call torch_donor,$*) $(PY_TOOLS)
	@$(PY_ENV) OMP_NUM_THREADS=1 tests/run.sh pytest torch-$* $(VENV)-torch-$*/bin/python -m pytest \
		-q -rs -n 2 $(TORCH_TESTS) $(PYTEST_FLAGS)

# The tests most likely to differ under another Python, as in test-python-3.14. That release starts
# a DataLoader's workers through a fork server.
OTHER_PYTHON_TESTS := $(addprefix tests/python/,loader archive test_pool.py test_files.py \
	test_shared.py checkpoint/test_checkpoint_takeover.py)

OTHER_PYTHONS := $(addprefix test-python-,3.12 3.13 3.14)
.PHONY: $(OTHER_PYTHONS)
$(OTHER_PYTHONS): test-python-3.%: python-site $(BUILD)/fake-cuda/runtime.so
	@tools/dev/install-debs.sh g++
	@tools/dev/install-conda.sh $(CACHE_DIR)/python-3.$* python=3.$*
	@PYTHON=$(CACHE_DIR)/python-3.$*/bin/python tools/dev/install-pips.sh $(VENV)-python-3.$* \
		$(PY_PIPS) $(PY_FRAMEWORKS) cloudpickle
	@$(PY_ENV) OMP_NUM_THREADS=1 tests/run.sh pytest python-3.$* $(VENV)-python-3.$*/bin/pytest \
		-q -rs -n $(JOBS) $(OTHER_PYTHON_TESTS) $(PYTEST_FLAGS)

GPU_SUITES += test-python-gpu
test-python-gpu: python-env python-site
	@$(PY_ENV) tests/run.sh pytest python-gpu $(GPU_PYTHON) -m pytest -q -rs -n 4 \
		tests/python/gpu tests/python/test_recipes.py $(PYTEST_FLAGS)
	@$(PY_ENV) OMP_NUM_THREADS=1 PYTEST_TIMEOUT=150 tests/run.sh pytest checkpoints-gpu \
		$(GPU_PYTHON) -m pytest -q -rs -n 4 tests/python/archive tests/python/checkpoint \
		-k 'cuda or takeover'

bench: bench-python
bench-python: python-env python-site
	@PYTHON=$(PYTHON) tools/dev/install-pips.sh $(VENV) fastsafetensors==0.5.0 instanttensor==0.2.2
	$(PY_ENV) $(GPU_PYTHON) tools/bench/python/bench.py --dir $(BUILD) \
		--out $(BUILD)/bench-python.json $(BENCH_PYTHON_ARGS)
