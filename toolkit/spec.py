"""The record that travels with every checkpoint, ONNX file and engine. See docs/formats.md."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from toolkit.errors import ToolkitError

FORMAT_VERSION = 2
"""The newest. A file gets the lowest version that can describe it."""
METADATA_KEY = "toolkit.spec"
INPUT = "image"
OUTPUT = "denoised"
AXES = {0: "batch", 2: "height", 3: "width"}
"""What a dynamic graph calls them."""
MAX_SIDE = 2048
"""Of what a graph takes at once."""
MAX_IMAGE_SIDE = 16384
USUAL_SIDE = 512
PADDING_BELOW_HU = -1400
"""Scanners fill what they did not reconstruct with such values as -1500, -2000 and -3024."""
FLOOR_HU = -1024
"""Most scanners clip their noise here. Some, such as Canon's, do not."""
GROUPS = "cache-sized groups"
"""The rewrite that puts work in a Loop, which suits only a CPU."""
UNSIGNED = "unsigned int8"
"""The rewrite that gives inputs without a sign one more bit, which TensorRT does not take."""

Size = tuple[int, int]
Shape = tuple[int, int, int, int]
"""Batch, channels, height, width."""

Precision = Literal["fp32", "int16", "fp16", "bf16", "int8"]
HALVES: tuple[Precision, ...] = ("fp16", "bf16")
Kind = Literal["module", "baseline", "onnx", "engine", "native"]
Against = Literal["pytorch", "onnx"]


class Deviation(Struct, frozen=True):
    """How far one output is from the reference, in the model's unit.

    With `fp32_error`, the reference is the module in float64, from which it is so far in fp32.
    """

    case: str
    shape: Shape
    rms: float
    max: float
    bias: float
    fp32_error: float | None = None


class Budget(Struct, frozen=True):
    """The largest deviation allowed on any one input, which may be a batch."""

    rms: float
    max: float
    bias: float

    def times(self, factor: float) -> "Budget":
        return Budget(self.rms * factor, self.max * factor, self.bias * factor)

    def share(self, found: Deviation) -> float:
        """How much of its tightest limit `found` uses."""
        return max(found.rms / self.rms, found.max / self.max, abs(found.bias) / self.bias)


class Verification(Struct, frozen=True):
    """What a passed comparison measured."""

    against: Against
    runtimes: tuple[str, ...]
    tolerance: float
    cases: tuple[Deviation, ...]


class Probe(Struct, frozen=True):
    """An input and samples of its right output: checks a file where its model is not at hand."""

    shape: Shape
    tile: bytes
    expected: bytes


class Trial(Struct, frozen=True):
    """A candidate of `auto`: its time, unless it was out before, and why it lost, unless it won."""

    precision: str
    latency_ms: float | None
    lost: str | None


class Reduction(Struct, frozen=True, kw_only=True):
    """How a precision was chosen. Layers that `layers` does not name are in fp32.

    `held_back` says why a layer is not in the lowest precision. `data_slices` counts the user's
    slices in the calibration. `fused` names the parts that run on our kernels, and `unfused` says
    why others that have one do not.
    """

    budget: Budget
    data_slices: int
    layers: dict[str, Precision]
    held_back: dict[str, str]
    fused: tuple[str, ...] = ()
    unfused: dict[str, str] = {}
    timed_on: str | None = None
    trials: tuple[Trial, ...] = ()
    probe: Probe | None = None

    def mix(self) -> str:
        counts = Counter(self.layers.values()).most_common()
        mix = ", ".join(f"{n} layer{'s' * (n > 1)} in {precision}" for precision, n in counts)
        return f"{mix}, all else in fp32" if counts else "fp32 throughout"

    def kernel_notes(self) -> list[str]:
        count = f"{len(self.fused)} of {len(self.fused) + len(self.unfused)}"
        how = "" if self.layers else ", with each fp32 value as a sum of two in fp16"
        notes = [f"Fused kernels run {count} layers and blocks{how}."] if self.fused else []
        for reason in dict.fromkeys(self.unfused.values()):
            parts = ", ".join(part for part, why in self.unfused.items() if why == reason)
            notes.append(f"Ordinary layers in {parts}: {reason}.")
        return notes


class Engine(Struct, frozen=True):
    """Where a TensorRT plan came from, and whether it has been run."""

    library: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    gpu: str | None
    capability: str | None
    plan_sha256: str
    status: Literal["verified", "not run"]
    probe: Probe


class Spec(Struct, frozen=True, kw_only=True):
    """What a model is, what it accepts and what has been proved about it.

    The network sees `normalize[0]` as 0 and `normalize[1]` as 1. Pixels outside `range` are clamped
    on the way in and returned unchanged. `size` and `batch` are None where they are dynamic.
    A model without a `unit` takes 0 to 1. `precision` is the lowest of any layer. `branches` are
    shapes at which the network's code does not do what it did when it was traced. A `lean`
    engine also runs on TensorRT's lean runtime.
    """

    version: int = 1
    network: str
    arguments: dict[str, Any] = {}
    layout: str | None = None
    predicts_noise: bool = False
    channels: int = 1
    unit: Literal["HU"] | None = "HU"
    range: tuple[float, float]
    normalize: tuple[float, float]
    multiple: int = 1
    min_side: int = 16
    max_side: int = MAX_SIDE
    size: Size | None = None
    batch: int | None = None
    tile_overlap: int | None = None
    branches: tuple[Shape, ...] = ()
    precision: Precision = "fp32"
    reduction: Reduction | None = None
    weights_sha256: str = ""
    graph_sha256: str | None = None
    rewrites: tuple[str, ...] = ()
    verification: Verification | None = None
    lean: bool = False
    engine: Engine | None = None

    def __post_init__(self) -> None:
        for low, high in (self.range, self.normalize):
            if not is_range(low, high):
                raise ValueError(f"a range needs finite LO < HI, not {low:g} {high:g}")
        if self.precision != "fp32" and self.reduction is None:
            raise ValueError(f"{self.precision} needs an error budget")

    @property
    def precisions(self) -> set[Precision]:
        """All that it uses besides fp32."""
        return set(self.reduction.layers.values()) if self.reduction else set()

    @property
    def usual_shape(self) -> Shape:
        return (self.batch or 1, self.channels, *(self.size or (USUAL_SIDE, USUAL_SIDE)))

    def amount(self, value: float) -> str:
        return f"{value:.3g} {self.unit or 'of the range'}"

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()

    @staticmethod
    def from_json(text: str | bytes, origin: object) -> "Spec":
        """Parse a stored Spec; `origin` names its file in errors."""
        try:
            version = msgspec.json.decode(text, type=_Versioned).version
            if version > FORMAT_VERSION:
                raise ToolkitError(
                    f"{origin} has format version {version}, but this toolkit reads up to "
                    f"{FORMAT_VERSION}.\nUpgrade toolkit."
                )
            return msgspec.json.decode(text, type=Spec)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ToolkitError(
                f"The Spec in {origin} is damaged: {error}.\nCopy or export the model again."
            ) from error

    def check_hu(self, name: str) -> None:
        """Refuse CT to a model without a unit."""
        if self.unit != "HU":
            raise ToolkitError(
                f"{name} takes values from 0 to 1, but these images are in HU.\n"
                "Give --range LO HI: the HU that it was trained to see as 0 and 1."
            )

    def check_suits_gpu(self) -> None:
        if GROUPS in self.rewrites or UNSIGNED in self.rewrites:
            raise ToolkitError(
                "This ONNX file was tuned for a CPU, and does not suit a GPU.\n"
                "Use its checkpoint, or export the ONNX file with --device cuda."
            )

    def check_size(self, height: int, width: int, name: str) -> None:
        """Refuse an image that the model called `name` cannot take."""
        if self.size is not None and self.size != (height, width):
            step = (
                f"Export it again from its checkpoint with --res {height}x{width}, or without "
                "--res to take any size."
            )
            raise ToolkitError(
                f"{name} was built for {self.size[0]}x{self.size[1]}, but the image is "
                f"{height}x{width}.\n{step if self.batch else 'Use another network.'}"
            )
        if min(height, width) < self.min_side or max(height, width) > self.max_side:
            step = "Pad the image." if min(height, width) < self.min_side else "Crop the image."
            if self.engine and self.max_side < max(height, width) <= MAX_SIDE:
                step = f"Export it again with --res {height}x{width}."
            raise ToolkitError(
                f"{name} takes sides from {self.min_side} to {self.max_side} pixels, not "
                f"{height}x{width}.\n{step}"
            )


def is_range(low: float, high: float) -> bool:
    return -math.inf < low < high < math.inf


def as_size(res: int | Size | None) -> Size | None:
    if res is None:
        return None
    height, width = res if isinstance(res, Iterable) else (res, res)
    return int(height), int(width)


class _Versioned(Struct):
    version: int
