# SPDX-License-Identifier: MIT
"""Streams of the fake driver, for tests that run under `with_fake_driver`."""

import contextlib
import ctypes
import threading


class Stream:
    def __init__(self):
        self.cuda = ctypes.CDLL("libcuda.so.1")
        context, self.handle = ctypes.c_void_p(), ctypes.c_void_p()
        assert self.cuda.cuInit(0) == 0
        assert self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert self.cuda.cuCtxPushCurrent_v2(context) == 0
        assert self.cuda.cuStreamCreate(ctypes.byref(self.handle), 1) == 0
        self.ptr = self.handle.value

    def hold(self):
        self.cuda.fake_cuda_hold(self.handle)

    def release(self):
        self.cuda.fake_cuda_release(self.handle)

    def upload(self, device_address, host_address, size):
        arguments = map(ctypes.c_void_p, (device_address, host_address, size))
        assert self.cuda.cuMemcpyHtoDAsync_v2(*arguments, self.handle) == 0

    def download(self, host_address, device_address, size):
        arguments = map(ctypes.c_void_p, (host_address, device_address, size))
        assert self.cuda.cuMemcpyDtoHAsync_v2(*arguments, self.handle) == 0
        assert self.cuda.cuStreamSynchronize(self.handle) == 0


@contextlib.contextmanager
def held_torch_stream(seconds=0.5):
    """Makes current a PyTorch stream that runs nothing for that long. Needs the fake runtime."""
    import torch

    cuda, stream = ctypes.CDLL("libcuda.so.1"), torch.cuda.Stream()
    handle = ctypes.c_void_p(stream.cuda_stream)
    cuda.fake_cuda_hold(handle)
    release = threading.Timer(seconds, cuda.fake_cuda_release, [handle])
    release.start()
    with torch.cuda.stream(stream):
        yield
    release.join()
