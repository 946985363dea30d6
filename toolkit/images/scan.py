"""Finds the images under a path by their headers, and says why other files are not used."""

import filecmp
import importlib
import logging
import math
import os
import re
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.images import dicom_header
from toolkit.images.dicom import Series
from toolkit.images.stack import Skip, Stack, reading

FORMATS = {
    "nifti": (".nii", ".nii.gz"),
    "tiff": (".tif", ".tiff", ".stk"),
    "bitmap": (".png", ".jpg", ".jpeg"),
    "arrays": (".npy",),
}
"""Each module has `open_stack`, and is imported on use."""
NEXT_STEP = "Give DICOM, NIfTI, TIFF, PNG, JPEG or .npy images."


@dataclass(frozen=True)
class Units:
    """What the user says of files that do not state their unit."""

    unit: str | None = None
    rescale: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.unit is not None and self.unit.upper() != "HU":
            raise ToolkitError(f"There is no unit {self.unit!r}.\nGive --unit HU, or drop it.")
        if self.rescale and not (
            self.unit and self.rescale[0] and math.isfinite(sum(self.rescale))
        ):
            raise ToolkitError(
                "--rescale needs --unit HU, and a slope other than 0.\n"
                "For values that are HU + 1024, give --unit HU --rescale 1 -1024."
            )

    def apply(self, stack: Stack) -> Stack:
        if self.unit:
            (slope, intercept), (own_slope, own) = self.rescale or (1, 0), stack.rescale
            stack.unit, stack.rescale = "HU", (own_slope * slope, own * slope + intercept)
        return stack


@dataclass
class Scan:
    """`failed` is keyed by the damaged file, or by the first file of a series that it spoils."""

    stacks: list[Stack] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    failed: dict[Path, ToolkitError] = field(default_factory=dict)

    def whole(self, path: Path) -> list[Stack]:
        """The stacks, for a caller that cannot do with part of them."""
        for error in self.failed.values():
            raise error
        if not self.stacks:
            raise nothing_in(path, self.skipped)
        return self.stacks


def nothing_in(path: Path, skipped: dict[Path, str]) -> ToolkitError:
    reasons = f" ({'; '.join(sorted(set(skipped.values())))})" if skipped else ""
    return ToolkitError(f"{path} holds no image that can be used{reasons}.\n{NEXT_STEP}")


@contextmanager
def discreet() -> Iterator[None]:
    """pydicom quotes each value that it dislikes, a patient's name too."""

    def nothing(record: logging.LogRecord) -> bool:
        return False

    log = logging.getLogger("pydicom")
    log.addFilter(nothing)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pydicom")
            yield
    finally:
        log.removeFilter(nothing)


def scan(
    path: Path, units: Units | None = None, wanted: Callable[[Path], bool] = lambda file: True
) -> Scan:
    """Read the headers of a file, or of a folder tree."""
    if not path.exists():
        raise ToolkitError(f"{path} does not exist.\n{NEXT_STEP}")
    found = Scan()
    dicom = _DicomFiles(found)
    for file in filter(wanted, _walk(path, found)):
        try:
            with reading(file):
                if not file.is_file():
                    raise Skip("a link to a folder" if file.is_dir() else "not a plain file")
                with file.open("rb") as opened:
                    start = opened.read(dicom_header.START_BYTES)
                name, home = file.name.lower(), _format_of(file)
                if home and start[128:132] != b"DICM":
                    stack = importlib.import_module(f"toolkit.images.{home}").open_stack(file)
                    found.stacks.append((units or Units()).apply(stack))
                elif name.endswith(dicom_header.SUFFIXES) or dicom_header.starts_like_dicom(start):
                    dicom.add(file, start)
                elif not start and name[-1].isdigit():
                    dicom.add(file, start)  # A slice whose copy never began.
                else:
                    raise Skip("not an image format that toolkit reads")
        except Skip as reason:
            found.skipped[file] = str(reason)
        except ToolkitError as error:
            found.failed[file] = error
    found.stacks[:0] = dicom.series()
    return found


def check_same_format(source: Path, output: Path, *, or_folder: bool = True) -> None:
    """An output keeps its source's format, so its name must not promise another."""

    def promise(path: Path) -> object:
        name = path.name.lower()
        return _format_of(path), name.endswith(".gz"), name.endswith(".png")

    if source.is_file() and promise(source) != promise(output):
        raise ToolkitError(
            f"{output} would be in the format of {source}, which its name does not say.\n"
            f"Give it the same ending{', or end it in / for a folder' * or_folder}."
        )


def _format_of(file: Path) -> str | None:
    return next((key for key, ends in FORMATS.items() if file.name.lower().endswith(ends)), None)


def _walk(path: Path, found: Scan) -> Iterator[Path]:
    """Without hidden files, and with 2 before 10."""
    if not path.is_dir():
        yield path
        return
    try:
        entries = [entry for entry in os.scandir(path) if not entry.name.startswith(".")]
    except OSError as error:
        note = f"{path} cannot be listed: {error.strerror}.\nCheck its permissions."
        found.failed[path] = ToolkitError(note)
        return
    entries.sort(key=lambda entry: re.sub(r"\d+", lambda n: n[0].zfill(20), entry.name))
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(path / entry.name, found)
        else:
            yield path / entry.name


class _DicomFiles:
    """Sorts files into series. A series that may lack a damaged file is not passed on as whole."""

    def __init__(self, found: Scan) -> None:
        self._found = found
        self._headers: dict[tuple[str, str, bool], list[dicom_header.Header]] = {}
        self._kinds: dict[Hashable, dicom_header.Kind] = {}
        self._seen: dict[str, Path] = {}
        self._damaged: dict[str | Path, Path] = {}

    def add(self, file: Path, start: bytes) -> None:
        dataset = None
        try:
            dicom_header.check_inflated_size(file, start)
            with file.open("rb") as opened:
                dataset = dicom_header.open_dataset(opened, stop_before_pixels=True)
                has_more = bool(opened.read(1))
            header = dicom_header.header_of(file, dataset, self._kinds, has_more=has_more)
        except Skip:
            raise
        except Exception:
            series = None
            with suppress(Exception):
                series = dataset and dicom_header.series_of(dataset)
            self._damaged.setdefault(series or file.parent, file)
            raise
        twin = self._seen.setdefault(header.instance_uid, file)
        if twin != file and filecmp.cmp(twin, file, shallow=False):
            raise Skip("a copy of another slice")
        key = header.series_uid, header.kind.modality, header.kind.inverted
        self._headers.setdefault(key, []).append(header)

    def series(self) -> list[Series]:
        whole = []
        for (series_uid, *_), headers in self._headers.items():
            series = Series.of(headers)
            places = [series_uid, *{file.parent for file in series.files}]
            if damaged := [self._damaged[place] for place in places if place in self._damaged]:
                self._found.failed[series.files[0]] = ToolkitError(
                    f"The series of {series.files[0]} may be incomplete without {damaged[0]}.\n"
                    "Repair that file, or move it out of the input."
                )
            else:
                whole.append(series)
        return whole
