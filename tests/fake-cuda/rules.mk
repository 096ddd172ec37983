# SPDX-License-Identifier: MIT

FAKE_CUDA_DIR = $(BUILD)/fake-cuda
FAKE_CUDA = $(FAKE_CUDA_DIR)/libcuda.so.1
FAKE_CUDA_OBJECTS := $(patsubst %.c,$(BUILD)/%.o,$(filter-out %/test_fake.c, \
	$(wildcard tests/fake-cuda/*.c)))

.PHONY: fake-cuda
fake-cuda: $(FAKE_CUDA)

$(FAKE_CUDA_OBJECTS): BASE_CFLAGS += -fvisibility=hidden

$(FAKE_CUDA): $(FAKE_CUDA_OBJECTS)
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-soname,libcuda.so.1 -Wl,-z,nodelete -Wl,-Bsymbolic-functions -o $@ $^

TEST_PROGRAMS += $(BUILD)/tests/fake-cuda/test_fake
$(BUILD)/tests/fake-cuda/test_fake: TEST_LDLIBS += $(FAKE_CUDA)
