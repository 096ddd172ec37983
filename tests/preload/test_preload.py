# SPDX-License-Identifier: MIT
"""What is served and what is not, the report, and life beside other libraries."""

import re
import sys
import textwrap

import pytest
from jobs import (
    BUILD,
    CONTRACT,
    PINNED,
    PRELOAD,
    ROOT,
    counted,
    preloaded,
    run,
    same_with_and_without,
)

FAKE = BUILD / "fake-cuda/libcuda.so.1"
ALLOCATE = """
    #include "fake-cuda/cuda_calls.h"
    static int allocate(void)
    {
        CUcontext context;
        void *block;

        return cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
               cuMemHostAlloc(&block, 32 << 20, 0) || cuMemFreeHost(block);
    }
"""


def python(code):
    """A command that has opened the driver as Numba does, and can allocate."""
    start = """
        import ctypes, os, sys
        from ctypes import byref, c_size_t, c_void_p
        cuda, context, MIB = ctypes.CDLL("libcuda.so.1"), c_void_p(), 1 << 20
        cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
        cuda.cuCtxSetCurrent(context)

        def allocate(size=32 * MIB, flags=0):
            block = c_void_p()
            assert cuda.cuMemHostAlloc(byref(block), c_size_t(size), flags) == 0
            ctypes.memset(block, 1, size)
            return block

        def free(block):
            assert cuda.cuMemFreeHost(block) == 0
    """
    return sys.executable, "-c", textwrap.dedent(start) + textwrap.dedent(code)


def compiled(path, source, *flags):
    path.with_suffix(".c").write_text(source)
    folders = [f"-I{ROOT}/{name}" for name in ("lib", "lib/include", "tests")]
    run("cc", "-D_GNU_SOURCE", "-fPIC", *folders, path.with_suffix(".c"), "-o", path, *flags)
    return path


def test_the_report_says_what_went_where():
    result = preloaded(*python("allocate(), allocate(), allocate(MIB), allocate(flags=4)"))
    assert re.sub(r"pinned: python\S*\[\d+\]: |\d+ ms, ", "", result.stderr).splitlines() == [
        "2 allocations, 64 MiB, served",
        "1 allocation, 1 MiB, left to the driver: too small to gain",
        "1 allocation, 32 MiB, left to the driver: "
        "write-combined, read-only or other special flags",
    ]
    assert "no pinned memory was asked for" in preloaded(*python("cuda.cuMemFreeHost")).stderr


def test_a_forked_child_reports_only_its_own():
    result = preloaded(*python("allocate()\nif os.fork(): os.wait()"))
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("value, served", [("1", 1), ("yes", 1), ("0", 0), ("Off", 0), ("", 0)])
def test_plain_ld_preload(value, served):
    result = run(*python("free(allocate())"), LD_PRELOAD=PRELOAD, PINNED_REPORT=value)
    assert counted(result, "served") == len(result.stderr.splitlines()) == served


def test_nothing_is_printed_unasked():
    assert run(PINNED, "run", *python("allocate()"), FAKE_CUDA_REGISTER_MAX="1M").stderr == ""


@pytest.mark.parametrize(
    "environment, reason",
    [
        ({"FAKE_CUDA_REGISTER_MAX": "1M"}, "refused to register"),
        ({"FAKE_CUDA_FAIL": "cuDeviceGetAttribute:1"}, "another address"),
        ({"PINNED_CONF": "backend:driver"}, "PINNED_CONF"),
        ({"PINNED_CONF": "cuda:off"}, "PINNED_CONF"),
        ({"PINNED_CONF": "host_max:16M"}, "host_max"),
    ],
)
def test_what_we_cannot_serve_goes_to_the_driver_and_leaves_nothing(environment, reason):
    code = "free(allocate()); print(open('/proc/self/maps').read().count('/dev/zero'))"
    assert counted(same_with_and_without(*python(code), **environment), reason) == 1


def test_host_max_counts_live_blocks():
    code = "first = allocate(); allocate(); free(first); allocate()"
    result = preloaded(*python(code), PINNED_CONF="host_max:48M")
    assert (counted(result, "served"), counted(result, "host_max")) == (2, 1)


def test_bad_settings_warn_once_and_the_job_goes_on():
    result = run(*python("allocate(), allocate()"), LD_PRELOAD=PRELOAD, PINNED_CONF="thraeds:1")
    (warning,) = result.stderr.splitlines()
    assert "thraeds" in warning


def test_a_later_cudas_form_of_a_call_is_not_taken_for_ours():
    code = """
        address = c_void_p()
        cuda.cuGetProcAddress_v2(b"cuMemFreeHost", byref(address), 99000, c_size_t(0), None)
        print(ctypes.CFUNCTYPE(ctypes.c_int)(address.value)())
        free(allocate())
    """
    assert counted(same_with_and_without(*python(code)), "unknown here") == 1


def test_other_calls_are_the_drivers_own():
    code = """
        asked, info = c_void_p(), (ctypes.c_char_p * 4)()
        cuda.cuGetProcAddress_v2(b"cuCtxSynchronize", byref(asked), 12000, c_size_t(0), None)
        for address in (asked, cuda.cuCtxSynchronize):
            ctypes.CDLL(None).dladdr(address, info)
            print(os.path.basename(info[0].decode()))
    """
    assert preloaded(*python(code)).stdout.split() == ["libcuda.so.1"] * 2


def test_a_process_without_cuda_gets_no_thread_driver_or_output():
    code = """if True:
        import ctypes, os
        maps = open("/proc/self/maps").read()
        print(len(os.listdir("/proc/self/task")), [n in maps for n in ("libcuda", "libnuma")])
        print(hasattr(ctypes.CDLL(None), "cuMemHostAlloc"))
    """
    result = same_with_and_without(sys.executable, "-c", code)
    assert (result.stdout, result.stderr) == ("1 [False, False]\nFalse\n", "")


def test_the_library_needs_only_libc_and_exports_only_what_it_replaces():
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", PRELOAD).stdout)
    assert set(needed) <= {"libc.so.6", "libdl.so.2", "libpthread.so.0"}
    symbols = run("nm", "-Dj", "--defined-only", PRELOAD).stdout.split()
    assert {name for name in symbols if name[:2] != "cu"} == {"dlsym", "__asan_default_options"}


def test_dlsym_answers_for_its_caller_and_keeps_dlerror(tmp_path):
    source = """
        #include <dlfcn.h>
        #include <stdio.h>
        int only_here;
        static void ask(void *handle, const char *symbol)
        {
            void *found = dlsym(handle, symbol);
            printf("%s %d %d\\n", symbol, !!found, !!dlerror());
        }
        __attribute__((constructor)) static void start(void)
        {
            ask(RTLD_DEFAULT, "only_here");
            ask(RTLD_NEXT, "only_here");
            ask(RTLD_NEXT, "puts");
            ask(RTLD_DEFAULT, "cuMemFreeHost");
            ask(dlopen("libm.so.6", RTLD_NOW), "cuMemFreeHost");
            ask(dlopen("libcuda.so.1", RTLD_NOW), "cuMemFreeHost");
            ask(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxDetach");
        }
    """
    plugin = compiled(tmp_path / "plugin.so", source, "-shared")
    result = same_with_and_without(sys.executable, "-c", f"import ctypes; ctypes.CDLL('{plugin}')")
    assert result.stdout.startswith("only_here 1 0\nonly_here 0 1\n")


def test_a_plugin_that_links_the_driver_and_allocates_as_it_loads(tmp_path):
    source = ALLOCATE + "__attribute__((constructor)) void go(void) { if (allocate()) _exit(9); }"
    plugin = compiled(tmp_path / "plugin.so", "#include <unistd.h>" + source, "-shared", FAKE)
    result = preloaded(sys.executable, "-c", f"import ctypes; ctypes.CDLL('{plugin}')")
    assert counted(result, "served") == 1


def test_a_plugin_whose_own_stub_would_load_the_driver(tmp_path):
    source = """
        #include <dlfcn.h>
        #include <stdio.h>
        int cuGetProcAddress(const char *name, void **address, int version, long flags)
        {
            __typeof__(cuGetProcAddress) *real = dlsym(dlopen("libcuda.so.1", RTLD_NOW), __func__);
            return real(name, address, version, flags);
        }
        __attribute__((constructor)) static void start(void)
        {
            printf("%d\\n", cuGetProcAddress("cuInit", &(void *){ 0 }, 12000, 0));
        }
    """
    plugin = compiled(tmp_path / "plugin.so", source, "-shared")
    result = same_with_and_without(sys.executable, "-c", f"import ctypes; ctypes.CDLL('{plugin}')")
    assert result.stdout == "0\n"


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("handle", ["RTLD_NEXT", 'dlopen("libcuda.so.1", RTLD_NOW)'])
def test_another_interposer_still_gets_its_calls(tmp_path, ours_first, handle):
    source = f"""
        #include <dlfcn.h>
        #include <stdio.h>
        int cuMemFreeHost(void *ptr)
        {{
            puts("seen");
            return ((int (*)(void *))dlsym({handle}, "cuMemFreeHost"))(ptr);
        }}
    """
    theirs = compiled(tmp_path / "theirs.so", source, "-shared")
    order = f"{PRELOAD} {theirs}" if ours_first else f"{theirs} {PRELOAD}"
    result = run(CONTRACT, "linked", "exit_early", LD_PRELOAD=order, PINNED_REPORT=1)
    assert result.stdout == run(CONTRACT, "linked", "exit_early", LD_PRELOAD=theirs).stdout
    assert counted(result, "another interposer" if ours_first else "served") == 1


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_a_sanitized_program(tmp_path, sanitizer):
    source = ALLOCATE + "int main(void) { return allocate(); }"
    program = compiled(tmp_path / "program", source, f"-fsanitize={sanitizer}", FAKE)
    assert counted(preloaded(ROOT / "tests/fixed-layout.sh", program), "served") == 1


@pytest.mark.parametrize("library", ["libpinned.so", "libpinned.a"])
def test_a_program_that_links_libpinned(tmp_path, library):
    source = """
        #include <pinned.h>
        int main(void)
        {
            struct pinned_pool *pool;
            void *block;

            return pinned_host_pool_create(NULL, &pool) || pinned_alloc(pool, 64 << 20, &block) ||
                   allocate() || pinned_free(pool, block) || pinned_pool_destroy(pool);
        }
    """
    libraries = [BUILD / library, FAKE, f"-Wl,-rpath,{BUILD}", "-lnuma", "-luring"]
    result = preloaded(compiled(tmp_path / "program", ALLOCATE + source, *libraries))
    assert (counted(result, "served"), counted(result, "prefaulted")) == (1, 1)


def test_a_program_that_imports_pinned():
    code = """
        import pinned
        array = pinned.empty(8 * MIB)
        array[:] = 1
        free(allocate())
        print(array.sum())
    """
    assert counted(same_with_and_without(*python(code)), "served") == 1
