"""TIFF files of one or many pages. A frame is a page, unless the file declares other axes."""

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC

from toolkit.images import held, ome
from toolkit.images.palettes import is_ramp
from toolkit.images.raw import RawStack, limits_up_to
from toolkit.images.stack import (
    MAX_FRAMES,
    SMALLEST_SIDE,
    STAMP,
    Derivation,
    Frame,
    Place,
    Results,
    Skip,
    Stack,
    check_limits,
)
from toolkit.images.tiff_writer import write_like
from toolkit.spec import Size

GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
MAX_SAMPLE_VALUE = 281


class _Page(NamedTuple):
    """`offset` is that of its pixels, if they lie there as a plain array and have no pyramid."""

    number: int
    size: Size
    kind: object
    offset: int | None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """tifffile logs a broken chain of pages and goes on, which would drop slices."""
    faults = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            faults.append(record)
        return False

    log = logging.getLogger("tifffile")
    log.filters.insert(0, note)
    try:
        # OME's description can name other files; it is kept as text.
        with tifffile.TiffFile(path, is_ome=False, is_mmstack=False, is_scanimage=False) as file:
            yield file
    finally:
        log.removeFilter(note)
    if faults:
        raise ValueError("it is cut short, or its pages are damaged")


def open_stack(path: Path) -> Stack:
    with _opened(path) as file:
        check_limits(path, len(file.pages), 1, (1, 1), 1)
        every = [_listed(number, page) for number, page in enumerate(file.pages)]
        largest = max(every, key=lambda page: math.prod(page.size))
        pages, main = _pictures(every, largest), file.pages[largest.number]
        _check_page(main)
        facts = _facts(path, file, main)
        shape, axes = _declared(file)
        if {"Y", "X"} <= set(axes) and not _are_planes(shape, axes, main):
            channel_axes = [axis for axis, name in enumerate(axes) if name in "CS"]
            plane = axes.index("Y"), axes.index("X")
            return _Reordered(
                **held.layout(path, shape, main.dtype.itemsize, plane, channel_axes), **facts
            )
        offsets: Any = [page.offset for page in pages]
        runs = [(size, len(list(run))) for size, run in groupby(page.size for page in pages)]
        if len(every) == 1 and largest.offset is not None:
            runs = [(largest.size, _planes_behind(file, main))]
            offsets = range(largest.offset, largest.offset + runs[0][1] * main.nbytes, main.nbytes)
        for page in every:
            check_limits(path, len(offsets), main.samplesperpixel, page.size, main.dtype.itemsize)
        highest = main.tags.valueof(MAX_SAMPLE_VALUE)
        if main.bitspersample % 8:
            highest = 2**main.bitspersample - 1
        frame_channels = _frame_channels(
            path, file, len(offsets) if len(every) == 1 else len(every)
        )
        facts |= {
            "files": (path,),
            "runs": runs,
            "channels": main.samplesperpixel,
            "frame_channels": [frame_channels[page.number] for page in pages]
            if len(every) > 1 and frame_channels
            else frame_channels,
            # tifffile declares the fourth plane of any array to be opacity.
            "alpha": any(main.extrasamples) and main.shaped[-1] > 1 and not file.is_shaped,
            "highest": highest if isinstance(highest, int) and highest > 1 else None,
        }
        dtype, interleaved = main.dtype.newbyteorder(file.byteorder), main.shaped[-1] > 1
    plain = len(runs) == 1 and None not in offsets
    if plain and all(a + main.nbytes <= b for a, b in pairwise(offsets)):
        return _Plain(**facts, offsets=offsets, dtype=dtype, interleaved=interleaved)
    return _Encoded(**facts, compressed=True, numbers=[page.number for page in pages])


def _listed(number: int, page: Any) -> _Page:
    offset = page.dataoffsets[0] if page.is_final and not page.subifds else None
    kind = page.dtype, page.shaped[:2], page.shaped[-1]
    return _Page(number, (page.imagelength, page.imagewidth), kind, offset)


def _pictures(pages: list[_Page], largest: _Page) -> list[_Page]:
    """Without thumbnails and labels, which are smaller, and tiny or of another type."""
    if any(page.size == largest.size and page.kind != largest.kind for page in pages):
        raise Skip("pages of several types")
    return [
        page
        for page in pages
        if page.kind == largest.kind
        and (page.size == largest.size or min(page.size) >= SMALLEST_SIDE)
    ]


def _check_page(page: Any) -> None:
    packed = page.dtype is not None and page.dtype.kind == "u" and page.bitspersample > 8
    if (
        page.dtype is None
        or page.dtype.kind not in "iuf"
        or (page.bitspersample % 8 and not packed)
    ):
        raise Skip("pixels that are not real numbers of 8 bits or more")
    if page.imagedepth > 1:
        raise Skip("a volume in one page")
    decodes_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    if page.photometric not in (*GREY, PHOTOMETRIC.RGB) and not decodes_to_rgb:
        raise Skip("colours that are neither grey nor RGB")
    if page.photometric == PHOTOMETRIC.PALETTE:
        colours = page.colormap.T / max(page.colormap.max(), 1)
        if not is_ramp(colours, steps_alike=False):
            raise Skip("a palette of unrelated colours; save it as RGB")


def _facts(path: Path, file: Any, main: Any) -> dict[str, Any]:
    with path.open("rb") as tail:
        tail.seek(-len(STAMP), os.SEEK_END)
        stamped = tail.read() == STAMP
    # ImageJ keeps signed and calibrated values as unsigned ones, with a straight line (cf=0).
    imagej = file.imagej_metadata or {}
    line = float(imagej.get("c1", 1)), float(imagej.get("c0", 0))
    return {
        "inverted": main.photometric == PHOTOMETRIC.MINISWHITE,
        "denoised_before": stamped,
        "rescale": line if imagej.get("cf") == 0 and line[0] else (1, 0),
    }


def _declared(file: Any) -> tuple[list[int], str]:
    """The shape and axes that tifffile recorded, if it wrote the file as one array."""
    text = file.pages.first.shaped_description or ""
    found = json.loads(text) if text.startswith("{") else {}
    shape, axes = found.get("shape", []), str(found.get("axes", "")).upper()
    return (shape, axes) if len(shape) == len(axes) else ([], "")


def _are_planes(shape: list[int], axes: str, page: Any) -> bool:
    """Whether the sides of a page are the axes Y and X."""
    after = math.prod(shape[max(axes.index("Y"), axes.index("X")) + 1 :])
    return bool(abs(axes.index("Y") - axes.index("X")) == 1 and after == page.shaped[-1])


def _planes_behind(file: Any, page: Any) -> int:
    """ImageJ and MetaMorph can describe only the first of many planes."""
    room = file.filehandle.size - page.dataoffsets[0]
    claimed = int((file.imagej_metadata or {}).get("images", 0))
    if not claimed:
        return int(min(max(file.series[0].size // page.size, 1), MAX_FRAMES + 1))
    if room >= claimed * page.nbytes:
        return claimed
    # A plane that another program took out of a stack can still have its description.
    if page.offset > page.dataoffsets[0] and room < 2 * page.nbytes:
        return 1
    raise ValueError(f"it is cut short, and holds {room // page.nbytes} of its {claimed} planes")


def _frame_channels(path: Path, file: Any, count: int) -> Sequence[int]:
    if (document := ome.parse(file.pages.first)) is not None:
        return ome.frame_channels(document, path, count)
    shape, axes = _declared(file)
    channels, each = max(int((file.imagej_metadata or {}).get("channels", 1)), 1), 1
    if "C" in axes.partition("Y")[0] and math.prod(shape) == count * file.pages.first.size:
        channels = shape[axes.index("C")]
        each = math.prod(shape[axes.index("C") + 1 :]) // file.pages.first.size
    return [index // each % channels for index in range(count)] if each and channels > 1 else ()


@contextmanager
def _writing(source: Path, target: Path, derivation: Derivation) -> Iterator[Any]:
    """Yield the source. The target then gets its own OME identity, and the stamp."""
    with _opened(source) as file:
        document = ome.parse(file.pages.first)
        xml = document and ome.renewed(document, source, target, derivation.text)
        yield file
    if xml:
        tifffile.tiffcomment(target, xml.encode())
    if derivation.denoised:
        # No tag can be added without moving the others, so it follows the last byte in use.
        with target.open("ab") as tail:
            tail.write(STAMP)


class _Plain(RawStack):
    """Only its pixels change."""

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        with _writing(self.files[0], place(self.files[0]), derivation):
            super().write(results, place, derivation)


@dataclass(kw_only=True, eq=False)
class _Encoded(Stack):
    """Pages that are compressed, tiled, packed or of several sizes, and so are encoded anew."""

    highest: int | None
    numbers: list[int]

    def _frames(self, start: int) -> Iterator[Frame]:
        with _opened(self.files[0]) as file:
            for number in self.numbers[start:]:
                page = file.pages[number]
                ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
                if max(ends) > file.filehandle.size:
                    raise ValueError("it ends inside its pixels")
                planes = np.moveaxis(page.asarray(squeeze=False, maxworkers=1)[:, 0], -1, 1)
                stored = planes.reshape(self.channels, *planes.shape[-2:])
                yield Frame(stored, *self.rescale, limits=limits_up_to(self.highest, stored))

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        def pages(count: int) -> Iterator[NDArray[Any] | None]:
            done = 0
            for number, (_, stored) in zip(self.numbers, results, strict=True):
                yield from [None] * (number - done) + [stored]
                done = number + 1
            yield from [None] * (count - done)

        with _writing(self.files[0], target := place(self.files[0]), derivation) as source:
            write_like(source, target, pages(len(source.pages)))


class _Reordered(held.HeldStack):
    """Its pages cut across its pictures, as with the axes YXZ."""

    def _load(self) -> NDArray[Any]:
        with _opened(self.files[0]) as file:
            return np.reshape(file.asarray(), _declared(file)[0])

    def _save(self, array: NDArray[Any], target: Path, derivation: Derivation) -> None:
        with _writing(self.files[0], target, derivation) as source:
            pages = array.reshape(len(source.pages), *source.pages.first.shaped)
            write_like(source, target, (np.moveaxis(page, -1, 0) for page in pages))
