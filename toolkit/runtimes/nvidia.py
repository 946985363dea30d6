"""Access to TensorRT, shared by building and running engines."""

import functools
import importlib.util
from types import ModuleType
from typing import Any

from toolkit.errors import UnavailableError, require

# In order of preference, with the extra that installs each.
LIBRARIES = {"tensorrt": "tensorrt", "tensorrt_rtx": "tensorrt-rtx"}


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
