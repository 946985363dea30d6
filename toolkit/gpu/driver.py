"""The CUDA driver, with every status checked. Handles and addresses are integers."""

import ctypes
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import ToolkitError, ToolkitWarning, UnavailableError, first_line, require

OUT_OF_MEMORY = 2
"""The status, in both the driver's API and the runtime's."""
LEGACY_STREAM = 1
"""The default stream, under the name that no build option changes."""


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    ordinal: int = 0


def bindings(name: str) -> ModuleType:
    return require(f"cuda.bindings.{name}", "cuda")


def gpu() -> Gpu:
    """Describe the current GPU. Call this first: without a driver TensorRT's runtime can crash."""
    # Unlike the driver's API, this one answers when the driver is missing or too old.
    runtime = bindings("runtime")
    status, count = runtime.cudaGetDeviceCount()
    if int(status) or not count:
        raise UnavailableError(
            f"There is no usable NVIDIA GPU ({status.name}).\n"
            "Run on a machine with a GPU and its driver, or use a model or ONNX file on the CPU."
        )
    ordinal = checked(runtime, "cudaGetDevice")
    properties = checked(runtime, "cudaGetDeviceProperties", ordinal)
    return Gpu(properties.name.decode(), f"{properties.major}.{properties.minor}", ordinal)


def checked(api: ModuleType, function: str, *arguments: Any) -> Any:
    status, *results = getattr(api, function)(*arguments)
    if int(status):
        # Another program may give the memory back.
        raise (UnavailableError if int(status) == OUT_OF_MEMORY else ToolkitError)(
            f"{function} failed with {status.name}.\nCheck the GPU and its memory with nvidia-smi."
        )
    return results[0] if results else None


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a capture: garbage may hold GPU memory, and freeing that would spoil the graph."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Cuda:
    """The current GPU's primary context, which torch and CuPy share, and what we hold in it.

    All calls belong inside `current()`. `close` frees what was made, once it is no longer in use.
    """

    def __init__(self) -> None:
        self.ordinal = gpu().ordinal
        self.api = bindings("driver")
        self.call("cuInit", 0)
        # Never released: the runtimes keep their own state in it until the process ends.
        device = self.call("cuDeviceGet", self.ordinal)
        self.context = int(self.call("cuDevicePrimaryCtxRetain", device))
        self._held = ExitStack()

    def call(self, function: str, *arguments: Any) -> Any:
        return checked(self.api, function, *arguments)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Work in our context, whichever the calling thread has."""
        self.call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def close(self) -> None:
        self._held.close()

    def stream(self) -> int:
        flags = int(self.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return self._make("cuStreamCreate", "cuStreamDestroy", flags)

    def event(self, *, timed: bool = False) -> int:
        flags = 0 if timed else int(self.api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self._make("cuEventCreate", "cuEventDestroy", flags)

    def memory(self, size: int) -> int:
        return self._make("cuMemAlloc", "cuMemFree", size)

    def pinned(self, count: int) -> NDArray[np.float32]:
        """Host memory that the GPU reads and writes at the same address. It ends with `close`."""
        flags = self.api.CU_MEMHOSTALLOC_DEVICEMAP
        address = self._make("cuMemHostAlloc", "cuMemFreeHost", 4 * count, flags)
        return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))

    def kernel(self, ptx: str, name: str) -> int:
        module = self._make("cuModuleLoadData", "cuModuleUnload", ptx.encode() + b"\0")
        return int(self.call("cuModuleGetFunction", module, name.encode()))

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self.call("cuMemcpyAsync", target, source, size, stream)

    def captured(self, enqueue: Callable[[], None], stream: int) -> Callable[[], None]:
        """What `enqueue` puts on `stream`, as a CUDA graph or, with a warning, as it is."""
        # A runtime plans its memory on the first run and allocates it on the second.
        for _ in range(2):
            enqueue()
        self.call("cuStreamSynchronize", stream)
        try:
            graph = self._record(enqueue, stream)
        except ToolkitError as error:
            note = f"The model runs without a CUDA graph, which is slower: {first_line(error)}."
            warnings.warn(note, ToolkitWarning, stacklevel=2)
            return enqueue

        def launch(keeps_the_runtime_alive: object = enqueue) -> None:
            self.call("cuGraphLaunch", graph, stream)

        return launch

    def _record(self, enqueue: Callable[[], None], stream: int) -> int:
        mode = self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with collector_paused():
            self.call("cuStreamBeginCapture", stream, mode)
            try:
                enqueue()
            finally:
                graph = self._make("cuStreamEndCapture", "cuGraphDestroy", stream)
        return self._make("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)

    def _make(self, create: str, destroy: str, *arguments: Any) -> int:
        handle = int(self.call(create, *arguments))
        self._held.callback(checked, self.api, destroy, handle)
        return handle
