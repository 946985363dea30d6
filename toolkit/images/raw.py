"""Files that hold their frames as plain arrays. Their other bytes are written back unchanged."""

import gzip
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from toolkit.images.stack import Derivation, Frame, Place, Results, Stack

CHUNK_BYTES = 2**20


def opened(path: Path, mode: str, *, zipped: bool) -> IO[bytes]:
    if not zipped:
        return path.open(mode)
    return cast(IO[bytes], gzip.GzipFile(path, mode, compresslevel=1, mtime=0))


@dataclass(kw_only=True, eq=False)
class RawStack(Stack):
    """`stamps` are bytes to put at offsets, if it is denoised.

    The pixels are in the file of the number `holder`, and any others are copied.
    """

    offsets: Sequence[int]
    dtype: np.dtype[Any]
    interleaved: bool = False
    highest: int | None = None
    holder: int = 0
    stamps: dict[int, bytes] = field(default_factory=dict)

    def _frames(self, start: int) -> Iterator[Frame]:
        size = self.runs[0][0]
        length = self.channels * math.prod(size) * self.dtype.itemsize
        with opened(self.files[self.holder], "rb", zipped=self.compressed) as file:
            for offset in self.offsets[start:]:
                file.seek(offset)
                if len(content := file.read(length)) < length:
                    raise ValueError("it ends inside its pixels")
                flat = np.frombuffer(content, self.dtype)
                if self.interleaved:
                    stored = np.moveaxis(flat.reshape(*size, -1), -1, 0)
                else:
                    stored = flat.reshape(-1, *size)
                yield Frame(stored, *self.rescale, limits=limits_up_to(self.highest, stored))
            if self.compressed:
                file.read(1)  # Checks the CRC.

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        stamps = self.stamps if derivation.denoised else {}
        path = self.files[self.holder]
        for other in set(self.files) - {path}:
            shutil.copyfile(other, place(other))
        with (
            opened(path, "rb", zipped=self.compressed) as source,
            opened(place(path), "xb", zipped=self.compressed) as target,
        ):

            def replace(offset: int, content: bytes) -> None:
                while (rest := offset - source.tell()) and (
                    between := source.read(min(rest, CHUNK_BYTES))
                ):
                    target.write(between)
                target.write(content)
                source.seek(offset + len(content))

            for offset, stamp in stamps.items():
                replace(offset, stamp)
            for offset, (_, stored) in zip(self.offsets, results, strict=True):
                replace(
                    offset, (np.moveaxis(stored, 0, -1) if self.interleaved else stored).tobytes()
                )
            shutil.copyfileobj(source, target)


def limits_up_to(highest: int | None, stored: Any) -> tuple[int, int] | None:
    """A header's maximum, such as a 12-bit camera's, holds unless the pixels say otherwise."""
    if highest is None or stored.dtype.kind != "u" or stored.max() > highest:
        return None
    return 0, min(highest, np.iinfo(stored.dtype).max)
