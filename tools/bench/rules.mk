# SPDX-License-Identifier: MIT
#
# `pinned bench`, and the plug-in through which it measures PyTorch.
#   make bench [BENCH_ARGS="cold --repeat 5"] [GPU_PYTHON=path/to/python]
# LOADBENCH_DIR=DIR has the section `load` measure the disk that holds DIR.

BENCH_OBJECTS := $(patsubst %.c,$(BUILD)/%.o,$(wildcard tools/bench/*.c))
BENCH_TORCH := $(BUILD)/bin/pinned-bench-torch.so
BENCH_TRACES := $(wildcard tests/traces/*.csv.xz)
LOADBENCH_DIR ?= $(BUILD)

$(BUILD)/bin/pinned: $(BENCH_OBJECTS)
$(BENCH_OBJECTS): BASE_CPPFLAGS += -Itools
$(BUILD)/tools/bench/load_readers.o: $(BUILD)/optional-libs

# Prints the folder of a PyTorch built with CUDA, without the seconds that importing it takes.
TORCH_FIND := import importlib.util as u, os; s = u.find_spec("torch"); \
	d = s and os.path.dirname(s.origin); \
	print(d if d and os.path.exists(d + "/lib/libtorch_cuda.so") else "")
TORCH_DIR = $(firstword $(foreach p,$(GPU_PYTHON) $(PYTHON), \
	$(shell $(p) -c '$(TORCH_FIND)' 2>/dev/null)))

.PHONY: bench-torch bench-run bench-loader

# Always rebuilt, as PyTorch may have changed; without it the benchmark has one peer fewer.
bench-torch:
	@mkdir -p $(dir $(BENCH_TORCH))
	@rm -f $(BENCH_TORCH); torch='$(TORCH_DIR)'; \
	if [ -z "$$torch" ]; then \
		echo "No PyTorch with CUDA was found; name its interpreter with GPU_PYTHON="; \
	else \
		echo "Building $(BENCH_TORCH) against $$torch"; \
		$(CXX) -std=c++17 -O2 -fPIC -shared -Wall -Wextra $(if $(WERROR),-Werror) -Itools \
			-isystem "$$torch/include" -isystem "$$torch/include/torch/csrc/api/include" \
			-o $(BENCH_TORCH) tools/bench/torch_peer.cpp \
			-L"$$torch/lib" -Wl,-rpath,"$$torch/lib" -Wl,--no-as-needed \
			-ltorch_cuda -lc10_cuda -ltorch_cpu -lc10 || \
		echo "That PyTorch cannot be measured: the plug-in is written for version 2.11"; \
	fi

bench: bench-run
bench-run: $(BUILD)/bin/pinned bench-torch
	$(BUILD)/bin/pinned bench $(BENCH_TRACES:%=--trace %) --dir $(LOADBENCH_DIR) \
		--svg $(BUILD)/bench.svg $(BENCH_ARGS)

bench-loader: $(BUILD)/bin/pinned
	$(BUILD)/bin/pinned bench load --dir $(LOADBENCH_DIR) $(BENCH_ARGS)
