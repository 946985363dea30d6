"""Finding CT slices among DICOM files, and decoding them to HU."""

import filecmp
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import pixel_array

from toolkit.errors import ToolkitError, first_line
from toolkit.spec import PADDING_BELOW_HU

MAX_SIDE = 8192
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
GPL_DECODED = (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit)
REQUIRED = ("SOPInstanceUID", "SeriesInstanceUID", "Rows", "Columns", "BitsStored")


@dataclass(frozen=True)
class Header:
    """What is needed to order and check a slice without decoding it."""

    path: Path
    series_uid: str
    instance_uid: str
    size: tuple[int, int]
    position_mm: float
    number: int


@dataclass(frozen=True)
class Scan:
    """The CT series under a path, each in order along its axis, and the files that are not CT."""

    series: list[list[Header]]
    skipped: dict[Path, str]


@dataclass(frozen=True)
class Slice:
    """A decoded slice. `padding` is the declared range of stored padding values, if any."""

    dataset: Dataset
    stored: NDArray[Any]
    slope: float
    intercept: float
    padding: tuple[int, int] | None

    def hu(self) -> NDArray[np.float32]:
        return np.asarray(self.stored * self.slope + self.intercept, np.float32)

    def model_input(self) -> NDArray[np.float32]:
        """HU. Declared padding may have any value; a model knows it by a low one."""
        hu = self.hu()
        hu[self.is_padding(self.stored)] = 2 * PADDING_BELOW_HU
        return hu

    def is_padding(self, stored: NDArray[Any]) -> NDArray[np.bool_]:
        if self.padding is None:
            return np.zeros(stored.shape, bool)
        return (stored >= self.padding[0]) & (stored <= self.padding[1])


def scan(path: Path) -> Scan:
    """Read the headers of a file, or of a folder tree. A damaged DICOM file is an error."""
    if not path.exists():
        raise ToolkitError(f"{path} does not exist.\nGive a DICOM file or a folder of them.")
    series: dict[str, list[Header]] = {}
    skipped: dict[Path, str] = {}
    seen: dict[str, Path] = {}
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if hidden or (file.is_dir() and not file.is_symlink()):
            continue
        header = "a link to a folder" if file.is_dir() else _header(file)
        if isinstance(header, str):
            skipped[file] = header
            continue
        twin = seen.setdefault(header.instance_uid, file)
        if twin != file and filecmp.cmp(twin, file, shallow=False):
            skipped[file] = "a copy of another slice"
        else:
            series.setdefault(header.series_uid, []).append(header)
    if not series:
        reasons = f" ({'; '.join(sorted(set(skipped.values())))})" if skipped else ""
        raise ToolkitError(
            f"{path} holds no CT slice{reasons}.\nGive single-frame CT images in DICOM format."
        )
    return Scan([_in_order(headers) for headers in series.values()], skipped)


def read_slice(path: Path) -> Slice:
    """Decode a file that `scan` accepted."""
    try:
        dataset = _open(path, pixels=True)
        syntax = dataset.file_meta.TransferSyntaxUID
        if syntax in GPL_DECODED and not get_decoder(syntax).is_available:
            raise ToolkitError(
                f"{path} is compressed as {syntax.name}, whose decoder is under the GPL and "
                'not installed.\nInstall it from the toolkit checkout: pip install ".[jpeg]"'
            )
        stored = pixel_array(dataset)
        if stored.shape != (dataset.Rows, dataset.Columns):
            raise ValueError(f"its pixels have the shape {stored.shape}")
        return Slice(dataset, stored, *_rescale(dataset), _padding(dataset))
    except ToolkitError:
        raise
    except Exception as error:  # Decoders raise many kinds.
        raise _damaged(path, error) from error


def _in_order(headers: list[Header]) -> list[Header]:
    """Geometry gives the order, and the instance numbers only which end comes first."""
    headers = sorted(headers, key=lambda header: (header.position_mm, header.number))
    return headers[::-1] if headers[0].number > headers[-1].number else headers


def _open(path: Path, *, pixels: bool) -> Dataset:
    dataset = pydicom.dcmread(path, force=True, stop_before_pixels=not pixels)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def _header(path: Path) -> Header | str:
    """Return the header of a CT slice, or the reason why the file is not one."""
    if not _is_dicom(path):
        return "not DICOM"
    try:
        dataset = _open(path, pixels=False)
        if reason := _why_not_ct(dataset):
            return reason
        if missing := [keyword for keyword in REQUIRED if not dataset.get(keyword)]:
            raise ValueError(f"it has no {', '.join(missing)}")
        _rescale(dataset)
        size = (dataset.Rows, dataset.Columns)
        place = (_position_mm(dataset), int(dataset.get("InstanceNumber") or 0))
    except Exception as error:  # As in read_slice.
        raise _damaged(path, error) from error
    if max(size) > MAX_SIDE:
        raise ToolkitError(
            f"{path} claims {size[0]}x{size[1]} pixels, and the limit is {MAX_SIDE} a side.\n"
            "Check the file."
        )
    return Header(path, dataset.SeriesInstanceUID, dataset.SOPInstanceUID, size, *place)


def _is_dicom(path: Path) -> bool:
    if path.suffix.lower() in DICOM_SUFFIXES:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(132)
    # Without a preamble, a file starts with a tag of group 0002 or 0008.
    return (
        start[128:] == b"DICM" or start[:4] == b"\2\0\0\0" or start[:2] + start[3:4] == b"\10\0\0"
    )


def _why_not_ct(dataset: Dataset) -> str | None:
    kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
    if not kind:
        raise ValueError("it has no SOPClassUID")
    if kind != uid.CTImageStorage:
        # A file cut inside this UID would otherwise pass for an object of another kind.
        if not dataset:
            raise ValueError("it ends inside its header")
        return f"{kind.name}, not a single-frame CT image"
    if "LOCALIZER" in (dataset.get("ImageType") or ()):
        return "a localizer"
    if dataset.get("SamplesPerPixel", 1) != 1 or int(dataset.get("NumberOfFrames") or 1) != 1:
        return "a colour or multi-frame image"
    if "ModalityLUTSequence" in dataset or (dataset.get("RescaleType") or "HU").upper() != "HU":
        return "its values are not HU"
    return None


def _rescale(dataset: Dataset) -> tuple[float, float]:
    slope, intercept = dataset.get("RescaleSlope"), dataset.get("RescaleIntercept")
    if not slope or intercept in (None, "") or not math.isfinite(slope + intercept):
        raise ValueError("without a valid RescaleSlope and RescaleIntercept its HU are unknown")
    return float(slope), float(intercept)


def _padding(dataset: Dataset) -> tuple[int, int] | None:
    value = dataset.get("PixelPaddingValue")
    if value is None:
        return None
    limit = dataset.get("PixelPaddingRangeLimit")
    ends = np.array([value, value if limit is None else limit])
    # Scanners often store a negative padding value under the unsigned VR.
    low, high = sorted(ends.astype(np.int16 if dataset.PixelRepresentation else np.uint16).tolist())
    return low, high


def _position_mm(dataset: Dataset) -> float:
    position, axes = dataset.get("ImagePositionPatient"), dataset.get("ImageOrientationPatient")
    if not position or not axes:
        return 0.0
    return float(np.dot(np.cross(axes[:3], axes[3:]), position))


def _damaged(path: Path, error: Exception) -> ToolkitError:
    return ToolkitError(
        f"{path} cannot be read as a CT slice: {first_line(error)}.\n"
        "Copy it from its source again, or move it out of the input."
    )
