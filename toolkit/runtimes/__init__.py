"""The table of runtimes, and the protocol that they share. Each is imported on first use."""

import importlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, cast

from toolkit.errors import ToolkitError, UnavailableError
from toolkit.spec import Kind, Precision, Shape, Spec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import nn

type Batch = NDArray[np.float32]
type Program = bytes | nn.Module
"""What a runtime loads: an ONNX graph, a TensorRT plan, native code or a module."""

DEVICES = ("cpu", "cuda")
_NOUNS = {"cpu": "CPU", "cuda": "GPU"}


class Runtime(Protocol):
    def run(self, batch: Batch) -> Batch:
        """Map contiguous float32 NCHW to a new array of the same shape. Not thread-safe."""


class Backend[P: Program](Protocol):
    """What each runtime's module provides."""

    def check(self, device: str) -> str:
        """Name the library's version and the hardware, or raise UnavailableError."""

    def precisions(self, device: str) -> set[Precision]:
        """The reduced precisions that it has arithmetic for on this machine."""

    def start(self, program: P, spec: Spec, shape: Shape, device: str, workers: int = 1) -> Runtime:
        """Load `program`, to run on batches of `shape` beside so many `workers` in all."""


@dataclass(frozen=True)
class Entry:
    """A runtime `loads` one kind of program. A module or an ONNX file is compiled to that.

    With `launches_each_node`, a graph for the GPU should have few nodes. `refuses` are precisions
    that it cannot even load, and `prefers` is what it picks by itself where the hardware has it.
    """

    devices: tuple[str, ...]
    loads: Kind
    launches_each_node: bool = False
    refuses: tuple[Precision, ...] = ()
    prefers: Precision = "fp32"

    def takes(self, kind: str) -> bool:
        sources = {"engine": ("module", "onnx"), "native": ("module", "onnx"), "onnx": ("module",)}
        return kind in (self.loads, *sources.get(self.loads, ()))


# In order of preference. Each has a module of its name in this package.
RUNTIMES = {
    "tensorrt": Entry(("cuda",), "engine"),
    "native": Entry(("cpu",), "native", refuses=("fp16", "bf16", "int8")),
    "openvino": Entry(("cpu",), "onnx", prefers="bf16"),
    "onnxruntime": Entry(DEVICES, "onnx", launches_each_node=True, refuses=("bf16",)),
    "torch": Entry(DEVICES, "module"),
    "numpy": Entry(("cpu",), "baseline"),
}
# Those for what must run somewhere before a runtime is chosen. The first is always installed.
PORTABLE, FOR_ENGINES = "openvino", "tensorrt"
NATIVE = "native"


def backend(name: str) -> Backend[Program]:
    try:
        return cast(Backend[Program], importlib.import_module(f"toolkit.runtimes.{name}"))
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f"{error.name} is not installed.\nInstall it from the toolkit checkout: pip install ."
        ) from error


def check_device(device: str | None) -> None:
    if device is not None and device not in DEVICES:
        raise ToolkitError(f"There is no device {device!r}.\nChoose from: {', '.join(DEVICES)}.")


def check_computes(runtime: str, device: str, precisions: Iterable[Precision]) -> None:
    own = backend(runtime).precisions(device)
    if missing := sorted(set(precisions) - own):
        raise UnavailableError(
            f"{runtime} has no {' or '.join(missing)} arithmetic on this {_NOUNS[device]}.\n"
            f"Choose from: {', '.join(['auto', 'fp32', *sorted(own)])}."
        )


def out_of_memory(shape: tuple[int, ...]) -> UnavailableError:
    return UnavailableError(
        f"There is not enough memory for a batch of {shape}.\n"
        "Close other programs that use the device, or use a smaller batch or image."
    )


def able(kind: str, device: str) -> list[str]:
    """The runtimes that take this kind of model on `device`, whether or not they are installed."""
    return [name for name, e in RUNTIMES.items() if e.takes(kind) and device in e.devices]


def choose(kind: str, runtime: str | None, device: str | None) -> tuple[str, str]:
    """The first runtime that works, and the device. What was asked for is never replaced."""
    check_device(device)
    if runtime is not None and runtime not in RUNTIMES:
        raise ToolkitError(f"There is no runtime {runtime!r}.\nChoose from: {', '.join(RUNTIMES)}.")
    only = RUNTIMES[runtime].devices[0] if runtime and kind != "engine" else None
    device = device or only or ("cuda" if kind == "engine" else "cpu")
    names = able(kind, device)
    if kind == "baseline" and (not names or runtime not in (None, *names)):
        raise ToolkitError(
            "BM3D and K-SVD run only on NumPy, on a CPU.\nDrop --runtime and --device."
        )
    if not names:
        raise ToolkitError("An engine runs only on cuda.\nOn a CPU, use its model or ONNX file.")
    if runtime is not None and runtime not in names:
        raise ToolkitError(
            f"{runtime} cannot run this model on {device}.\nChoose from: {', '.join(names)}."
        )
    reasons = []
    for name in [runtime] if runtime else names:
        try:
            backend(name).check(device)
        except UnavailableError as error:
            if runtime or len(names) == 1:
                raise
            reasons.append(f"\n  {name}: {str(error).splitlines()[0]}")
        else:
            return name, device
    raise UnavailableError(
        f"Nothing here can run on {device}:{''.join(reasons)}\n"
        "Use --device cpu, or run `toolkit doctor`."
    )
