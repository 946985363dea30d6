"""Access to TensorRT, shared by building and running engines."""

import functools
import importlib.util
from types import ModuleType
from typing import Any

from toolkit.errors import UnavailableError, require
from toolkit.gpu.driver import Gpu

# In order of preference, with the extra that installs each.
LIBRARIES = {"tensorrt": "tensorrt", "tensorrt_rtx": "tensorrt-rtx"}
# What TensorRT-RTX's portable engines run on. Turing needs engines of its own, and has less fp32.
RTX_CAPABILITIES = ("8.0", "8.6", "8.9", "12.0", "12.1")


def library(name: str | None = None) -> ModuleType:
    """Import the named TensorRT, or the one that is installed."""
    name = name or next(filter(importlib.util.find_spec, LIBRARIES), None)
    if name is None:
        raise UnavailableError(
            "TensorRT is not installed.\nInstall it from the toolkit checkout, with Python 3.14: "
            'pip install ".[tensorrt]", or ".[tensorrt-rtx]", which builds without a GPU.'
        )
    return require(name, LIBRARIES[name])


def check_supports(trt: ModuleType, gpu: Gpu) -> None:
    if trt.__name__ == "tensorrt_rtx" and gpu.capability not in RTX_CAPABILITIES:
        raise UnavailableError(
            f"TensorRT-RTX engines do not run on {gpu.name}, of compute capability "
            f"{gpu.capability}.\nUse --runtime torch, or install the full TensorRT: "
            'pip install ".[tensorrt]"'
        )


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
