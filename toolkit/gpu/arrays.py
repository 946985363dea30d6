"""The caller's device arrays and streams, through `__cuda_array_interface__`."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.gpu.driver import LEGACY_STREAM, Cuda

# Where each library has its `empty_like`.
MAKERS = {"torch": "torch", "cupy": "cupy", "pycuda": "pycuda.gpuarray"}


@dataclass(frozen=True)
class View:
    """Contiguous float32 on a GPU, and the stream that its library is working on."""

    address: int
    shape: tuple[int, ...]
    stream: int
    read_only: bool = False

    @property
    def size(self) -> int:
        return 4 * math.prod(self.shape)


def is_on_gpu(array: Any) -> bool:
    if _library(array) == "torch":
        return bool(array.is_cuda)
    return hasattr(array, "__cuda_array_interface__")


def view(array: Any) -> View:
    if not is_on_gpu(array):
        raise ToolkitError(
            f"This {type(array).__name__} is not on a GPU.\n"
            "Give a torch, CuPy or PyCUDA array, or call the denoiser on NumPy arrays."
        )
    from_torch = _library(array) == "torch"
    facts = (array.detach() if from_torch else array).__cuda_array_interface__
    shape, strides, dtype = tuple(facts["shape"]), facts.get("strides"), np.dtype(facts["typestr"])
    if dtype != np.float32:
        raise ToolkitError(f"The device array holds {dtype}.\nConvert it to float32.")
    steps = zip(shape, strides or (), strict=False)
    gaps = any(n > 1 and step != 4 * math.prod(shape[i + 1 :]) for i, (n, step) in enumerate(steps))
    if gaps or facts.get("mask") is not None:
        raise ToolkitError("The device array is not contiguous.\nCopy it into C order.")
    # torch leaves its stream out of the interface.
    cuda = from_torch and sys.modules["torch"].cuda
    stream = cuda.current_stream(array.device) if cuda else facts.get("stream")
    return View(facts["data"][0], shape, stream_handle(stream or 0), facts["data"][1])


def empty_like(array: Any) -> Any:
    if (library := _library(array)) is None:
        raise ToolkitError(
            f"toolkit cannot make a {type(array).__name__} for the result.\n"
            "Give one: denoise.enqueue(pixels, out), then denoise.wait()."
        )
    return sys.modules[MAKERS[library]].empty_like(array)


def stream_handle(stream: Any) -> int:
    """Take an integer, or a stream of torch, CuPy, PyCUDA or cuda-python."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    try:
        return int(getattr(stream, "handle", getattr(stream, "ptr", stream))) or LEGACY_STREAM
    except (TypeError, ValueError) as error:
        raise ToolkitError(
            f"A {type(stream).__name__} is not a CUDA stream.\nGive a stream, or its handle."
        ) from error


def check_pair(source: View, target: View) -> None:
    """Refuse a `target` that cannot take the result of `source`."""
    if target.shape != source.shape or target.read_only:
        raise ToolkitError(
            f"The result needs a writable array of {source.shape}, and `out` is "
            f"{'read-only' if target.read_only else target.shape}.\nGive one, or leave it out."
        )
    if 0 < abs(target.address - source.address) < source.size:
        raise ToolkitError("`out` overlaps the input.\nGive the input itself, or another array.")


def check_place(cuda: Cuda, array: View) -> None:
    """Refuse memory of another GPU or context."""
    kinds = cuda.api.CUpointer_attribute
    ordinal, context = (
        int(cuda.call("cuPointerGetAttribute", kind, array.address))
        for kind in (kinds.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, kinds.CU_POINTER_ATTRIBUTE_CONTEXT)
    )
    if ordinal != cuda.ordinal:
        raise ToolkitError(
            f"The array is on GPU {ordinal}, and the model on GPU {cuda.ordinal}.\n"
            f"Make GPU {ordinal} current before toolkit.load, or move the array."
        )
    # Memory from a pool belongs to no context.
    if context not in (0, cuda.context):
        raise ToolkitError(
            "The array is not in the GPU's primary context.\n"
            "With PyCUDA, import pycuda.autoprimaryctx instead of pycuda.autoinit."
        )


def _library(array: Any) -> str | None:
    homes = (kind.__module__.partition(".")[0] for kind in type(array).__mro__)
    return next((home for home in homes if home in MAKERS), None)
