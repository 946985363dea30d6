"""TensorRT engines, one synchronous batch at a time. This has never run on a GPU."""

import weakref

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.runtimes import Batch, Runtime, nvidia
from toolkit.spec import INPUT, OUTPUT, Engine, Precision, Shape, Spec


def check(device: str) -> str:
    trt = nvidia.library()
    return f"{trt.__name__} {trt.__version__} on {nvidia.gpu().name}"


def precisions(device: str) -> set[Precision]:
    ampere_or_later = float(nvidia.gpu().capability) >= 8
    return {"fp16", "bf16", "int8"} if ampere_or_later else {"fp16", "int8"}


def check_engine(engine: Engine, name: str) -> None:
    """Refuse a plan that was made for another TensorRT or another kind of GPU."""
    rebuild = f"Rebuild it here: toolkit export MODEL -o {name}"
    installed = nvidia.library(engine.library).__version__
    if installed != engine.version:
        raise ToolkitError(
            f"{name} was built with {engine.library} {engine.version}, but {installed} is "
            f"installed.\n{rebuild}"
        )
    gpu = nvidia.gpu()
    if engine.capability not in (None, gpu.capability):
        raise ToolkitError(
            f"{name} was built for compute capability {engine.capability} ({engine.gpu}), but "
            f"this GPU has {gpu.capability} ({gpu.name}).\n{rebuild}"
        )


def start(program: bytes, spec: Spec, shape: Shape, device: str, lanes: int = 1) -> Runtime:
    return Context(program, spec.engine.library if spec.engine else None)


class Context:
    """A loaded plan. It takes any shape within its profile."""

    def __init__(self, plan: bytes, library: str | None = None) -> None:
        nvidia.gpu()
        self._trt = trt = nvidia.library(library)
        self._runtime = trt.Runtime(nvidia.logger(trt))
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._require(self._engine is not None, "load the engine")
        self._context = self._engine.create_execution_context()
        self._require(self._context is not None, "create an execution context")
        self._stream = nvidia.call("cudaStreamCreate")
        weakref.finalize(self, nvidia.cudart().cudaStreamDestroy, self._stream)
        self._memory = (_DeviceMemory(0), _DeviceMemory(0))

    def run(self, batch: Batch) -> Batch:
        size, context, stream = batch.nbytes, self._context, self._stream
        if size > self._memory[0].size:
            self._memory = (_DeviceMemory(size), _DeviceMemory(size))
        source, target = (memory.address for memory in self._memory)
        self._require(context.set_input_shape(INPUT, batch.shape), f"take {batch.shape}")
        self._require(context.set_tensor_address(INPUT, source), "bind the input")
        self._require(context.set_tensor_address(OUTPUT, target), "bind the output")
        result = np.empty_like(batch)
        kind = nvidia.cudart().cudaMemcpyKind
        upload, download = kind.cudaMemcpyHostToDevice, kind.cudaMemcpyDeviceToHost
        try:
            nvidia.call("cudaMemcpyAsync", source, batch.ctypes.data, size, upload, stream)
            self._require(context.execute_async_v3(int(stream)), "run the engine")
            nvidia.call("cudaMemcpyAsync", result.ctypes.data, target, size, download, stream)
        finally:
            nvidia.call("cudaStreamSynchronize", stream)
        return result

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise ToolkitError(
                f"TensorRT could not {action}: {nvidia.last_error(self._trt)}\n"
                "Check the GPU's free memory, or rebuild the engine on this machine."
            )


class _DeviceMemory:
    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(nvidia.call("cudaMalloc", size)) if size else 0
        weakref.finalize(self, nvidia.cudart().cudaFree, self.address)
