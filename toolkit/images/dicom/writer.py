"""Writes the files of a derived series. Compressed sources are written uncompressed."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.pixels.utils import pack_bits

from toolkit.errors import ToolkitError
from toolkit.images.dicom import elements
from toolkit.images.dicom.derived import READ_TAGS, STALE_TAGS, Identity
from toolkit.images.dicom.header import OVERLAY_BIT, OVERLAY_DATA, Header
from toolkit.images.stack import Derivation, Frame, Place, Results, cause

PIXEL_DATA, INSTANCE_UID, SOURCES = elements.tags(
    "PixelData", "SOPInstanceUID", "SourceImageSequence"
)
PIXEL_TAG_BYTES = b"\xe0\x7f\x10\x00", b"\x7f\xe0\x00\x10"
MAX_PIXEL_BYTES = 2**32 - 2


def write_series(results: Results, place: Place, derivation: Derivation) -> None:
    """This uses up the frames' datasets."""
    writer = _Writer(Identity(derivation))
    for _, group in groupby(results, lambda result: result[0].source[0].path):
        _write_file(writer, group, place)


def _write_file(writer: "_Writer", results: Iterator[tuple[Frame, Any]], place: Place) -> None:
    frame, stored = first = next(results)
    header, dataset, _ = frame.source
    kind, target = header.kind, place(header.path)
    dtype = stored.dtype.newbyteorder("<" if kind.syntax.is_little_endian else ">")
    if kind.frames * stored.nbytes > MAX_PIXEL_BYTES:
        raise ToolkitError(f"{header.path} would exceed DICOM's 4 GiB of pixels.\nSplit it.")

    def contents() -> Iterator[bytes]:
        overlays = defaultdict(list)
        for frame, stored in chain([first], results):
            yield stored.astype(dtype, copy=False).tobytes()
            for group, bit in kind.overlays:
                overlays[group].append(np.asarray(frame.source[2] >> bit & 1, bool))
        _move_overlays(dataset, overlays)

    if kind.frames == 1:
        writer.write(header, dataset, b"".join(contents()), target)
        return
    with tempfile.TemporaryFile(dir=target.parent) as spool:
        spool.writelines(contents())
        spool.write(bytes(spool.tell() % 2))
        spool.seek(0)
        writer.write(header, dataset, spool, target)


def _move_overlays(dataset: Dataset, overlays: dict[int, list[NDArray[np.bool_]]]) -> None:
    """From the pixels' unused bits to Overlay Data, the only place that the standard still has."""
    for group, planes in overlays.items():
        rows, columns = planes[0].shape
        for element, value in {0x10: rows, 0x11: columns, 0x100: 1, OVERLAY_BIT: 0}.items():
            dataset.add_new((group, element), "US", value)
        if len(planes) > 1:
            dataset.add_new((group, 0x15), "IS", len(planes))
        packed = pack_bits(np.concatenate(planes).view(np.uint8))
        dataset.add_new(
            (group, OVERLAY_DATA), "OB" if dataset.original_encoding[1] is False else "OW", packed
        )


class _Writer:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._latest: tuple[Hashable, elements.Encoded] = None, {}

    def write(
        self, header: Header, dataset: Dataset, pixels: bytes | IO[bytes], path: Path
    ) -> None:
        kind, instance = header.kind, uid.generate_uid(prefix=None)
        syntax = uid.ExplicitVRLittleEndian if kind.syntax.is_compressed else kind.syntax
        vr = "OW" if kind.bits_allocated > 8 else "OB"
        as_read = dataset.original_encoding == (syntax.is_implicit_VR, syntax.is_little_endian)
        with _explained(header.path), path.open("xb") as file:
            if kind.low_bit:
                dataset.HighBit = kind.bits_stored - 1
            found = elements.by_tag(dataset)
            content = self._identity.content(found)
            dropped = [tag for tag in (*STALE_TAGS, PIXEL_DATA) if tag in found]
            dropped += [
                tag for tag in found if tag & 0x10000 and _is_thumbnail(dataset, found[tag])
            ]
            if isinstance(pixels, bytes) and as_read and not (kind.enhanced or syntax.is_deflated):
                renewed = self._renewed(header, dataset, found, syntax)
                for tag in chain(dropped, renewed):
                    found.pop(tag, None)
                found[INSTANCE_UID] = elements.raw(INSTANCE_UID, "UI", instance.encode())
                for tag, (own, text) in content.items():
                    found[tag] = elements.raw(tag, own, text.encode(), b" ")
                found[PIXEL_DATA] = elements.raw(PIXEL_DATA, vr, pixels)
                encoded = elements.encode(found, syntax, dataset.get("SpecificCharacterSet"))
                elements.write_file(file, encoded | renewed, syntax, kind.sop_class, instance)
                return
            for tag in dropped:
                del dataset[tag]
            self._identity.renew(dataset, header)
            for tag, (own, text) in content.items():
                dataset.add_new(tag, own, text)
            dataset.SOPInstanceUID = instance
            dataset.add_new(PIXEL_DATA, vr, pixels)
            dataset.preamble, dataset.file_meta = bytes(128), FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = syntax
            dataset.save_as(file, enforce_file_format=True)

    def _renewed(
        self, header: Header, dataset: Dataset, found: dict[int, Any], syntax: uid.UID
    ) -> elements.Encoded:
        """The new elements. But for a UID they are the last slice's, if the old ones were."""
        read, placeholder = elements.fingerprint(found, READ_TAGS), "9" * len(header.instance_uid)
        key = read, header.kind.syntax, header.kind.sop_class, placeholder
        if read is None or key != self._latest[0]:
            part = Dataset({dataset[tag].tag: dataset[tag] for tag in READ_TAGS if tag in found})
            self._identity.renew(part, replace(header, instance_uid=placeholder))
            charset = dataset.get("SpecificCharacterSet")
            self._latest = key, elements.encode(elements.by_tag(part), syntax, charset)
        renewed = self._latest[1]
        source = header.instance_uid.encode("latin-1")
        return renewed | {SOURCES: renewed[SOURCES].replace(placeholder.encode(), source)}


def _is_thumbnail(dataset: Dataset, element: Any) -> bool:
    """Vendors keep them in private sequences."""
    if element.VR != "SQ":
        return False
    if element.is_raw and not any(tag in (element.value or b"") for tag in PIXEL_TAG_BYTES):
        return False
    return any("PixelData" in item for item in dataset[element.tag].value)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pydicom meets a bad attribute only when it needs it.
        raise ToolkitError(
            f"Cannot write the result for {path}: {cause(error)}.\n"
            "Check the free space, and the source's header with a DICOM validator."
        ) from error
