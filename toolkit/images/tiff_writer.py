"""Writes a TIFF file like another, page by page, with its tags."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC

KEPT_COMPRESSION = (COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.ZSTD)
# The writer makes these itself, or they describe the source's encoding, or point into its file.
REMADE = {
    *(254, 255, 256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 282, 283, 284, 296, 317, 320),
    *(322, 323, 324, 325, 330, 338, 339, 347, 400, 513, 514, 529, 530, 531, 532),
    *(32997, 32998, 34665, 34853, 40965),
}
TEXTS = {270: "description", 305: "software"}
BIG_BYTES = 2**31


def write_like(source: Any, target: Path, pages: Iterable[NDArray[Any] | None]) -> None:
    """`pages` holds new pixels, (channels, H, W), for each page, or None for one to copy."""
    big = source.is_bigtiff or len(source.pages) * source.pages.first.nbytes > BIG_BYTES
    with tifffile.TiffWriter(
        target, bigtiff=big, byteorder=source.byteorder, ome=False, shaped=False
    ) as writer:
        for page, stored in zip(source.pages, pages, strict=True):
            levels = list(page.pages or ()) if page.subifds else []
            _write(writer, page, stored, subifds=len(levels) or None)
            for level in levels:
                made = stored is not None and _is_level(level, page)
                _write(writer, level, _shrunk(stored, level) if made else None)


def _write(writer: Any, page: Any, stored: NDArray[Any] | None, **more: Any) -> None:
    if stored is None:
        pixels = page.asarray()
    else:
        pixels = np.moveaxis(stored, 0, -1) if page.shaped[-1] > 1 else stored
    writer.write(pixels.reshape(page.shape), **_settings(page), **more)


def _is_level(level: Any, page: Any) -> bool:
    """Whether it is a step of the page's pyramid: alike, and smaller by one factor."""
    alike = (level.dtype, level.samplesperpixel) == (page.dtype, page.samplesperpixel)
    skew = abs(level.imagewidth * page.imagelength - level.imagelength * page.imagewidth)
    smaller = level.imagewidth < page.imagewidth
    return bool(alike and smaller and skew <= page.imagewidth + page.imagelength)


def _shrunk(stored: Any, level: Any) -> NDArray[Any]:
    size = level.imagewidth, level.imagelength
    images = (Image.fromarray(plane.astype(np.float32)) for plane in stored)
    planes = np.array([image.resize(size, Image.Resampling.BOX) for image in images])
    return (planes if stored.dtype.kind == "f" else planes.round()).astype(stored.dtype)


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
    if page.bitspersample > 1 and page.bitspersample % 8:
        settings |= {"bitspersample": page.bitspersample, "compression": None, "predictor": None}
    for code, name in TEXTS.items():
        if (tag := tags.get(code)) is not None:
            settings[name] = tag.astuple()[3].rstrip(b"\0")
    if "XResolution" in tags and "YResolution" in tags:
        settings["resolution"] = tags.valueof("XResolution"), tags.valueof("YResolution")
        settings["resolutionunit"] = page.resolutionunit
    return settings
