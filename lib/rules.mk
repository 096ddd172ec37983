# SPDX-License-Identifier: MIT

LIB_SOURCES := $(wildcard $(patsubst %,lib/%/*.c,base sys pool host device io))
LIB_OBJECTS := $(LIB_SOURCES:%.c=$(BUILD)/%.o)
LIB_LDLIBS := -lnuma -luring -ldl -pthread

LIB_SONAME := libpinned.so.0
LIB_SHARED := $(BUILD)/libpinned.so
LIB_STATIC := $(BUILD)/libpinned.a
LIB_INTERNAL := $(BUILD)/libpinned-internal.a
# A relative run path lets the build folder be moved to another machine.
LINK_SHARED = -L$(BUILD) -lpinned -Wl,-rpath,'$$ORIGIN/$(shell realpath -m --relative-to=$(@D) $(BUILD))'

OBJCOPY ?= objcopy

all: $(LIB_SHARED) $(LIB_STATIC)

$(LIB_OBJECTS): BASE_CFLAGS += -fvisibility=hidden -fno-semantic-interposition

# nodelete: thread exit, process exit and CUDA's graphs call back into the library.
$(BUILD)/libpinned.so.$(VERSION): $(LIB_OBJECTS) lib/libpinned.map
	$(LINK) -shared -Wl,-soname,$(LIB_SONAME) -Wl,--version-script=lib/libpinned.map \
		-Wl,-z,nodelete -o $@ $(LIB_OBJECTS) $(LIB_LDLIBS)

$(LIB_SHARED): $(BUILD)/libpinned.so.$(VERSION)
	ln -sf $(<F) $(BUILD)/$(LIB_SONAME)
	ln -sf $(LIB_SONAME) $@

# One object with local internals, so that they cannot clash with a program's own names.
$(LIB_STATIC): $(LIB_OBJECTS)
	$(LD) -r -o $(BUILD)/libpinned.o $^
	$(OBJCOPY) --localize-hidden $(BUILD)/libpinned.o
	rm -f $@
	$(AR) rcs $@ $(BUILD)/libpinned.o

$(LIB_INTERNAL): $(LIB_OBJECTS)
	rm -f $@
	$(AR) rcs $@ $^
