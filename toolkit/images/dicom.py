"""A DICOM series: ordered by geometry, and decoded a frame at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.pixels.utils import iter_pixels
from pydicom.tag import Tag

from toolkit.images import dicom_jpeg
from toolkit.images.dicom_header import (
    Header,
    Kind,
    frame_groups,
    in_groups,
    low_bits,
    open_dataset,
)
from toolkit.images.dicom_writer import write_series
from toolkit.images.stack import Derivation, Frame, Place, Results, Stack, reading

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

    def is_lettered(self, index: int) -> bool:
        dataset = open_dataset(self.sources()[index], stop_before_pixels=True)
        return str(dataset.get("BurnedInAnnotation") or "NO").upper() != "NO"

    def sources(self) -> list[Path]:
        return [header.path for header in self.headers for _ in range(header.kind.frames)]

    def _frames(self, start: int) -> Iterator[Frame]:
        for header in self.headers:
            if start < header.kind.frames:
                with reading(header.path):
                    yield from _decode(header, start)
            start = max(start - header.kind.frames, 0)

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        write_series(results, place, derivation)


def _decode(header: Header, start: int) -> Iterator[Frame]:
    kind = header.kind
    dataset = open_dataset(header.path, defer_size=DEFERRED_BYTES if kind.frames > 1 else None)
    count = start
    for stored in _pixels(header, dataset, start):
        if stored.shape != kind.size or count == kind.frames:
            raise ValueError("its pixels do not have the shape that its header says")
        rescale = kind.rescales[count % len(kind.rescales)]
        yield Frame(stored[None], *rescale, kind.limits, kind.padding, (header, dataset))
        count += 1
    if count < kind.frames:
        raise ValueError(f"it holds {count} of its {kind.frames} frames")


def _pixels(header: Header, dataset: Dataset, start: int) -> Iterator[NDArray[Any]]:
    syntax, frames = header.kind.syntax, header.kind.frames
    if frames == 1 and not syntax.is_compressed:
        return iter([_plain(header.kind, dataset)])
    if syntax.is_compressed and syntax != uid.RLELossless:
        return dicom_jpeg.frames(header, dataset, start)
    on_disk = frames > 1 and not syntax.is_compressed and not syntax.is_deflated
    source = header.path if on_disk and dataset.preamble else dataset
    return iter_pixels(source, indices=range(start, frames) if start else None)


def _plain(kind: Kind, dataset: Dataset) -> NDArray[Any]:
    """The usual slice, in a fraction of the time of pydicom's decoder."""
    order = "<" if kind.syntax.is_little_endian else ">"
    dtype = np.dtype(f"{order}{kind.type_code}")
    element = dataset.get_item(PIXEL_DATA)
    content, length = element.value if element else b"", math.prod(kind.size) * dtype.itemsize
    if not length <= len(content) <= length + 1 or (order == ">" and dtype.itemsize != 2):
        return next(iter_pixels(dataset))
    stored = np.frombuffer(content, dtype, math.prod(kind.size)).reshape(kind.size)
    return low_bits(stored, kind.bits_stored)
