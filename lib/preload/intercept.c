// SPDX-License-Identifier: MIT
/*
 * The three ways in which a program finds a driver call, and how each leads to
 * ours: the dynamic linker, dlsym() and cuGetProcAddress(). The CUDA runtime,
 * static or shared, uses the last two. Every other call, kernel launches
 * included, is handed out as the driver's own address and never passes here.
 */
#include <dlfcn.h>
#include <string.h>

#include "base/util.h"
#include "preload/serve.h"

#define LOOKUP_DECLARE(member, symbol, name, version, parameters, arguments) \
	static CUresult serve_##member parameters;
LOOKUP_CALLS(LOOKUP_DECLARE)

/* ---- The dynamic linker ---- */

/* Where a call of one of our exports goes; NULL if no driver has it. */
static void *export_target(const char *symbol, void *_Atomic *drivers, void *ours)
{
	void *next;

	if (driver_find() && *drivers && !driver_is_bypassed)
		return ours;
	/* A later library in LD_PRELOAD must still get the calls that it would get without us. */
	next = symbol_next(symbol);
	if (next && next != *drivers)
		return next;
	/* We may have taken the place of a library's own stub, which would load the driver now. */
	return driver_load() && *drivers ? ours : NULL;
}

#define EXPORT_DEFINE(member, symbol, name, version, parameters, arguments)                \
	EXPORTED CUresult symbol parameters;                                               \
	CUresult symbol parameters                                                         \
	{                                                                                  \
		CUresult(*target) parameters = export_target(                              \
			#symbol, (void *_Atomic *)&driver.member, (void *)serve_##member); \
                                                                                           \
		return target ? target arguments : CUDA_ERROR_NOT_INITIALIZED;             \
	}
INTERCEPTED_CALLS(EXPORT_DEFINE)

/* The version is the first in which cuGetProcAddress() gives this form of the call. */
static const struct call {
	const char *symbol, *name;
	int version;
	void *exported, *ours;
	void *_Atomic *drivers;
} calls[] = {
#define CALL_DESCRIBE(member, symbol, name, version, parameters, arguments) \
	{ #symbol,                                                          \
	  #name,                                                            \
	  version,                                                          \
	  (void *)symbol,                                                   \
	  (void *)serve_##member,                                           \
	  (void *_Atomic *)&driver.member },
	INTERCEPTED_CALLS(CALL_DESCRIBE)
};

/* ---- cuGetProcAddress() ---- */

/* The newest form of @name that we know and that @version includes. */
static const struct call *call_by_name(const char *name, int version)
{
	const struct call *newest = NULL;

	for (const struct call *call = calls; call < calls + ARRAY_SIZE(calls); call++) {
		if (call->version <= version && !strcmp(call->name, name))
			newest = call;
	}
	return newest;
}

/*
 * A later CUDA may give one of our names to a call with other parameters. The
 * driver then answers differently for the program's version than for ours.
 */
static void lookup_redirect(const char *name, void **address, int version, cuuint64_t flags)
{
	const struct call *call = call_by_name(name, version);
	void *known = NULL;

	if (!call || !*address || !*call->drivers)
		return;
	if (driver.lookup)
		driver.lookup(name, &known, call->version, flags, NULL);
	else
		driver.lookup_v1(name, &known, call->version, flags);
	if (known == *address)
		*address = call->ours;
	else
		driver_is_bypassed = true;
}

static CUresult serve_lookup_v1(const char *name, void **address, int version, cuuint64_t flags)
{
	CUresult result = driver.lookup_v1(name, address, version, flags);

	if (!result)
		lookup_redirect(name, address, version, flags);
	return result;
}

static CUresult serve_lookup(const char *name, void **address, int version, cuuint64_t flags,
			     void *status)
{
	CUresult result = driver.lookup(name, address, version, flags, status);

	if (!result)
		lookup_redirect(name, address, version, flags);
	return result;
}

/* ---- dlsym() ---- */

/*
 * A sanitizer looks up strcmp() before its own replacement for it works. So names that cannot be
 * CUDA's are turned away without calling strcmp().
 */
static const struct call *call_by_symbol(const char *symbol)
{
	if (!symbol || symbol[0] != 'c' || symbol[1] != 'u' || symbol[2] < 'A' || symbol[2] > 'Z')
		return NULL;
	for (const struct call *call = calls; call < calls + ARRAY_SIZE(calls); call++) {
		if (!strcmp(call->symbol, symbol))
			return call;
	}
	return NULL;
}

/*
 * Returns false if the answer is the one that the next dlsym() gives. Each path
 * ends with a look-up that succeeds or fails as the program's does, for dlerror().
 */
__attribute__((noinline)) static bool dlsym_redirect(void *handle, const struct call *call,
						     void **address)
{
	bool has_driver = driver_find() && *call->drivers;

	if (handle != RTLD_DEFAULT && handle != RTLD_NEXT) {
		*address = dlsym_next()(handle, call->symbol);
		if (has_driver && *address == *call->drivers)
			*address = call->ours;
		if (*address != call->exported)
			return true;
	}
	if (has_driver)
		return false;
	/* Our own export must not make a program believe that there is a driver. */
	*address = symbol_next(call->symbol);
	return true;
}

/*
 * The C library interprets RTLD_NEXT and RTLD_DEFAULT by its caller's address. The last line must
 * therefore be compiled as a tail call, and rules.mk has the flags for that.
 */
EXPORTED void *dlsym(void *handle, const char *symbol)
{
	const struct call *call = call_by_symbol(symbol);

	if (call) {
		void *address;

		if (dlsym_redirect(handle, call, &address))
			return address;
	}
	return dlsym_next()(handle, symbol);
}

/*
 * AddressSanitizer refuses to start a program unless it is the first library, in case an earlier
 * one replaces malloc(). We do not, so this turns the check off. If the program defines this
 * function too, its definition wins.
 */
EXPORTED const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}
