"""Finds the images under a path by their headers, and says why other files are not used."""

import logging
import math
import os
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.files import companions
from toolkit.images.dicom import header, sorting
from toolkit.images.dicom.sorting import is_dicomdir
from toolkit.images.stack import SMALLEST_SIDE, Skip, Stack, reading

ANALYZE, BITMAP = "volumes:open_analyze", "bitmap:open_stack"
FORMATS = {
    "volumes:open_nifti": (".nii", ".nii.gz"),
    ANALYZE: (".hdr", ".img", ".hdr.gz", ".img.gz"),
    "volumes:open_mgh": (".mgh", ".mgz"),
    "nrrd:open_stack": (".nrrd",),
    "tiff:open_stack": (".tif", ".tiff", ".stk", ".btf", ".tf2", ".tf8"),
    BITMAP: (".png", ".jpg", ".jpeg", ".bmp"),
    "arrays:open_stack": (".npy",),
}
"""The function that opens each format, whose module is imported on use, and its endings."""
NOT_READ = {
    (".zip", ".tar", ".tgz", ".tar.gz", ".7z", ".rar", ".iso"): "an archive; unpack it first",
    (".nhdr",): "NRRD with its voxels in another file; save it as one .nrrd",
}
NEXT_STEP = "Give DICOM, NIfTI, Analyze, MGH, NRRD, TIFF, PNG, JPEG, BMP or .npy images."
# A patient's disc or export often holds a viewer, whose artwork is no picture of theirs.
PROGRAMS = (".exe", ".dll", ".jar", ".inf", ".ico", ".htm", ".html", ".css", ".js")
WORDS = re.compile(r"(?i)viewer|logo|(?<![a-z])icons?(?![a-z])|splash|banner|autorun|ihe_pdi")


@dataclass(frozen=True)
class Units:
    """What the user says of files that do not state their unit.

    An `assumed` unit follows from the model, and so does not settle what DICOM leaves open.
    """

    unit: str | None = None
    rescale: tuple[float, float] | None = None
    assumed: bool = False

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
        if self.unit and stack.rescale == self.rescale:
            stack.unit = "HU"  # The file says the same, and it must not count twice.
        elif self.unit:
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
    """Read the headers of a file, of a folder tree, or of the files that a DICOMDIR lists."""
    if not path.exists():
        raise ToolkitError(f"{path} does not exist.\n{NEXT_STEP}")
    found, units = Scan(), units or Units()
    dicom = sorting.Sorter(in_hu=bool(units.unit) and not units.assumed)
    files = list(_walk(path, found))
    if is_dicomdir(path):
        files = sorting.listed_in(path, _walk(path.parent, Scan()))
    for file in filter(wanted, files):
        try:
            with reading(file):
                stack = _open(file, dicom)
            # Each file of a volume leads to the same one.
            if stack is not None and file in (path, stack.files[0]):
                found.stacks.append(units.apply(stack))
        except Skip as reason:
            found.skipped[file] = str(reason)
        except ToolkitError as error:
            found.failed[file] = error
    series = dicom.series(found.skipped, found.failed)
    if path.is_dir():
        pictures = [stack for stack in found.stacks if _format_of(stack.files[0]) == BITMAP]
        artwork = _artwork(pictures, path, files, beside_dicom=bool(series))
        found.skipped |= {stack.files[0]: "a viewer's icon or logo" for stack in artwork}
        found.stacks = [stack for stack in found.stacks if stack not in artwork]
    for stack in found.stacks:
        for file in stack.files:
            found.skipped.pop(file, None)
    found.stacks[:0] = series
    return found


def _open(file: Path, dicom: sorting.Sorter) -> Stack | None:
    """A DICOM file goes to `dicom`, to wait for the rest of its series."""
    if not file.is_file():
        raise Skip("a link to a folder" if file.is_dir() else "not a plain file")
    with file.open("rb") as opened:
        start = opened.read(header.START_BYTES)
    name, home = file.name.lower(), _format_of(file)
    # Some scanners end the names of DICOM files in .img.
    if home == ANALYZE and len(companions(file)) < 2 and ".img" in name:
        home = None
    if home and start[128:132] != b"DICM":
        stack: Stack = pkgutil.resolve_name(f"toolkit.images.{home}")(file)
        return stack
    never_copied = not start and name[-1].isdigit()
    if name.endswith(header.SUFFIXES) or header.starts_like_dicom(start) or never_copied:
        dicom.add(file, start)
        return None
    reasons = (reason for endings, reason in NOT_READ.items() if name.endswith(endings))
    raise Skip(next(reasons, sorting.UNKNOWN))


def _artwork(
    pictures: Sequence[Stack], root: Path, files: Sequence[Path], *, beside_dicom: bool
) -> set[Stack]:
    """Those of the `pictures` under `root` that are tiny, or belong to a program beside DICOM."""
    homes = {file.parent for file in files if is_dicomdir(file)}
    homes |= {file.parent for file in files if file.suffix.lower() in PROGRAMS} - {root}

    def belongs(file: Path) -> bool:
        return bool(WORDS.search(str(file.relative_to(root))) or homes.intersection(file.parents))

    return {
        picture
        for picture in pictures
        if min(picture.runs[0][0]) < SMALLEST_SIDE or (beside_dicom and belongs(picture.files[0]))
    }


def check_same_format(source: Path, output: Path, *, or_folder: bool = True) -> None:
    """An output keeps its source's format, so its name must not promise another."""

    def promise(path: Path) -> object:
        name = path.name.lower()
        is_hdr = name.removesuffix(".gz").endswith(".hdr")
        return _format_of(path), is_hdr, *map(name.endswith, (".gz", ".png", ".bmp", ".mgz"))

    def is_dicom() -> bool:
        with source.open("rb") as file:
            return file.read(132)[128:] == b"DICM" and _format_of(output) is None

    if source.is_file() and promise(source) != promise(output) and not is_dicom():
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
