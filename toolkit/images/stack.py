"""What every format provides: frames that are decoded one at a time, and written back alike."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import ToolkitError, first_line
from toolkit.spec import MAX_IMAGE_SIDE, PADDING_BELOW_HU, Size

PRODUCT = "denoise-toolkit"
STAMP = PRODUCT.encode()
"""What marks a file that we denoised."""
MAX_FRAME_VALUES, MAX_FRAMES, MAX_FILE_BYTES = 2**27, 200_000, 2**37
MAX_HELD_BYTES = 2**32
"""Of a file that has to be decoded in one piece."""
SMALLEST_SIDE = 16
PADDING = 2 * PADDING_BELOW_HU

Pixels = NDArray[np.float32]
Place = Callable[[Path], Path]
"""Gives the new file for a source file."""


class Skip(Exception):
    """A file is sound, but not for us. The message is the reason."""


@dataclass(frozen=True)
class Frame:
    """`stored` is (channels, H, W).

    `limits` are its lowest and highest legal values, where those are not its type's. `padding` is a
    declared range of stored values; NaN and infinity count as padding too. `source` is for the
    format's writer.
    """

    stored: NDArray[Any]
    slope: float = 1
    intercept: float = 0
    limits: tuple[int, int] | None = None
    padding: tuple[int, int] | None = None
    source: Any = None

    def values(self) -> Pixels:
        """In physical units."""
        if self.slope != 1:
            return np.asarray(self.stored * np.float64(self.slope) + self.intercept, np.float32)
        values = self.stored.astype(np.float32)
        if self.intercept:
            values += np.float32(self.intercept)
        return values

    def padded(self) -> NDArray[np.bool_] | None:
        """Where there is no image, if that can be anywhere."""
        if self.stored.dtype.kind == "f":
            return np.asarray(~np.isfinite(self.stored))
        return None if self.padding is None else self._is_padding(self.stored)

    def changed(self, change: Pixels) -> NDArray[Any]:
        """The stored values plus a physical change. Nothing wraps, and padding stays padding."""
        kind, padded = self.stored.dtype, self.padded()
        steps = change if self.slope == 1 else change / self.slope
        if kind.kind == "f":
            most = np.finfo(kind).max
            result: NDArray[Any] = (self.stored + steps).clip(-most, most).astype(kind)
        else:
            low, high = self.limits or (np.iinfo(kind).min, np.iinfo(kind).max)
            wide = np.rint(steps, dtype=np.float32 if kind.itemsize <= 2 else np.longdouble)
            wide += self.stored
            result = wide.clip(low, high, out=wide).astype(kind)
        if padded is None:
            return result
        if self.padding is not None and (taken := self._is_padding(result) & ~padded).any():
            first, last = self.padding
            result[taken] = np.where(self.stored[taken] > last, last + 1, first - 1)
        np.copyto(result, self.stored, where=padded)
        return result

    def _is_padding(self, stored: NDArray[Any]) -> NDArray[np.bool_]:
        assert self.padding is not None
        if self.padding[0] == self.padding[1]:
            return np.asarray(stored == self.padding[0])
        return (stored >= self.padding[0]) & (stored <= self.padding[1])


@dataclass(frozen=True)
class Derivation:
    """What was done: `label` goes before a series' description, and `text` says how."""

    label: str
    text: str

    @property
    def denoised(self) -> bool:
        return self.label == "Denoised"


Results = Iterable[tuple[Frame, NDArray[Any]]]
"""Each frame of a stack in order, with its new stored values."""


@dataclass(kw_only=True, eq=False)
class Stack(ABC):
    """A DICOM series or an image file, known only by its headers.

    `runs` are its frames' sizes, each with how many follow one another. `modality` is empty where
    the format has none. With `inverted`, high values are dark. `rescale` is for formats without.
    `frame_channels` numbers each frame's channel, where channels are frames of their own. With
    `alpha`, the last channel is opacity. `may_be_labels` is false for what a scanner made.
    """

    files: tuple[Path, ...]
    runs: list[tuple[Size, int]]
    channels: int = 1
    unit: str | None = None
    modality: str = ""
    inverted: bool = False
    denoised_before: bool = False
    compressed: bool = False
    pixel_mm: float | None = None
    rescale: tuple[float, float] = (1, 0)
    frame_channels: Sequence[int] = ()
    alpha: bool = False
    may_be_labels: bool = True

    @property
    def count(self) -> int:
        return sum(count for _, count in self.runs)

    def sources(self) -> list[Path]:
        """The file of each frame."""
        return [self.files[0]] * self.count

    def spacing_mm(self) -> float | None:
        return self.pixel_mm

    def frames(self, start: int = 0) -> Iterator[Frame]:
        with reading(self.files[0]):
            yield from self._frames(start)

    def frame(self, index: int) -> Frame:
        return next(self.frames(index))

    @abstractmethod
    def _frames(self, start: int) -> Iterator[Frame]: ...

    @abstractmethod
    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        """Write files like the stack's own, with other pixels."""


def check_limits(path: Path, frames: int, channels: int, size: Size, itemsize: int) -> None:
    """Refuse by its header what would be too large to decode."""
    values = channels * math.prod(size)
    if min(frames, channels, *size) < 1:
        raise ValueError("it holds no pixels")
    if max(size) > MAX_IMAGE_SIDE:
        limit = f"{MAX_IMAGE_SIDE} a side"
    elif values > MAX_FRAME_VALUES:
        limit = f"{MAX_FRAME_VALUES:,} values a frame"
    elif frames > MAX_FRAMES:
        limit = f"{MAX_FRAMES:,} frames"
    elif frames * values * itemsize > MAX_FILE_BYTES:
        limit = f"{MAX_FILE_BYTES // 2**30} GiB decoded"
    else:
        return
    raise ToolkitError(
        f"{path} claims {frames} frame(s) of {size[0]}x{size[1]} pixels, and the limit is {limit}."
        "\nCheck the file, or split it."
    )


def check_held(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_HELD_BYTES:
        raise ToolkitError(
            f"{path} must be decoded in one piece, for which the limit is "
            f"{MAX_HELD_BYTES // 2**30} GiB.\nSplit it, or save it as NIfTI."
        )


def cause(error: BaseException) -> str:
    """A library's complaint without what it quotes, which may be a patient's name."""
    return re.sub(r"""(?<!\w)b?(['"]).*\1""", "a value", first_line(error))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ToolkitError, Skip):
        raise
    except Exception as error:  # Decoders raise many kinds.
        raise ToolkitError(
            f"{path} cannot be read: {cause(error)}.\n"
            "Copy it from its source again, or move it out of the input."
        ) from error
