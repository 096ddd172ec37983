// SPDX-License-Identifier: MIT
/*
 * Nothing here takes a lock or uses pthread_once(). These functions wait for the
 * dynamic linker's lock, and a constructor that holds that one may call them too.
 */
#include "preload/driver.h"

#include <dlfcn.h>

#include "base/util.h"

struct driver_calls driver;
atomic_bool driver_is_bypassed;

static atomic_bool found;

/* The C library's own. Sanitizers and allocators get here before any constructor has run. */
static dlsym_fn dlsym_libc(void)
{
	/* Its version since it moved out of libdl; before that, on x86-64, and on Arm and POWER. */
	static const char *const versions[] = { "GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17" };
	static _Atomic dlsym_fn known;
	dlsym_fn fn = known;

	for (size_t i = 0; !fn && i < ARRAY_SIZE(versions); i++) {
		fn = (dlsym_fn)dlvsym(RTLD_NEXT, "dlsym", versions[i]);
		if (fn)
			known = fn;
	}
	return fn;
}

void *symbol_next(const char *symbol)
{
	/* RTLD_NEXT goes by the return address, so this must not become a jump. */
	void *volatile address = dlsym_libc()(RTLD_NEXT, symbol);

	return address;
}

dlsym_fn dlsym_next(void)
{
	static _Atomic dlsym_fn known;

	if (!known)
		known = (dlsym_fn)symbol_next("dlsym");
	return known;
}

/* Linked programs reach another interposer that follows us, and it may call the driver directly. */
static void *intercepted_find(void *library, const char *symbol)
{
	void *next = symbol_next(symbol), *address = dlsym_next()(library, symbol);

	if (next && next != address)
		driver_is_bypassed = true;
	return address;
}

static bool driver_open(int flags)
{
	void *library;

	if (found)
		return true;
	/* The handle is kept, so that the addresses stay valid. */
	library = dlopen("libcuda.so.1", RTLD_LAZY | flags);
	if (!library)
		return false;

#define INTERCEPTED_FIND(member, symbol, name, version, parameters, arguments) \
	driver.member = (CUresult(*) parameters)intercepted_find(library, #symbol);
#define HELPER_FIND(member, symbol, name, version, parameters, arguments) \
	driver.member = (CUresult(*) parameters)dlsym_next()(library, #symbol);
	INTERCEPTED_CALLS(INTERCEPTED_FIND)
	HELPER_CALLS(HELPER_FIND)
	if (!driver.ctx_device || !driver.device_attribute || !driver.pointer_attributes ||
	    !driver.host_register || !driver.host_unregister)
		driver_is_bypassed = true;

	/* The symbols that were not found are no error of the program's. */
	dlerror();
	found = true;
	return true;
}

bool driver_find(void)
{
	return driver_open(RTLD_NOLOAD);
}

bool driver_load(void)
{
	return driver_open(0);
}

bool driver_was_found(void)
{
	return found;
}
