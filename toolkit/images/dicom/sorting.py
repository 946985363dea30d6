"""Sorts DICOM files into series, each with every one of its instances, and that once."""

import filecmp
import re
from collections.abc import Hashable, Iterable
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.images.dicom.derived import LOSSY
from toolkit.images.dicom.header import (
    Header,
    Kind,
    check_inflated_size,
    header_of,
    open_dataset,
    series_of,
)
from toolkit.images.dicom.series import Series, decode
from toolkit.images.stack import Skip, reading

UNKNOWN = "not an image format that toolkit reads"
COPY = "a copy of another slice"


def is_dicomdir(path: Path) -> bool:
    return path.name.upper() == "DICOMDIR" and path.is_file()


def listed_in(dicomdir: Path, files: Iterable[Path]) -> list[Path]:
    """Those of `files` that it lists. A mounted disc often has their names in lower case."""
    with reading(dicomdir):
        records = open_dataset(dicomdir).DirectoryRecordSequence
        names = [name for record in records if (name := record.get("ReferencedFileID"))]
    listed = {(name if isinstance(name, str) else "/".join(name)).upper() for name in names}
    there = {file.relative_to(dicomdir.parent).as_posix().upper(): file for file in files}
    if missing := sorted(listed - there.keys()):
        raise ToolkitError(
            f"{dicomdir} lists {len(missing)} files that are not there, such as {missing[0]}.\n"
            "Copy the whole medium again, or give its folder to take what is there."
        )
    return [file for name, file in there.items() if name in listed]


class Sorter:
    """A series that may lack a damaged file is not passed on as whole."""

    def __init__(self, *, in_hu: bool) -> None:
        self._in_hu = in_hu
        self._instances: dict[Hashable, Header] = {}
        self._kinds: dict[Hashable, Kind] = {}
        self._damaged: dict[str | Path, Path] = {}
        self._lossy_copies: list[Path] = []

    def add(self, file: Path, start: bytes) -> None:
        dataset = None
        try:
            check_inflated_size(file, start)
            with file.open("rb") as opened:
                dataset = open_dataset(opened, stop_before_pixels=True)
                has_more = bool(opened.read(1))
            self._keep(header_of(file, dataset, self._kinds, has_more=has_more, in_hu=self._in_hu))
        except Skip:
            raise
        except Exception:
            series = None
            with suppress(Exception):
                series = dataset and series_of(dataset)
            self._damaged.setdefault(series or file.parent, file)
            raise

    def _keep(self, header: Header) -> None:
        # Some anonymisers give every slice the same UID, so that alone does not make a copy.
        key = header.series_uid, header.instance_uid, header.number, header.position_mm
        if (twin := self._instances.setdefault(key, header)) is header:
            return
        if twin.kind.syntax in LOSSY and header.kind.syntax not in LOSSY:
            self._instances[key] = header
            self._lossy_copies.append(twin.path)
        elif header.kind.syntax in LOSSY or _same_pixels(twin, header):
            raise Skip(COPY)
        else:
            raise ToolkitError(
                f"{header.path} and {twin.path} claim to be the same image, but their pixels "
                "differ.\nMove one of them out of the input."
            )

    def series(self, skipped: dict[Path, str], failed: dict[Path, ToolkitError]) -> list[Series]:
        """The whole ones. The others join `failed`, as do `skipped` files that were slices."""
        skipped |= dict.fromkeys(self._lossy_copies, COPY)
        self._find_spoilt(skipped, failed)
        grouped: dict[tuple[str, str, bool], list[Header]] = {}
        for header in self._instances.values():
            key = header.series_uid, header.kind.modality, header.kind.inverted
            grouped.setdefault(key, []).append(header)
        whole = []
        for (series_uid, *_), headers in grouped.items():
            series = Series.of(headers)
            places = [series_uid, *{file.parent for file in series.files}]
            if damaged := [self._damaged[place] for place in places if place in self._damaged]:
                failed[series.files[0]] = ToolkitError(
                    f"The series of {series.files[0]} may be incomplete without {damaged[0]}.\n"
                    "Repair that file, or move it out of the input."
                )
            else:
                whole.append(series)
        return whole

    def _find_spoilt(self, skipped: dict[Path, str], failed: dict[Path, ToolkitError]) -> None:
        """Without an extension or a start, only its name shows that a file was a slice."""
        unknown = [file for file, reason in skipped.items() if reason == UNKNOWN]
        folders = {file.parent for file in unknown}
        slices = (header.path for header in self._instances.values())
        usual = {each for file in slices if file.parent in folders for each in _patterns(file)}
        for file in (file for file in unknown if usual & _patterns(file)):
            del skipped[file]
            self._damaged.setdefault(file.parent, file)
            failed[file] = ToolkitError(
                f"{file} is named like the slices beside it, but does not start like DICOM.\n"
                "Copy it from its source again, or move it out of the input."
            )


def _patterns(file: Path) -> set[Hashable]:
    """Slices differ in a number, in some hexadecimal digits, or in their last letters."""
    name = file.name
    found: set[Hashable] = {(file.parent, re.sub(r"\d+", "0", name))}
    if "." not in name:
        found.add((file.parent, len(name), bool(re.search(r"\d", name)) or name[: len(name) // 2]))
    return found


def _same_pixels(first: Header, second: Header) -> bool:
    return filecmp.cmp(first.path, second.path, shallow=False) or all(
        a is not None and b is not None and np.array_equal(a.values(), b.values())
        for a, b in zip_longest(decode(first), decode(second))
    )
