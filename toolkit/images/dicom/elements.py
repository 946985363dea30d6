"""DICOM elements as the bytes that they were read as.

pydicom's time goes into converting values and back, and the slices of a series share nearly all.
"""

import functools
import struct
from collections.abc import Hashable, Iterable
from typing import IO, Any

from pydicom import Dataset, FileMetaDataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element, write_file_meta_info
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

UNDEFINED_LENGTH = 0xFFFFFFFF
LONG_VRS = {str(vr.value) for vr in EXPLICIT_VR_LENGTH_32}

Encoded = dict[int, bytes]
"""Whole elements by their tags."""


def tags(*keywords: str) -> tuple[int, ...]:
    return tuple(int(Tag(keyword)) for keyword in keywords)


def by_tag(dataset: Dataset) -> dict[int, Any]:
    """Its elements, unconverted. Plain numbers are much faster keys than pydicom's tags."""
    return {int(tag): element for tag, element in dataset.items()}


def fingerprint(elements: dict[int, Any], wanted: Iterable[int]) -> Hashable | None:
    """Equal for equal values of these tags, or None if one has to be parsed to tell."""
    found = [elements[tag] for tag in wanted if tag in elements]
    if any(each.VR == "SQ" and not each.is_raw for each in found):
        return None
    return tuple((int(each.tag), each.value if each.is_raw else repr(each.value)) for each in found)


def ascii_values(element: Any) -> list[str]:
    """Of a UID, or of numbers written as text. An absent or empty element has none."""
    if element is None or not element.value:
        return []
    if not element.is_raw:
        return [str(each) for each in (element.value if element.VM > 1 else [element.value])]
    text: str = element.value.decode("latin-1").strip("\0 ")
    return text.split("\\") if text else []


def encode(elements: dict[int, Any], syntax: uid.UID, charset: Any) -> Encoded:
    """The raw ones must have been read in `syntax`."""
    implicit, order = syntax.is_implicit_VR, "<" if syntax.is_little_endian else ">"
    plain, short, long = (struct.Struct(f"{order}HH{rest}") for rest in ("I", "2sH", "2s2xI"))
    encoded = {}
    for tag, element in elements.items():
        group, number = divmod(tag, 0x10000)
        if not number:  # A group's length, which is retired and would now be false.
            continue
        vr, value = element.VR, element.value or b""
        if not element.is_raw or element.length == UNDEFINED_LENGTH or not (implicit or vr):
            buffer = DicomBytesIO()
            buffer.is_implicit_VR, buffer.is_little_endian = implicit, syntax.is_little_endian
            write_data_element(buffer, element, charset)
            encoded[tag] = buffer.getvalue()
        elif implicit:
            encoded[tag] = plain.pack(group, number, len(value)) + value
        else:
            start = long if vr in LONG_VRS else short
            encoded[tag] = start.pack(group, number, vr.encode(), len(value)) + value
    return encoded


def raw(tag: int, vr: str, value: bytes, filler: bytes = b"\0") -> RawDataElement:
    value += filler * (len(value) % 2)
    return RawDataElement(BaseTag(tag), vr, len(value), value, 0, False, True)


def write_file(
    file: IO[bytes], encoded: Encoded, syntax: uid.UID, sop_class: uid.UID, instance: str
) -> None:
    placeholder = "1" * len(instance)
    file.write(
        _start(syntax, sop_class, placeholder).replace(placeholder.encode(), instance.encode())
    )
    file.writelines(encoded[tag] for tag in sorted(encoded))


@functools.lru_cache
def _start(syntax: uid.UID, sop_class: uid.UID, instance: str) -> bytes:
    meta, buffer = FileMetaDataset(), DicomBytesIO()
    meta.TransferSyntaxUID, meta.MediaStorageSOPClassUID = syntax, sop_class
    meta.MediaStorageSOPInstanceUID = uid.UID(instance)
    write_file_meta_info(buffer, meta)
    return bytes(128) + b"DICM" + buffer.getvalue()
