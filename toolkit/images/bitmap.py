"""PNG and JPEG, grey or RGB. Alpha is kept as it is."""

import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import Image, JpegImagePlugin

from toolkit.images.stack import (
    STAMP,
    Derivation,
    Frame,
    Place,
    Results,
    Skip,
    Stack,
    check_limits,
)

PNG_START = b"\x89PNG\r\n\x1a\n"
PNG_STAMP = b"tEXt" + b"Processing\0" + STAMP
PALETTE, COLOUR, ALPHA = 1, 2, 4
JPEG_KEPT = ("exif", "icc_profile", "dpi", "xmp")


def open_stack(path: Path) -> Stack:
    """By its content: pictures are often saved under the other format's name."""
    with path.open("rb") as file:
        return _open_png(path, file) if file.read(len(PNG_START)) == PNG_START else _open_jpeg(path)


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
    if kind & PALETTE or bits < 8 or any(chunk.startswith(b"acTL") for chunk in others):
        raise Skip("a palette, an animation or fewer than 8 bits")
    return _Png(
        files=(path,),
        runs=[((height, width), 1)],
        channels=channels,
        denoised_before=PNG_STAMP in others,
        alpha=bool(kind & ALPHA),
    )


@dataclass(kw_only=True, eq=False)
class _Png(Stack):
    alpha: bool

    def _frames(self, start: int) -> Iterator[Frame]:
        decoded = np.atleast_3d(imagecodecs.png_decode(self.files[0].read_bytes()))
        planes = np.moveaxis(decoded, -1, 0)
        alpha = planes[self.channels : self.channels + self.alpha]
        yield Frame(planes[: self.channels], *self.rescale, source=alpha)

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        """The encoder's header and pixels go among the source's other chunks."""
        ((frame, stored),) = results
        pixels = np.ascontiguousarray(np.moveaxis(np.concatenate([stored, frame.source]), 0, -1))
        encoded = bytes(imagecodecs.png_encode(pixels, level=3))
        header_end, first, end = len(PNG_START) + 25, encoded.index(b"IDAT") - 4, -12
        data = encoded[first:end]
        with self.files[0].open("rb") as source, place(self.files[0]).open("xb") as target:
            source.seek(header_end)
            target.write(encoded[:header_end] + _packed(PNG_STAMP) * derivation.denoised)
            for chunk in _chunks(source):
                if chunk == b"IDAT":
                    target.write(data)
                    data = b""
                else:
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
        # Given a file, Pillow writes to its descriptor and does not notice a short write.
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=100, subsampling=0, comment=comment, **kept)
        with place(self.files[0]).open("xb") as target:
            target.write(encoded.getbuffer())
