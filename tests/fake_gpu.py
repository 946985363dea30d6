"""Stands in for CUDA's driver, TensorRT's runtime and torch's streams, on host memory.

Work on a stream runs late and in a random order, as far as events allow, so a missing wait gives a
wrong result. It checks our side of the calls. It proves nothing about a real GPU.
"""

import contextlib
import ctypes
import gc
import inspect
import itertools
import random
import sys
import threading
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

real = pytest.importorskip("cuda.bindings.driver")
PRIMARY = 77


def floats(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


class Bindings:
    """Calls the stand-in as cuda-bindings would the driver, after checking the real signature."""

    def __init__(self, gpu):
        self._gpu = gpu

    def __getattr__(self, name):
        found = getattr(real, name)
        return partial(self._call, name, found) if name.startswith("cu") else found

    def _call(self, name, function, *arguments):
        gpu = self._gpu
        inspect.signature(function).bind(*arguments)
        needs_context = not name.startswith(("cuInit", "cuDevice", "cuCtxPush"))
        assert not needs_context or gpu.contexts[threading.get_ident()][-1:] == [PRIMARY], name
        gpu.calls.append(name)
        if name == gpu.failing:
            return (real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
        with gpu.lock:
            result = getattr(gpu, name)(*arguments)
            gpu.advance()
        return (real.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))


class FakeGpu:
    """Every engine on it computes `compute`."""

    def __init__(self, monkeypatch, compute=None, seed=0):
        self.compute, self.succeeds, self.failing = compute, True, None
        self.random, self.lock, self.numbers = (
            random.Random(seed),
            threading.RLock(),
            itertools.count(100),
        )
        self.calls, self.contexts = [], defaultdict(list)
        self.held, self.freed, self.owners = {}, [], {}
        self.queues, self.done, self.events = defaultdict(list), defaultdict(int), {}
        self.model_ms = 2
        self.capturing, self.clock, self.engines = {}, 0, []
        self.monkeypatch, self.eagerness, self.capability = monkeypatch, 0.1, (8, 9)
        runtime = SimpleNamespace(
            cudaGetDeviceCount=lambda: (0, 1),
            cudaGetDevice=lambda: (0, 0),
            cudaGetDeviceProperties=lambda _: (
                0,
                SimpleNamespace(
                    name=b"Fake GPU", major=self.capability[0], minor=self.capability[1]
                ),
            ),
        )
        monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", runtime)
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", Bindings(self))

    def with_tensorrt(self):
        from toolkit.runtimes import nvidia

        runtime = SimpleNamespace(deserialize_cuda_engine=partial(FakeEngine, self))
        self.monkeypatch.setattr(nvidia.library(), "Runtime", lambda logger: runtime)
        return self

    def with_torch(self):
        """Modules stay on the CPU, and Triton's interpreter runs their kernels."""
        import torch

        from toolkit.runtimes import torch as runtime

        def in_order(stream):
            if stream is not None:
                self.cuStreamSynchronize(stream.cuda_stream)
                self.queue(stream.cuda_stream, self.tick)
            return contextlib.nullcontext()

        def place(cuda):
            return torch.device("cpu"), SimpleNamespace(cuda_stream=next(self.numbers))

        self.monkeypatch.setattr(runtime, "check", lambda device: "on Fake GPU")
        self.monkeypatch.setattr(runtime, "_device_and_stream", place)
        self.monkeypatch.setattr(runtime, "_captured", lambda step, stream: step)
        self.monkeypatch.setattr(torch.cuda, "stream", in_order)
        return self

    def with_onnxruntime(self):
        """Real `sessions` on the CPU, which run when their stream gets to them."""
        import onnxruntime as ort

        gpu, self.sessions = self, []

        class Session(ort.InferenceSession):
            def __init__(self, graph, options, providers, **more):
                ((self.provider, self.settings),) = providers
                on_cpu = ["CPUExecutionProvider"]
                if self.provider not in on_cpu:
                    assert (
                        options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
                    )
                    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0")
                    gpu.sessions.append(self)
                super().__init__(graph, options, on_cpu, **more)

            def get_providers(self):
                return [self.provider]

            def run_with_iobinding(self, binding, options):
                assert (
                    options.get_run_config_entry("disable_synchronize_execution_providers") == "1"
                )
                work = partial(super().run_with_iobinding, binding)
                gpu.queue(int(self.settings["user_compute_stream"]), work)

        host = ort.OrtDevice.make("cpu", 0)
        self.monkeypatch.setattr(ort.OrtDevice, "make", lambda *place: host)
        self.monkeypatch.setattr(ort, "InferenceSession", Session)
        providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
        self.monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
        return self

    def array(self, values, stream=None, **facts):
        """A device array of another library. `values` shows its memory as it is now."""
        values = np.array(values)
        interface = values.__array_interface__ | {"stream": stream} | facts
        return SimpleNamespace(values=values, __cuda_array_interface__=interface)

    # Streams

    def queue(self, stream, work, after=None):
        if stream in self.capturing:
            self.capturing[stream].append(work)
        else:
            self.queues[stream].append((work, after))

    def run_until(self, stream, count):
        while self.done[stream] < count:
            work, after = self.queues[stream][self.done[stream]]
            if after:
                self.run_until(*after)
            self.done[stream] += 1
            work()

    def tick(self):
        self.clock += self.model_ms

    def advance(self):
        busy = [stream for stream, work in self.queues.items() if self.done[stream] < len(work)]
        if busy and self.random.random() < self.eagerness:
            stream = self.random.choice(busy)
            self.run_until(stream, self.done[stream] + 1)

    def check_alive(self, address, size):
        for block in self.freed:
            assert not 0 <= address - block.ctypes.data < block.nbytes, "used after it was freed"
        for block in self.held.values():
            if isinstance(block, np.ndarray) and 0 <= address - block.ctypes.data < block.nbytes:
                assert address + size <= block.ctypes.data + block.nbytes, "past the end"

    # The driver

    def _create(self, *arguments, value=None):
        self.held[handle := next(self.numbers)] = value
        return handle

    def _destroy(self, handle):
        if isinstance(block := self.held.pop(handle), np.ndarray):
            self.freed.append(block)

    cuStreamCreate = cuEventCreate = cuModuleLoadData = _create
    cuStreamDestroy = cuEventDestroy = cuModuleUnload = cuMemFree = cuMemFreeHost = _destroy
    cuGraphDestroy = cuGraphExecDestroy = _destroy

    def cuInit(self, flags):
        pass

    def cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    def cuDeviceGetPCIBusId(self, length, device):
        return b"0000:01:00.0\0".ljust(length)

    def cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(PRIMARY)

    def cuCtxPushCurrent(self, context):
        self.contexts[threading.get_ident()].append(context)

    def cuCtxPopCurrent(self):
        return self.contexts[threading.get_ident()].pop()

    def cuMemAlloc(self, size, flags=None):
        block = np.full(-(-size // 4), np.nan, np.float32)
        self.held[block.ctypes.data] = block
        return block.ctypes.data

    cuMemHostAlloc = cuMemAlloc

    def cuPointerGetAttribute(self, kind, address):
        ordinal, context = self.owners.get(address, (0, PRIMARY))
        return ordinal if "ORDINAL" in kind.name else real.CUcontext(context)

    def cuMemcpyAsync(self, target, source, size, stream):
        def copy():
            self.check_alive(source, size)
            self.check_alive(target, size)
            ctypes.memmove(target, source, size)

        self.queue(stream, copy)

    def cuMemsetD32Async(self, target, value, count, stream):
        self.queue(stream, lambda: floats(target, count).view(np.uint32).fill(value))

    def cuEventRecord(self, event, stream):
        times = []
        self.queue(stream, lambda: times.append(self.clock))
        self.events[event] = stream, len(self.queues[stream]), times

    def cuStreamWaitEvent(self, stream, event, flags):
        self.queue(stream, lambda: None, self.events[event][:2])

    def cuEventElapsedTime(self, start, end):
        return float(self.events[end][2][0] - self.events[start][2][0])

    def cuStreamSynchronize(self, stream):
        self.run_until(stream, len(self.queues[stream]))

    def cuStreamBeginCapture(self, stream, mode):
        assert not gc.isenabled()
        self.capturing[stream] = []

    def cuStreamEndCapture(self, stream):
        return self._create(value=self.capturing.pop(stream))

    def cuGraphInstantiate(self, graph, flags):
        return self._create(value=self.held[graph])

    def cuGraphLaunch(self, graph, stream):
        for work in self.held[graph]:
            self.queue(stream, work)

    def cuModuleGetFunction(self, module, name):
        return module

    def cuLaunchKernel(self, kernel, blocks, _y, _z, threads, _ty, _tz, shared, stream, given, _):
        (address, count, flag), _ = given

        def find_nonfinite():
            if not np.isfinite(floats(address, min(count, blocks * threads))).all():
                floats(flag, 1)[0] = 1

        self.queue(stream, find_nonfinite)


class FakeEngine:
    """Also its own context, configuration and cache."""

    def __init__(self, gpu, plan):
        self.gpu, self.addresses, self.memory, self.restored = gpu, {}, None, None
        self.plan = plan
        gpu.engines.append(self)

    def create_runtime_config(self):
        return self

    create_runtime_cache = create_runtime_config

    def create_execution_context(self, settings):
        assert (self.strategy if settings is self else settings).name == "USER_MANAGED"
        return self

    def set_execution_context_allocation_strategy(self, strategy):
        self.strategy = strategy

    def set_runtime_cache(self, cache):
        return True

    def serialize(self):
        return b"kernels"

    def deserialize(self, blob):
        self.restored = blob
        return True

    def set_input_shape(self, name, shape):
        self.shape = shape
        return name == "image"

    def get_tensor_shape(self, name):
        return self.shape

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def update_device_memory_size_for_shapes(self):
        return 64 * int(np.prod(self.shape))

    def set_device_memory(self, address, size):
        self.memory = size

    def execute_async_v3(self, stream):
        assert self.memory

        def run():
            source, target = (
                floats(self.addresses[name], int(np.prod(self.shape))).reshape(self.shape)
                for name in ("image", "denoised")
            )
            np.copyto(target, self.gpu.compute(source))
            self.gpu.tick()

        self.gpu.queue(stream, run)
        return self.gpu.succeeds
