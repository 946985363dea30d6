"""TIFF files of one or many pages alike. A frame is a page."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from toolkit.images.raw import RawStack, limits_up_to
from toolkit.images.stack import (
    MAX_FRAMES,
    STAMP,
    Derivation,
    Frame,
    Place,
    Results,
    Skip,
    Stack,
    check_limits,
)

GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
KEPT_COMPRESSION = (COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.ZSTD)
MAX_SAMPLE_VALUE = 281
# The writer makes these itself, or they describe the source's encoding, or point into its file.
REMADE = {
    *(254, 255, 256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 282, 283, 284, 296, 317, 320),
    *(322, 323, 324, 325, 330, 338, 339, 347, 400, 513, 514, 529, 530, 531, 532),
    *(32997, 32998, 34665, 34853, 40965),
}
TEXTS = {270: "description", 305: "software"}
BIG_BYTES = 2**31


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
        with tifffile.TiffFile(path, is_ome=False, is_mmstack=False) as file:
            yield file
    finally:
        log.removeFilter(note)
    if faults:
        raise ValueError("it is cut short, or its pages are damaged")


def open_stack(path: Path) -> Stack:
    with _opened(path) as file:
        first = file.pages.first
        size, channels = (first.imagelength, first.imagewidth), first.samplesperpixel
        check_limits(path, len(file.pages), channels, size, first.bitspersample // 8)
        _check_page(first)
        offsets: Any = []
        for page in file.pages:
            if (page.shaped, page.dtype) != (first.shaped, first.dtype) or page.subifds:
                raise Skip("pages of several sizes or types")
            offsets.append(page.dataoffsets[0] if page.is_final else None)
        if len(offsets) == 1 and first.is_final:
            # ImageJ and MetaMorph can describe only the first of many planes.
            planes = min(max(file.series[0].size // first.size, 1), MAX_FRAMES + 1)
            check_limits(path, planes, channels, size, first.dtype.itemsize)
            offsets = range(offsets[0], offsets[0] + planes * first.nbytes, first.nbytes)
        highest = first.tags.valueof(MAX_SAMPLE_VALUE)
        facts: dict[str, Any] = {
            "files": (path,),
            "runs": [(size, len(offsets))],
            "channels": channels,
            "inverted": first.photometric == PHOTOMETRIC.MINISWHITE,
            "highest": highest if isinstance(highest, int) and highest > 1 else None,
        }
        dtype, interleaved = first.dtype.newbyteorder(file.byteorder), first.shaped[-1] > 1
    with path.open("rb") as tail:
        tail.seek(-len(STAMP), os.SEEK_END)
        facts["denoised_before"] = tail.read() == STAMP
    if None in offsets or any(a + first.nbytes > b for a, b in pairwise(offsets)):
        return _Encoded(**facts, compressed=True)
    # No tag can be added without moving the others, so the stamp follows the last byte in use.
    return RawStack(
        **facts, offsets=offsets, dtype=dtype, interleaved=interleaved, stamps={None: STAMP}
    )


def _check_page(page: Any) -> None:
    if page.dtype is None or page.dtype.kind not in "iuf" or page.bitspersample % 8:
        raise Skip("pixels that are not whole bytes of a real number")
    if page.imagedepth > 1:
        raise Skip("a volume in one page")
    if any(page.extrasamples):
        raise Skip("an alpha channel")
    decodes_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    if page.photometric not in (*GREY, PHOTOMETRIC.RGB) and not decodes_to_rgb:
        raise Skip("colours that are neither grey nor RGB")
    if page.photometric == PHOTOMETRIC.PALETTE:
        # Microscopes colour a channel with a ramp. Other palettes make the pixels mere indices.
        steps = np.diff(page.colormap.astype(int))
        if (steps < 0).any() and (steps > 0).any():
            raise Skip("a palette of colours")


@dataclass(kw_only=True, eq=False)
class _Encoded(Stack):
    """Compressed or tiled pages, which are encoded anew."""

    highest: int | None

    def _frames(self, start: int) -> Iterator[Frame]:
        with _opened(self.files[0]) as file:
            for number in range(start, self.count):
                page = file.pages[number]
                ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
                if max(ends) > file.filehandle.size:
                    raise ValueError("it ends inside its pixels")
                planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
                stored = np.moveaxis(planes, -1, 1).reshape(self.channels, *self.runs[0][0])
                yield Frame(stored, *self.rescale, limits=limits_up_to(self.highest, stored))

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        target = place(self.files[0])
        with _opened(self.files[0]) as source:
            big = source.is_bigtiff or self.count * source.pages.first.nbytes > BIG_BYTES
            with tifffile.TiffWriter(
                target, bigtiff=big, byteorder=source.byteorder, ome=False, shaped=False
            ) as writer:
                for page, (_, stored) in zip(source.pages, results, strict=True):
                    pixels = np.moveaxis(stored, 0, -1) if page.shaped[-1] > 1 else stored
                    writer.write(pixels.reshape(page.shape), **_settings(page))
        if derivation.denoised:
            with target.open("ab") as file:
                file.write(STAMP)


def _settings(page: Any) -> dict[str, Any]:
    tags, lossless = page.tags, page.compression in KEPT_COMPRESSION
    settings = {
        "photometric": PHOTOMETRIC.RGB
        if page.photometric == PHOTOMETRIC.YCBCR
        else page.photometric,
        "planarconfig": page.planarconfig if page.samplesperpixel > 1 else None,
        "extrasamples": page.extrasamples or None,
        "colormap": page.colormap,
        "compression": page.compression if lossless else COMPRESSION.ADOBE_DEFLATE,
        "predictor": page.predictor > 1 or None,
        "tile": page.tile,
        "subfiletype": page.subfiletype,
        "software": False,
        "metadata": None,
        "extratags": [tag.astuple() for tag in tags if tag.code not in {*REMADE, *TEXTS}],
    }
    for code, name in TEXTS.items():
        if (tag := tags.get(code)) is not None:
            settings[name] = tag.astuple()[3].rstrip(b"\0")
    if "XResolution" in tags and "YResolution" in tags:
        settings["resolution"] = tags.valueof("XResolution"), tags.valueof("YResolution")
        settings["resolutionunit"] = page.resolutionunit
    return settings
