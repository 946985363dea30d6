"""Stands in for the CUDA runtime and TensorRT's runtime, with host memory and a Python function.

It checks our side of the calls. It proves nothing about a real GPU.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

from toolkit.runtimes import nvidia


class FakeGpu:
    cudaMemcpyKind = SimpleNamespace(cudaMemcpyHostToDevice=1, cudaMemcpyDeviceToHost=2)

    def __init__(self, monkeypatch, compute):
        self.compute = compute
        self.memory, self.addresses, self.queued = {}, {}, []
        self.succeeds = True
        monkeypatch.setattr(nvidia, "cudart", lambda: self)
        monkeypatch.setattr(nvidia.library(), "Runtime", lambda logger: self)

    def cudaGetDeviceCount(self):
        return 0, 1

    def cudaGetDevice(self):
        return 0, 0

    def cudaGetDeviceProperties(self, device):
        return 0, SimpleNamespace(name=b"Fake GPU", major=8, minor=9)

    def cudaStreamCreate(self):
        return 0, 7

    def cudaStreamDestroy(self, stream):
        return (0,)

    def cudaMalloc(self, size):
        block = np.empty(size // 4, np.float32)
        self.memory[block.ctypes.data] = block
        return 0, block.ctypes.data

    def cudaFree(self, address):
        self.memory.pop(address, None)
        return (0,)

    def cudaMemcpyAsync(self, target, source, size, kind, stream):
        assert self.memory[target if kind == 1 else source].nbytes >= size
        self.queued.append(lambda: ctypes.memmove(target, source, size))
        return (0,)

    def cudaStreamSynchronize(self, stream):
        while self.queued:
            self.queued.pop(0)()
        return (0,)

    def deserialize_cuda_engine(self, plan):
        return self

    def create_execution_context(self):
        return self

    def set_input_shape(self, name, shape):
        self.shape = shape
        return name == "image"

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        source, target = (
            self.memory[self.addresses[name]][: np.prod(self.shape)].reshape(self.shape)
            for name in ("image", "denoised")
        )
        self.queued.append(lambda: np.copyto(target, self.compute(source)))
        return self.succeeds
