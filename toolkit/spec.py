"""The record that travels with every checkpoint, ONNX file and engine. See docs/formats.md."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from toolkit.errors import ToolkitError

FORMAT_VERSION = 1
METADATA_KEY = "toolkit.spec"
INPUT = "image"
OUTPUT = "denoised"
MAX_SIDE = 2048
PADDING_BELOW_HU = -1400
"""Scanners fill what they did not reconstruct with such values as -1500, -2000 and -3024."""
GROUPS = "cache-sized groups"
"""The rewrite that puts layers in Loops, which suits only a CPU."""

Size = tuple[int, int]
Shape = tuple[int, int, int, int]
"""Batch, channels, height, width."""

Against = Literal["pytorch", "onnx"]


class Deviation(Struct, frozen=True):
    """How far one output is from the reference, in the model's unit."""

    case: str
    shape: Shape
    rms: float
    max: float
    bias: float


class Verification(Struct, frozen=True):
    """What a passed comparison measured."""

    against: Against
    runtimes: tuple[str, ...]
    tolerance: float
    cases: tuple[Deviation, ...]


class Probe(Struct, frozen=True):
    """An input and samples of its right output: checks an engine where its model is not at hand."""

    shape: Shape
    tile: bytes
    expected: bytes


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
    """

    version: int = FORMAT_VERSION
    network: str
    arguments: dict[str, Any] = {}
    channels: int = 1
    unit: Literal["HU"] = "HU"
    range: tuple[float, float]
    normalize: tuple[float, float]
    multiple: int = 1
    min_side: int = 16
    max_side: int = MAX_SIDE
    size: Size | None = None
    batch: int | None = None
    tile_overlap: int | None = None
    precision: Literal["fp32"] = "fp32"
    weights_sha256: str = ""
    graph_sha256: str | None = None
    rewrites: tuple[str, ...] = ()
    verification: Verification | None = None
    engine: Engine | None = None

    def __post_init__(self) -> None:
        for low, high in (self.range, self.normalize):
            if not is_range(low, high):
                raise ValueError(f"a range needs finite LO < HI, not {low:g} {high:g}")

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

    def check_size(self, height: int, width: int, name: str) -> None:
        """Refuse an image that the model called `name` cannot take."""
        if self.size is not None and self.size != (height, width):
            raise ToolkitError(
                f"{name} was built for {self.size[0]}x{self.size[1]}, but the image is "
                f"{height}x{width}.\nExport it again from its checkpoint with --res "
                f"{height}x{width}, or without --res to take any size."
            )
        if min(height, width) < self.min_side or max(height, width) > self.max_side:
            step = "Pad the image." if min(height, width) < self.min_side else "Crop the image."
            if self.max_side < max(height, width) <= MAX_SIDE:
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


def check_precision(precision: str) -> None:
    if precision != "fp32":
        raise ToolkitError(f"The precision {precision!r} is not supported.\nUse fp32.")


class _Versioned(Struct):
    version: int
