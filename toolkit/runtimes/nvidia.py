"""Access to TensorRT and the CUDA runtime, shared by building and running engines."""

import functools
import importlib.util
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from toolkit.errors import ToolkitError, UnavailableError, require

# In order of preference, with the extra that installs each.
LIBRARIES = {"tensorrt": "tensorrt", "tensorrt_rtx": "tensorrt-rtx"}


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str


def library(name: str | None = None) -> ModuleType:
    """Import the named TensorRT, or the one that is installed."""
    name = name or next(filter(importlib.util.find_spec, LIBRARIES), None)
    if name is None:
        raise UnavailableError(
            "TensorRT is not installed.\nInstall it from the toolkit checkout: "
            'pip install ".[tensorrt]", or ".[tensorrt-rtx]", which builds without a GPU.'
        )
    return require(name, LIBRARIES[name])


@functools.cache
def logger(trt: ModuleType) -> Any:
    """TensorRT keeps the first logger it is given, so there is one. It collects `errors`."""

    class Collector(trt.ILogger):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                self.errors.append(message)

    return Collector()


def last_error(trt: ModuleType) -> str:
    errors = logger(trt).errors
    message = errors[-1].strip() if errors else "it gave no reason"
    errors.clear()
    return str(message)


def cudart() -> ModuleType:
    return require("cuda.bindings.runtime", "tensorrt")


def call(function: str, *arguments: Any) -> Any:
    """Call the CUDA runtime, check its status, and return its result if it has one."""
    status, *results = getattr(cudart(), function)(*arguments)
    if int(status):
        raise ToolkitError(f"{function} failed with {status.name}.\nCheck the GPU with nvidia-smi.")
    return results[0] if results else None


def gpu() -> Gpu:
    """Describe the current GPU. Call this first: without a driver TensorRT's runtime can crash."""
    status, count = cudart().cudaGetDeviceCount()
    if int(status) or not count:
        raise UnavailableError(
            f"There is no usable NVIDIA GPU ({status.name}).\n"
            "Run on a machine with a GPU and its driver, or use a model or ONNX file on the CPU."
        )
    properties = call("cudaGetDeviceProperties", call("cudaGetDevice"))
    return Gpu(properties.name.decode(), f"{properties.major}.{properties.minor}")
