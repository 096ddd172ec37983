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

/*
 * Finds the C library's own dlsym(). This cannot be left to a constructor, since sanitizers and
 * allocators call dlsym() before any has run.
 */
static dlsym_fn dlsym_libc(void)
{
	/* Its version in today's libc, then in libdl on x86-64, then on Arm and POWER. */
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
	/* RTLD_NEXT depends on the return address, so this must not become a tail call. */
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

/*
 * Finds the driver's own @symbol. If a later library in LD_PRELOAD also replaces it, that library
 * may call the driver directly, so we count as bypassed.
 */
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

	/* Clear the error from symbols that we did not find, so that the program never sees it. */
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
