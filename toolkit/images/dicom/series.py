"""A DICOM series: ordered by geometry, and decoded a frame at a time."""

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels.processing import apply_modality_lut
from pydicom.pixels.utils import iter_pixels
from pydicom.tag import Tag

from toolkit.images.dicom import jpeg
from toolkit.images.dicom.header import (
    Header,
    Kind,
    frame_groups,
    in_groups,
    low_bits,
    open_dataset,
)
from toolkit.images.dicom.writer import write_series
from toolkit.images.stack import Derivation, Frame, Pixels, Place, Results, Stack, reading

PIXEL_DATA = Tag("PixelData")
DEFERRED_BYTES = 2**20


@dataclass(kw_only=True, eq=False)
class Series(Stack):
    headers: list[Header]

    @staticmethod
    def of(headers: list[Header]) -> "Series":
        """Geometry gives the order, and the instance numbers only which end comes first."""
        headers = sorted(headers, key=lambda header: (header.position_mm, header.number))
        if headers[0].number > headers[-1].number:
            headers.reverse()
        runs = groupby(headers, lambda header: header.kind.size)
        first = headers[0].kind
        return Series(
            headers=headers,
            files=tuple(header.path for header in headers),
            runs=[(size, sum(header.kind.frames for header in run)) for size, run in runs],
            unit="HU" if first.modality == "CT" else None,
            modality=first.modality,
            inverted=first.inverted,
            compressed=first.syntax.is_compressed or first.syntax.is_deflated,
            may_be_labels=all(header.kind.derived for header in headers),
            denoised_before=any(header.kind.denoised for header in headers),
        )

    def details(self) -> Dataset:
        """The first file's attributes, or its first frame's measures in their place."""
        dataset = open_dataset(self.files[0], stop_before_pixels=True)
        groups = frame_groups(dataset)
        dataset.update(in_groups(dataset, groups[0] if groups else None, "PixelMeasuresSequence"))
        return dataset

    def spacing_mm(self) -> float | None:
        spacing = self.details().get("PixelSpacing")
        return float(spacing[0]) if spacing else None

    def sources(self) -> list[Path]:
        return [header.path for header in self.headers for _ in range(header.kind.frames)]

    def _frames(self, start: int) -> Iterator[Frame]:
        for header in self.headers:
            if start < header.kind.frames:
                with reading(header.path):
                    yield from decode(header, start)
            start = max(start - header.kind.frames, 0)

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        write_series(results, place, derivation)


@dataclass(frozen=True, kw_only=True)
class _Tabled(Frame):
    """`table` holds the HU of each stored value, from the lowest legal one on."""

    table: Pixels

    def values(self) -> Pixels:
        assert self.limits is not None
        return self.table[self.stored.astype(np.int64) - self.limits[0]]

    def changed(self, change: Pixels) -> NDArray[Any]:
        assert self.limits is not None
        levels, first = np.unique(self.table, return_index=True)
        before = self.values()
        nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, before + change)
        steps = first[nearest] + self.limits[0] - self.stored
        return super().changed(np.where(levels[nearest] == before, 0, steps).astype(np.float32))


def decode(header: Header, start: int = 0) -> Iterator[Frame]:
    """The source of each frame is its header, its dataset and its words."""
    kind = header.kind
    dataset = open_dataset(header.path, defer_size=DEFERRED_BYTES if kind.frames > 1 else None)
    make: Callable[..., Frame] = Frame
    if kind.tabled:
        if kind.bits_stored > 16:
            raise ValueError("it has a Modality LUT for more than 16 bits")
        table = apply_modality_lut(np.arange(kind.limits[0], kind.limits[1] + 1), dataset)
        make = partial(_Tabled, table=table.astype(np.float32))
    count = start
    for words in _words(header, dataset, start):
        if words.shape != kind.size or count == kind.frames:
            raise ValueError("its pixels do not have the shape that its header says")
        rescale = kind.rescales[count % len(kind.rescales)]
        padding = kind.limits if count in kind.phases else kind.padding
        yield make(
            _stored(words, kind)[None], *rescale, kind.limits, padding, (header, dataset, words)
        )
        count += 1
    if count < kind.frames:
        raise ValueError(f"it holds {count} of its {kind.frames} frames")


def _stored(words: NDArray[Any], kind: Kind) -> NDArray[Any]:
    if kind.low_bit:
        # Many files that claim the top bits use the bottom ones, as the standard now demands.
        low = words & (2**kind.low_bit - 1)
        fits_below = np.array_equal(low_bits(words, kind.bits_stored), words) or (
            0 <= words.min() <= words.max() < 2**kind.bits_stored
        )
        if kind.overlays or not (low.any() and fits_below):
            words = words >> kind.low_bit
    elif kind.syntax in jpeg.SYNTAXES and not kind.overlays:
        return words
    return low_bits(words, kind.bits_stored)


def _words(header: Header, dataset: Dataset, start: int) -> Iterator[NDArray[Any]]:
    kind = header.kind
    syntax, frames = kind.syntax, kind.frames
    if syntax == uid.RLELossless:
        streams = islice(generate_frames(dataset.PixelData, number_of_frames=frames), start, None)
        return (_run_lengths(stream, kind) for stream in streams)
    if syntax.is_compressed:
        return jpeg.frames(header, dataset, start)
    element: Any = dataset.get_item(PIXEL_DATA, keep_deferred=True)
    if element is None:
        raise ValueError("it has no Pixel Data")
    length = element.length if element.value is None else len(element.value)
    dtype = np.dtype(f"{'<' if syntax.is_little_endian else '>'}{kind.type_code}")
    _check_surplus(length // dtype.itemsize - frames * math.prod(kind.size), kind)
    whole = length >= math.prod(kind.size) * dtype.itemsize
    if frames == 1 and whole and (syntax.is_little_endian or dtype.itemsize == 2):
        # The usual slice, in a fraction of the time of pydicom's decoder.
        return iter([np.frombuffer(element.value, dtype, math.prod(kind.size)).reshape(kind.size)])
    on_disk = frames > 1 and not syntax.is_deflated
    source = header.path if on_disk and dataset.preamble else dataset
    return iter_pixels(source, indices=range(start, frames), correct_unused_bits=False)


def _run_lengths(stream: bytes, kind: Kind) -> NDArray[Any]:
    """pydicom's decoder would cut off what the header does not expect."""
    import imagecodecs

    segments, *starts = struct.unpack_from("<16I", stream)
    if segments != kind.bits_allocated // 8:
        raise ValueError(f"its RLE has {segments} bytes to a pixel, which its header does not say")
    pixels, planes = math.prod(kind.size), []
    for start, end in pairwise([*starts[:segments], len(stream)]):
        plane = np.frombuffer(imagecodecs.packbits_decode(stream[start:end]), np.uint8)
        _check_surplus(len(plane) - pixels, kind)
        planes.append(plane[:pixels].reshape(kind.size))
    return np.stack(planes[::-1], -1).view(f"<{kind.type_code}")[..., 0]


def _check_surplus(values: int, kind: Kind) -> None:
    if values >= min(kind.size):
        raise ValueError("it holds more pixels than its Rows, Columns and Number of Frames say")
