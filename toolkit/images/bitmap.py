"""PNG, JPEG and BMP: grey, RGB or with a palette. Alpha is kept as it is."""

import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, Image, JpegImagePlugin, PngImagePlugin

from toolkit.images.palettes import is_ramp
from toolkit.images.stack import STAMP, Derivation, Frame, Place, Results, Skip, Stack, check_limits

PNG_START = b"\x89PNG\r\n\x1a\n"
PNG_STAMP = b"tEXt" + b"Processing\0" + STAMP
PALETTE, COLOUR, ALPHA = 1, 2, 4
COLOUR_TYPE = 13
# These mean nothing, or something else, without the palette.
PALETTE_CHUNKS = (b"PLTE", b"tRNS", b"bKGD", b"hIST", b"sBIT")
JPEG_KEPT = ("exif", "icc_profile", "dpi", "xmp")


def open_stack(path: Path) -> Stack:
    """By its content: pictures are often saved under the other format's name."""
    with path.open("rb") as file:
        if (start := file.read(len(PNG_START))) == PNG_START:
            return _open_png(path, file)
    return _open_bmp(path) if start.startswith(b"BM") else _open_jpeg(path)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    """The type and data of each chunk, but only the type of the pixels' chunks."""
    kind = b""
    while kind != b"IEND":
        if len(start := file.read(8)) < 8:
            raise ValueError("it is cut short")
        length, kind = struct.unpack(">I4s", start)
        skipped = length if kind == b"IDAT" else 0
        yield kind + file.read(length - skipped)
        file.seek(skipped + 4, 1)


def _packed(chunk: bytes) -> bytes:
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))


def _open_png(path: Path, file: IO[bytes]) -> Stack:
    chunks = _chunks(file)
    width, height, bits, kind = struct.unpack(">4xIIBB3x", next(chunks))
    channels = 3 if kind & COLOUR else 1
    check_limits(path, 1, channels, (height, width), bits // 8)
    others = list(chunks)
    if (bits < 8 and not kind & PALETTE) or any(chunk.startswith(b"acTL") for chunk in others):
        raise Skip("an animation, or fewer than 8 bits")
    tables = {chunk[:4]: chunk[4:] for chunk in others if kind & PALETTE}
    colours = np.frombuffer(tables.get(b"PLTE", b""), np.uint8).reshape(-1, 3)
    ramp = bits == 8 and is_ramp(colours / 255, steps_alike=True)
    return _Png(
        files=(path,),
        runs=[((height, width), 1)],
        channels=1 if ramp else channels,
        denoised_before=PNG_STAMP in others,
        opacity=bool(kind & ALPHA) or (b"tRNS" in tables and not ramp),
        ramp_length=len(colours) if ramp else 0,
        expands=bool(kind & PALETTE) and not ramp,
    )


@dataclass(kw_only=True, eq=False)
class _Png(Stack):
    """The pixels under a ramp are intensities. Any other palette `expands` to its colours."""

    opacity: bool
    ramp_length: int
    expands: bool

    def _frames(self, start: int) -> Iterator[Frame]:
        if self.ramp_length:
            with PngImagePlugin.PngImageFile(self.files[0]) as image:
                decoded = np.asarray(image)
        else:
            decoded = imagecodecs.png_decode(self.files[0].read_bytes())
        planes = np.moveaxis(np.atleast_3d(decoded), -1, 0)
        alpha = planes[self.channels : self.channels + self.opacity]
        limits = (0, self.ramp_length - 1) if self.ramp_length else None
        yield Frame(planes[: self.channels], *self.rescale, limits, source=alpha)

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        """The encoder's header and pixels go among the source's other chunks."""
        ((frame, stored),) = results
        pixels = np.ascontiguousarray(np.moveaxis(np.concatenate([stored, frame.source]), 0, -1))
        encoded = bytes(imagecodecs.png_encode(pixels, level=3))
        header_end, first, end = len(PNG_START) + 25, encoded.index(b"IDAT") - 4, -12
        header, data = bytearray(encoded[len(PNG_START) + 4 : header_end - 4]), encoded[first:end]
        if self.ramp_length:
            header[COLOUR_TYPE] = PALETTE | COLOUR
        with self.files[0].open("rb") as source, place(self.files[0]).open("xb") as target:
            source.seek(header_end)
            target.write(
                PNG_START + _packed(bytes(header)) + _packed(PNG_STAMP) * derivation.denoised
            )
            for chunk in _chunks(source):
                if chunk == b"IDAT":
                    target.write(data)
                    data = b""
                elif not (self.expands and chunk.startswith(PALETTE_CHUNKS)):
                    target.write(_packed(chunk))


def _open_jpeg(path: Path) -> Stack:
    with JpegImagePlugin.JpegImageFile(path) as image:
        if image.mode not in ("L", "RGB"):
            raise Skip("colours that are neither grey nor RGB")
        size, channels = (image.height, image.width), len(image.mode)
        check_limits(path, 1, channels, size, 1)
        before = STAMP in image.info.get("comment", b"")
    return _Jpeg(files=(path,), runs=[(size, 1)], channels=channels, denoised_before=before)


class _Jpeg(Stack):
    def _frames(self, start: int) -> Iterator[Frame]:
        with JpegImagePlugin.JpegImageFile(self.files[0]) as image:
            stored = np.moveaxis(np.atleast_3d(np.asarray(image)), -1, 0)
            yield Frame(stored, *self.rescale, source=dict(image.info))

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        """At the highest quality, so that encoding adds little noise of its own."""
        ((frame, stored),) = results
        kept: dict[str, Any] = {key: frame.source[key] for key in JPEG_KEPT if key in frame.source}
        comment = b" ".join(
            filter(None, [frame.source.get("comment"), STAMP * derivation.denoised])
        )
        image = Image.fromarray(stored[0] if len(stored) == 1 else np.moveaxis(stored, 0, -1))
        _save(
            image, place(self.files[0]), "JPEG", quality=100, subsampling=0, comment=comment, **kept
        )


def _open_bmp(path: Path) -> Stack:
    with BmpImagePlugin.BmpImageFile(path) as image:
        size, mode = (image.height, image.width), image.mode
        check_limits(path, 1, len(mode), size, 1)
        if mode == "1":
            raise Skip("fewer than 8 bits")
        colours = np.reshape(image.getpalette() or [], (-1, 3)) / 255
        mode = "RGB" if mode == "P" and not is_ramp(colours, steps_alike=True) else mode
    return _Bmp(files=(path,), runs=[(size, 1)], channels=min(len(mode), 3), mode=mode)


@dataclass(kw_only=True, eq=False)
class _Bmp(Stack):
    """`mode` is Pillow's name for its pixels."""

    mode: str

    def _frames(self, start: int) -> Iterator[Frame]:
        with BmpImagePlugin.BmpImageFile(self.files[0]) as file:
            image = file.convert(self.mode)
        planes = np.moveaxis(np.atleast_3d(np.asarray(image)), -1, 0)
        limits = (0, len(image.getpalette() or ()) // 3 - 1) if self.mode == "P" else None
        yield Frame(planes[: self.channels], *self.rescale, limits, source=(image, planes[3:]))

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        ((frame, stored),) = results
        image, alpha = frame.source
        image.frombytes(np.moveaxis(np.concatenate([stored, alpha]), 0, -1).tobytes())
        _save(image, place(self.files[0]), "BMP", dpi=image.info.get("dpi", (0, 0)))


def _save(image: Image.Image, path: Path, kind: str, **settings: Any) -> None:
    """Given a file, Pillow writes to its descriptor and does not notice a short write."""
    encoded = io.BytesIO()
    image.save(encoded, kind, **settings)
    with path.open("xb") as target:
        target.write(encoded.getbuffer())
