"""Writing denoised slices as a derived CT series (DICOM PS3.3, C.7.6.1 and C.12.4)."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset, uid

from toolkit import __version__
from toolkit.images.dicom import Slice

PRODUCT = "denoise-toolkit"
SERIES_NUMBER_OFFSET = 1000
LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)
# These describe the source's pixels, their encoding or its identity, and would now be false.
STALE = (
    "SmallestImagePixelValue",
    "LargestImagePixelValue",
    "SmallestPixelValueInSeries",
    "LargestPixelValueInSeries",
    "HistogramSequence",
    "IconImageSequence",
    "DigitalSignaturesSequence",
    "MACParametersSequence",
    "ExtendedOffsetTable",
    "ExtendedOffsetTableLengths",
    "EncapsulatedPixelDataValueTotalLength",
    "InstanceCreatorUID",
    "DataSetTrailingPadding",
)


def is_ours(dataset: Dataset) -> bool:
    """Tell whether this toolkit wrote, or helped to derive, the image."""
    equipment = dataset.get("ContributingEquipmentSequence") or ()
    return any(item.get("Manufacturer") == PRODUCT for item in equipment)


def to_stored(source: Slice, change_hu: NDArray[np.float32]) -> NDArray[Any]:
    """Add a change to a slice's stored values, so that nothing wraps and padding stays padding."""
    bits = source.dataset.BitsStored
    lowest = -(2 ** (bits - 1)) if source.dataset.PixelRepresentation else 0
    stored = (source.stored + np.rint(change_hu / source.slope)).clip(lowest, lowest + 2**bits - 1)
    if source.padding is not None:
        low, high = source.padding
        nearest_real = np.where(source.stored > high, high + 1, low - 1)
        stored = np.where(source.is_padding(stored), nearest_real, stored)
        stored = np.where(source.is_padding(source.stored), source.stored, stored)
    return np.asarray(stored, source.stored.dtype)


class DerivedSeries:
    """A new series; `derivation` says what made it."""

    def __init__(self, derivation: str) -> None:
        self.uid = uid.generate_uid(prefix=None)
        self.created = datetime.now().astimezone()
        # The file's character set may hold nothing beyond ASCII.
        self.derivation = derivation.encode("ascii", "replace").decode()

    def write(self, source: Slice, change_hu: NDArray[np.float32], path: Path) -> None:
        """Save `source` plus `change_hu` at `path`. This uses up `source`."""
        dataset = source.dataset
        syntax = dataset.file_meta.TransferSyntaxUID
        if syntax in LOSSY:
            dataset.LossyImageCompression = "01"
        if syntax.is_compressed:
            syntax = uid.ExplicitVRLittleEndian
        stored = to_stored(source, change_hu)
        pixel_type = stored.dtype.newbyteorder("<" if syntax.is_little_endian else ">")
        del dataset.PixelData
        _drop_stale(dataset)
        dataset.add_new("PixelData", "OW", stored.astype(pixel_type).tobytes())
        self._record_derivation(dataset)
        self._renew_identity(dataset)
        dataset.preamble = bytes(128)
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.save_as(path, enforce_file_format=True, overwrite=False)

    def _record_derivation(self, dataset: Dataset) -> None:
        image_type = dataset.get("ImageType") or ()
        details = [] if isinstance(image_type, str) else list(image_type)[2:]
        dataset.ImageType = ["DERIVED", "SECONDARY", *(details or ["AXIAL"])]
        earlier = dataset.get("DerivationDescription")
        dataset.DerivationDescription = "; ".join(filter(None, [earlier, self.derivation]))[-1024:]
        # DICOM has no code for denoising; this is the nearest.
        _append(dataset, "DerivationCodeSequence", _code("113087", "Smoothing"))
        dataset.SourceImageSequence = [
            _item(
                ReferencedSOPClassUID=uid.CTImageStorage,
                ReferencedSOPInstanceUID=dataset.SOPInstanceUID,
                SpatialLocationsPreserved="YES",
                PurposeOfReferenceCodeSequence=[
                    _code("121322", "Source image for image processing operation")
                ],
            )
        ]
        equipment = _item(
            Manufacturer=PRODUCT,
            SoftwareVersions=__version__,
            PurposeOfReferenceCodeSequence=[_code("109102", "Processing Equipment")],
        )
        _append(dataset, "ContributingEquipmentSequence", equipment)

    def _renew_identity(self, dataset: Dataset) -> None:
        dataset.SOPClassUID = uid.CTImageStorage
        dataset.SOPInstanceUID = uid.generate_uid(prefix=None)
        dataset.SeriesInstanceUID = self.uid
        number = int(dataset.get("SeriesNumber") or 0)
        dataset.SeriesNumber = (number + SERIES_NUMBER_OFFSET) % 2**31
        description = f"Denoised {dataset.get('SeriesDescription') or ''}"
        dataset.SeriesDescription = description[:64].strip()
        created = self.created
        offset = dataset.get("TimezoneOffsetFromUTC") or ""
        if re.fullmatch(r"[+-][01]\d[0-5]\d", offset):
            created = created.astimezone(datetime.strptime(offset, "%z").tzinfo)
        for event in ("InstanceCreation", "Series", "Content"):
            setattr(dataset, f"{event}Date", created.strftime("%Y%m%d"))
            setattr(dataset, f"{event}Time", created.strftime("%H%M%S"))


def _drop_stale(dataset: Dataset) -> None:
    for keyword in STALE:
        dataset.pop(keyword, None)
    for raw in list(dataset.elements()):
        # Vendors keep thumbnails in private sequences.
        items = dataset[raw.tag].value if raw.tag.is_private and raw.VR == "SQ" else ()
        if any("PixelData" in item for item in items):
            del dataset[raw.tag]


def _append(dataset: Dataset, keyword: str, item: Dataset) -> None:
    setattr(dataset, keyword, [*(dataset.get(keyword) or ()), item])


def _item(**elements: object) -> Dataset:
    item = Dataset()
    for keyword, value in elements.items():
        setattr(item, keyword, value)
    return item


def _code(value: str, meaning: str) -> Dataset:
    return _item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)
