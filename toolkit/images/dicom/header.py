"""What a DICOM file is and where it lies, without decoding it."""

import math
import sys
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.tag import Tag

from toolkit.errors import ToolkitError
from toolkit.images.dicom import elements
from toolkit.images.stack import PRODUCT, Skip, check_limits
from toolkit.spec import Size

SUFFIXES = (".dcm", ".dicom", ".ima")
MODALITIES = {
    uid.CTImageStorage: "CT",
    uid.EnhancedCTImageStorage: "CT",
    uid.LegacyConvertedEnhancedCTImageStorage: "CT",
    uid.MRImageStorage: "MR",
    uid.EnhancedMRImageStorage: "MR",
    uid.LegacyConvertedEnhancedMRImageStorage: "MR",
    uid.ComputedRadiographyImageStorage: "CR",
    uid.DigitalXRayImageStorageForPresentation: "DX",
    uid.DigitalXRayImageStorageForProcessing: "DX",
    uid.DigitalMammographyXRayImageStorageForPresentation: "MG",
    uid.DigitalMammographyXRayImageStorageForProcessing: "MG",
    uid.DigitalIntraOralXRayImageStorageForPresentation: "IO",
    uid.DigitalIntraOralXRayImageStorageForProcessing: "IO",
}
REQUIRED = ("Rows", "Columns", "BitsStored", "BitsAllocated")
DEFLATED = uid.DeflatedExplicitVRLittleEndian
START_BYTES = 1024
MAX_INFLATED_BYTES = 2**29
SERIES_UID = Tag("SeriesInstanceUID")
PHASE_WORDS = {"P", "PHASE", "PHASE MAP", "PHASE_MAP"}
# GE says only in a private element whether an image is a magnitude (0) or a phase (1).
GE_CREATOR, GE_COMPONENT = 0x00430010, 0x0043102F
OVERLAY_GROUPS = range(0x6000, 0x6020, 2)
OVERLAY_BIT, OVERLAY_DATA = 0x0102, 0x3000


# All that a `Kind` depends on, unless there are functional groups.
KIND_TAGS = elements.tags(
    *("SOPClassUID", "ImageType", "ComplexImageComponent", "ContributingEquipmentSequence"),
    *("SamplesPerPixel", "PhotometricInterpretation", "NumberOfFrames", "Rows", "Columns"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation"),
    *("PixelPaddingValue", "PixelPaddingRangeLimit"),
    *("RescaleSlope", "RescaleIntercept", "RescaleType", "ModalityLUTSequence"),
    "MultienergyCTAcquisition",
)
KIND_TAGS += (GE_CREATOR, GE_COMPONENT, *(group << 16 | OVERLAY_BIT for group in OVERLAY_GROUPS))
GROUP_TAGS = elements.tags("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
OWN_TAGS = elements.tags(
    *("SeriesInstanceUID", "SOPInstanceUID", "InstanceNumber"),
    *("ImagePositionPatient", "ImageOrientationPatient"),
)


class Kind(NamedTuple):
    """What the slices of a series mostly share. `rescales` has one pair, or one for each frame.

    With `tabled`, a Modality LUT gives the HU instead. `low_bit` is where the header says that a
    value starts in its word. `overlays` are the group and the bit of each overlay in the unused
    bits. `phases` are the frames whose values wrap.
    """

    sop_class: uid.UID
    syntax: uid.UID
    size: Size
    frames: int
    bits_allocated: int
    limits: tuple[int, int]
    padding: tuple[int, int] | None
    rescales: tuple[tuple[float, float], ...]
    inverted: bool
    denoised: bool
    derived: bool
    tabled: bool
    low_bit: int
    overlays: tuple[tuple[int, int], ...]
    phases: frozenset[int]

    @property
    def modality(self) -> str:
        return MODALITIES[self.sop_class]

    @property
    def enhanced(self) -> bool:
        return "Enhanced" in self.sop_class.name

    @property
    def signed(self) -> bool:
        return self.limits[0] < 0

    @property
    def bits_stored(self) -> int:
        return (self.limits[1] - self.limits[0]).bit_length()

    @property
    def type_code(self) -> str:
        """NumPy's name for a stored value, without its byte order."""
        return f"{'i' if self.signed else 'u'}{self.bits_allocated // 8}"


@dataclass(frozen=True, slots=True)
class Header:
    path: Path
    series_uid: str
    instance_uid: str
    kind: Kind
    position_mm: float
    number: int


def low_bits(stored: NDArray[Any], bits: int) -> NDArray[Any]:
    """The bits above these may hold anything. In a signed type, the last of these is the sign."""
    unused = 8 * stored.itemsize - bits
    return (stored << unused) >> unused if unused > 0 else stored


def starts_like_dicom(start: bytes) -> bool:
    # Without a preamble, a file starts with a tag of group 0002 or 0008.
    return (
        start[128:132] == b"DICM"
        or start[:4] == b"\2\0\0\0"
        or start[:2] + start[3:4] == b"\10\0\0"
    )


def open_dataset(path: Path | BinaryIO, **how: Any) -> Dataset:
    dataset = pydicom.dcmread(path, force=True, **how)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def check_inflated_size(path: Path, start: bytes) -> None:
    """pydicom inflates a whole file before it reads its header."""
    if DEFLATED.encode() not in start:
        return
    meta, inflater, total = pydicom.filereader.read_file_meta_info(path), zlib.decompressobj(-15), 0
    with path.open("rb") as file:
        file.seek(144 + meta.FileMetaInformationGroupLength)
        while not inflater.eof and (chunk := file.read(2**14)):
            if (total := total + len(inflater.decompress(chunk))) > MAX_INFLATED_BYTES:
                raise ToolkitError(
                    f"{path} inflates to more than the limit of {MAX_INFLATED_BYTES // 2**20} MiB."
                    "\nCheck the file, or decompress it first."
                )


def series_of(dataset: Dataset) -> str | None:
    """The series of a damaged file, unless the damage may have cut its UID."""
    whole = SERIES_UID in dataset and max(dataset.keys()) > SERIES_UID
    return str(dataset.SeriesInstanceUID) if whole else None


def header_of(
    path: Path, dataset: Dataset, known: dict[Hashable, Kind], *, has_more: bool, in_hu: bool
) -> Header:
    """`has_more` says whether the file goes on after `dataset`. `known` spares work on the next.

    With `in_hu`, the user has said that CT of an unspecified unit is in HU.
    """
    found, syntax = elements.by_tag(dataset), dataset.file_meta.TransferSyntaxUID
    grouped, has_pixels = any(tag in found for tag in GROUP_TAGS), has_more or syntax == DEFLATED
    shared = None if grouped or not has_pixels else elements.fingerprint(found, KIND_TAGS)
    if shared is None or (kind := known.get((syntax, shared))) is None:
        kind = known[syntax, shared] = _kind(path, dataset, has_pixels, in_hu)
    series, instance, number, position, axes = (
        elements.ascii_values(found.get(t)) for t in OWN_TAGS
    )
    if not series or not instance:
        raise ValueError("it has no SeriesInstanceUID or SOPInstanceUID")
    if groups := grouped and frame_groups(dataset):
        position = in_groups(dataset, groups[0], "PlanePositionSequence").get(
            "ImagePositionPatient", []
        )
        axes = in_groups(dataset, groups[0], "PlaneOrientationSequence").get(
            "ImageOrientationPatient", []
        )
    place = _along_normal(position, axes), int(float(number[0])) if number else 0
    return Header(path, sys.intern(series[0]), instance[0], kind, *place)


def _kind(path: Path, dataset: Dataset, has_pixels: bool, in_hu: bool) -> Kind:
    sop_class = _sop_class(dataset, has_pixels)
    if missing := [keyword for keyword in REQUIRED if not dataset.get(keyword)]:
        raise ValueError(f"it has no {', '.join(missing)}")
    size, frames = (dataset.Rows, dataset.Columns), int(dataset.get("NumberOfFrames") or 1)
    bits, allocated = dataset.BitsStored, dataset.BitsAllocated
    check_limits(path, frames, 1, size, allocated // 8)
    if not bits <= allocated or allocated not in (8, 16, 32):
        raise ValueError(f"it stores {bits} bits in {allocated}")
    low_bit = min(max((dataset.get("HighBit") or 0) + 1 - bits, 0), allocated - bits)
    groups = frame_groups(dataset)
    if groups and len(groups) != frames:
        raise ValueError(f"it has {frames} frames, but functional groups for {len(groups)}")
    parts = [
        in_groups(dataset, own, "PixelValueTransformationSequence") for own in groups or [Dataset()]
    ]
    modality, original = MODALITIES[sop_class], "DERIVED" not in _words(dataset, "ImageType")
    if modality == "CT":
        # The standard wants HU of an original image, unless it is of several energies.
        usual = original and dataset.get("MultienergyCTAcquisition") != "YES"
        _check_hu(parts, usual or (in_hu and "PERFUSION" not in _words(dataset, "ImageType")))
    tabled = modality == "CT" and bool(dataset.get("ModalityLUTSequence"))
    lowest = -(2 ** (bits - 1)) if dataset.PixelRepresentation else 0
    return Kind(
        sop_class,
        dataset.file_meta.TransferSyntaxUID,
        size,
        frames,
        allocated,
        (lowest, lowest + 2**bits - 1),
        _padding(dataset),
        ((1, 0),) if tabled else tuple(_rescale(part, modality) for part in parts),
        dataset.get("PhotometricInterpretation") == "MONOCHROME1",
        _is_ours(dataset),
        not original,
        tabled,
        low_bit,
        _overlays(dataset, range(low_bit, low_bit + bits)),
        _phases(dataset, frames) if modality == "MR" else frozenset(),
    )


def frame_groups(dataset: Dataset) -> Sequence[Dataset]:
    return dataset.get("PerFrameFunctionalGroupsSequence") or ()


def in_groups(dataset: Dataset, own: Dataset | None, sequence: str) -> Dataset:
    """Where a frame's attributes are: in its own groups, the shared ones, or the image itself."""
    shared = dataset.get("SharedFunctionalGroupsSequence") or ()
    for groups in ([] if own is None else [own]) + list(shared):
        if items := groups.get(sequence):
            found: Dataset = items[0]
            return found
    return dataset


def _sop_class(dataset: Dataset, has_pixels: bool) -> uid.UID:
    kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
    if not kind:
        raise ValueError("it has no SOPClassUID")
    if kind not in MODALITIES:
        # A file cut inside this UID would otherwise pass for an object of another kind.
        if not dataset:
            raise ValueError("it ends inside its header")
        name = kind.name if kind.keyword else "A private kind of object"
        raise Skip(f"{name}, not CT, MR or a radiograph")
    if not has_pixels:
        raise ValueError("it ends before its pixels")
    if "LOCALIZER" in _words(dataset, "ImageType"):
        raise Skip("a localizer")
    colours = dataset.get("PhotometricInterpretation") or "MONOCHROME2"
    if dataset.get("SamplesPerPixel", 1) != 1 or not colours.startswith("MONOCHROME"):
        raise Skip("a colour image")
    return uid.UID(kind)


def _words(dataset: Dataset, keyword: str) -> set[str]:
    value = dataset.get(keyword) or ()
    return {value} if isinstance(value, str) else set(value)


def _phases(dataset: Dataset, frames: int) -> frozenset[int]:
    """A file with nothing else is skipped."""
    types = [in_groups(dataset, own, "MRImageFrameTypeSequence") for own in frame_groups(dataset)]
    phases = frozenset(number for number, part in enumerate(types or [dataset]) if _is_phase(part))
    if len(phases) == (frames if types else 1):
        raise Skip("a phase image, whose values wrap")
    return phases


def _is_phase(part: Dataset) -> bool:
    creator, component = (part[t].value if t in part else None for t in (GE_CREATOR, GE_COMPONENT))
    if creator == "GEMS_PARM_01" and component in (1, b"\1\0"):
        return True
    words = _words(part, "ImageType") | _words(part, "FrameType")
    return bool(words & PHASE_WORDS) or part.get("ComplexImageComponent") in ("PHASE", "MIXED")


def _overlays(dataset: Dataset, used: range) -> tuple[tuple[int, int], ...]:
    groups = [group for group in OVERLAY_GROUPS if group << 16 | OVERLAY_BIT in dataset]
    bits = {g: dataset[g, OVERLAY_BIT].value for g in groups if (g, OVERLAY_DATA) not in dataset}
    unused = set(range(dataset.BitsAllocated)) - set(used)
    return tuple((group, bit) for group, bit in bits.items() if bit in unused)


def _check_hu(parts: Sequence[Dataset], unspecified_is_hu: bool) -> None:
    for part in parts:
        table = part.get("ModalityLUTSequence")
        unit = (
            (table[0].get("ModalityLUTType") if table else part.get("RescaleType")) or "HU"
        ).upper()
        if unit == "US" and not unspecified_is_hu:
            raise Skip(
                "derived CT whose values are not HU by its header; add --unit HU if they are"
            )
        if not unit.startswith(("HU", "HOUNS", "US")):
            raise Skip("CT whose values are not HU, such as a perfusion or material map")


def _rescale(part: Dataset, modality: str) -> tuple[float, float]:
    slope, intercept = part.get("RescaleSlope"), part.get("RescaleIntercept")
    valid = slope and intercept not in (None, "") and math.isfinite(slope + intercept)
    if modality == "CT" and not valid:
        raise ValueError("without a valid RescaleSlope and RescaleIntercept its HU are unknown")
    return (float(slope), float(intercept)) if valid else (1, 0)


def _padding(dataset: Dataset) -> tuple[int, int] | None:
    value = dataset.get("PixelPaddingValue")
    if value is None:
        return None
    limit = dataset.get("PixelPaddingRangeLimit")
    ends = np.array([value, value if limit is None else limit])
    # Scanners often store a negative padding value under the unsigned VR.
    low, high = sorted(ends.astype(np.int16 if dataset.PixelRepresentation else np.uint16).tolist())
    return low, high


def _along_normal(position: Sequence[Any], axes: Sequence[Any]) -> float:
    """In mm. With a tilted gantry, the planes' normal is not the table's axis."""
    if not position or not axes:
        return 0.0
    (x, y, z), (a, b, c, d, e, f) = map(float, position), map(float, axes)
    return x * (b * f - c * e) + y * (c * d - a * f) + z * (a * e - b * d)


def _is_ours(dataset: Dataset) -> bool:
    equipment = dataset.get("ContributingEquipmentSequence") or ()
    ours = [item for item in equipment if item.get("Manufacturer") == PRODUCT]
    return any(
        item.get("ContributionDescription", "Denoised").startswith("Denoised") for item in ours
    )
