"""DICOM frames in JPEG, JPEG-LS and JPEG 2000, which imagecodecs decodes."""

import struct
from collections.abc import Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames

from toolkit.errors import ToolkitError, UnavailableError, first_line
from toolkit.images.dicom.header import Header, Kind, low_bits
from toolkit.spec import Size

JPEG, JPEG_LS = uid.JPEGTransferSyntaxes, uid.JPEGLSTransferSyntaxes
LOSSY_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
SYNTAXES = (*JPEG, *JPEG_LS, *uid.JPEG2000TransferSyntaxes)
START, END, START_2000 = b"\xff\xd8", b"\xff\xd9", b"\xff\x4f\xff\x51"
FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
SURPLUS = bytes(range(1, 255))


def frames(header: Header, dataset: Dataset, start: int) -> Iterator[NDArray[Any]]:
    """The words of each frame from `start` on, with any bits that are not part of a value."""
    kind, codecs = header.kind, _codecs(header)
    streams = generate_frames(dataset.PixelData, number_of_frames=kind.frames)
    for stream in islice(streams, start, None):
        # A decoder takes memory for the size that the stream claims, whatever the header says.
        size, precision = _claims(stream)
        if size != kind.size:
            raise ValueError("its compressed pixels have another size than its header says")
        if kind.syntax in JPEG:
            decoded = _whole_jpeg(codecs, stream)
        elif kind.syntax in JPEG_LS:
            decoded = codecs.jpegls_decode(stream)
        else:
            decoded = codecs.jpeg2k_decode(stream)
        yield _stored(decoded, precision, kind)


def _codecs(header: Header) -> ModuleType:
    compressed = f"{header.path} is compressed as {header.kind.syntax.name}"
    if header.kind.syntax not in SYNTAXES:
        raise ToolkitError(
            f"{compressed}, which toolkit cannot decode.\n"
            "Get it from its source uncompressed, or as RLE, JPEG, JPEG-LS or JPEG 2000."
        )
    try:
        import imagecodecs
    except ImportError as error:
        raise UnavailableError(
            f"{compressed}, and its decoder cannot be imported ({first_line(error)}).\n"
            "Install it: pip install imagecodecs"
        ) from error
    return imagecodecs


def _claims(stream: bytes) -> tuple[Size, int]:
    """The size and the bits to a value that a stream's own header gives."""
    if not stream.startswith(START):
        right, bottom, left, top, depth = struct.unpack_from(
            ">8x4I18xB", stream, stream.index(START_2000)
        )
        return (bottom - top, right - left), (depth & 0x7F) + 1
    place = 2
    while stream[place] == 0xFF:
        if stream[place + 1] in FRAME_MARKERS:
            precision, rows, columns = struct.unpack_from(">4xBHH", stream, place)
            return (rows, columns), precision
        filler = stream[place + 1] == 0xFF
        place += 1 if filler else 2 + int.from_bytes(stream[place + 2 : place + 4])
    raise ValueError("its compressed pixels have no frame header")


def _whole_jpeg(codecs: ModuleType, stream: bytes) -> NDArray[Any]:
    """libjpeg makes up the rest of a stream that ends early, and imagecodecs hides its warning.

    Only such a stream reads bytes that are put before its end, and so decodes differently.
    """
    body, end, _ = stream.rpartition(END)
    if end:
        decoded: NDArray[Any] = codecs.jpeg8_decode(stream)
        if np.array_equal(decoded, codecs.jpeg8_decode(body.rstrip(b"\xff") + SURPLUS + END)):
            return decoded
    raise ValueError("its compressed pixels end before the image does")


def _stored(decoded: NDArray[Any], precision: int, kind: Kind) -> NDArray[Any]:
    """Only JPEG 2000 records a sign, and where that differs the DICOM header's counts."""
    if decoded.itemsize > kind.bits_allocated // 8:
        raise ValueError(f"its compressed pixels have {precision} bits, more than its header says")
    stored = decoded.astype(kind.type_code, copy=False)
    if kind.low_bit or kind.overlays:
        return stored
    if kind.syntax in LOSSY_JPEG and not kind.signed:
        # Ringing may pass the highest value, and must not wrap to black.
        return stored.clip(*kind.limits)
    if kind.syntax in JPEG:
        return low_bits(stored, kind.bits_stored)
    if kind.syntax == uid.JPEGLSLossless and kind.signed:
        return low_bits(stored, min(precision, kind.bits_stored))
    return low_bits(stored, precision)
