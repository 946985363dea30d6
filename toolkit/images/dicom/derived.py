"""What makes an image part of a derived series (DICOM PS3.3, C.7.6.1, C.7.6.16.2.6 and C.12.4)."""

import re
from contextlib import suppress
from datetime import date, datetime
from itertools import chain
from typing import Any

from pydicom import Dataset, uid
from pydicom.valuerep import DA, TM

from toolkit import __version__
from toolkit.images.dicom import elements
from toolkit.images.dicom.header import Header, frame_groups
from toolkit.images.stack import PRODUCT, Derivation

SERIES_NUMBER_OFFSET = 1000
LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)
THIRD_IMAGE_TYPE = {"CT": ["AXIAL"], "MR": ["OTHER"]}
FRAME_TYPES = ("CTImageFrameTypeSequence", "MRImageFrameTypeSequence")
# dciodvfy allows these only in an enhanced MR image that is ORIGINAL.
ORIGINAL_ONLY = (
    *("PulseSequenceName", "MRAcquisitionType", "EchoPulseSequence", "MultipleSpinEcho"),
    *("MultiPlanarExcitation", "PhaseContrast", "VelocityEncodingAcquisitionSequence"),
    *("TimeOfFlightContrast", "SteadyStatePulseSequence", "EchoPlanarPulseSequence"),
    *("SaturationRecovery", "SpectrallySelectedSuppression", "OversamplingPhase"),
    *("GeometryOfKSpaceTraversal", "RectilinearPhaseEncodeReordering", "CoverageOfKSpace"),
    *("SegmentedKSpaceTraversal", "NumberOfKSpaceTrajectories"),
    *("BulkMotionCompensationTechnique", "BulkMotionSignalSource"),
)
# All that `renew` reads of an image that is not enhanced.
READ_TAGS = elements.tags(
    *("SpecificCharacterSet", "ImageType", "TimezoneOffsetFromUTC", "SeriesDescription"),
    *("DerivationDescription", "DerivationCodeSequence", "ContributingEquipmentSequence"),
    "SeriesNumber",
)
CONTENT_DATE, CONTENT_TIME, TIME_ZONE = elements.tags(
    "ContentDate", "ContentTime", "TimezoneOffsetFromUTC"
)
# These describe the source's pixels, their encoding or its identity, and would now be false.
STALE_TAGS = elements.tags(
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


class Identity:
    """Of one new series."""

    def __init__(self, derivation: Derivation) -> None:
        self.uid = uid.generate_uid(prefix=None)
        self.created = datetime.now().astimezone().replace(microsecond=0)
        self.label = derivation.label
        # The file's character set may hold nothing beyond ASCII.
        self.text = derivation.text.encode("ascii", "replace").decode()[:1024]
        self._first_content: datetime | None = None

    def content(self, found: dict[int, Any]) -> dict[int, tuple[str, str]]:
        """A new content date and time, as long after the first image's as the source's was.

        Readers of dynamic series take the order and the timing from them.
        """
        day, time, zone = (
            "".join(elements.ascii_values(found.get(tag)))
            for tag in (CONTENT_DATE, CONTENT_TIME, TIME_ZONE)
        )
        moment = self._now(zone)
        with suppress(ValueError, TypeError, OverflowError):  # It has none that can be read.
            own = datetime.combine(DA(day) or date.min, TM(time.replace(":", "")))
            self._first_content = self._first_content or own
            moment += own - self._first_content
        time = moment.strftime("%H%M%S.%f" if moment.microsecond else "%H%M%S")
        return {CONTENT_DATE: ("DA", moment.strftime("%Y%m%d")), CONTENT_TIME: ("TM", time)}

    def renew(self, dataset: Dataset, header: Header) -> None:
        """Change all but its own UID and its content time."""
        sop_class = header.kind.sop_class
        if header.kind.syntax in LOSSY:
            dataset.LossyImageCompression = "01"
        source = {
            "ReferencedSOPClassUID": sop_class,
            "ReferencedSOPInstanceUID": header.instance_uid,
        }
        if header.kind.enhanced:
            self._derive_frames(dataset, source, header.kind.phases)
        else:
            self._derive_image(dataset, header.kind.modality)
            dataset.SourceImageSequence = [_source_image(source)]
        self._join_series(dataset)
        dataset.SOPClassUID = sop_class

    def _derive_image(self, dataset: Dataset, modality: str) -> None:
        image_type = dataset.get("ImageType") or ()
        details = [] if isinstance(image_type, str) else list(image_type)[2:]
        dataset.ImageType = [
            "DERIVED",
            "SECONDARY",
            *(details or THIRD_IMAGE_TYPE.get(modality, [])),
        ]
        earlier = dataset.get("DerivationDescription")
        dataset.DerivationDescription = "; ".join(filter(None, [earlier, self.text]))[-1024:]
        _append(dataset, "DerivationCodeSequence", self._method())

    def _derive_frames(
        self, dataset: Dataset, source: dict[str, str], kept: frozenset[int]
    ) -> None:
        """An enhanced image stays PRIMARY, and records its derivation frame by frame."""
        dataset.ImageType = ["DERIVED", *dataset.ImageType[1:]]
        shared = dataset.get("SharedFunctionalGroupsSequence") or ()
        for groups in (*shared, *frame_groups(dataset)):
            for item in chain(*(groups.get(keyword) or () for keyword in FRAME_TYPES)):
                item.FrameType = ["DERIVED", *item.FrameType[1:]]
            groups.pop("DerivationImageSequence", None)
        method = [self._method()]
        for number, groups in enumerate(frame_groups(dataset), 1):
            frame = {"ReferencedFrameNumber": number} if len(frame_groups(dataset)) > 1 else {}
            step = _item(
                DerivationDescription=self.text,
                DerivationCodeSequence=method,
                SourceImageSequence=[_source_image(source | frame)],
            )
            if number - 1 in kept:
                step.DerivationDescription = "Copied unchanged"
            groups.DerivationImageSequence = [step]
        if frame_groups(dataset):
            series = _item(
                SeriesInstanceUID=dataset.SeriesInstanceUID, ReferencedSOPSequence=[_item(**source)]
            )
            study = dataset.get("StudyInstanceUID")
            evidence = _item(StudyInstanceUID=study, ReferencedSeriesSequence=[series])
            dataset.SourceImageEvidenceSequence = [evidence]
        if moved := [dataset[keyword] for keyword in ORIGINAL_ONLY if keyword in dataset]:
            for each in moved:
                del dataset[each.tag]
            record = _item(
                SourceOfPreviousValues=None,
                AttributeModificationDateTime=self.created.strftime("%Y%m%d%H%M%S%z"),
                ModifyingSystem=PRODUCT,
                ReasonForTheAttributeModification="CORRECT",
                ModifiedAttributesSequence=[Dataset({each.tag: each for each in moved})],
            )
            _append(dataset, "OriginalAttributesSequence", record)
        # The parts of one concatenation must agree on its new names.
        for keyword in ("ConcatenationUID", "SOPInstanceUIDOfConcatenationSource"):
            if old := dataset.get(keyword):
                setattr(dataset, keyword, uid.generate_uid("2.25.", [self.uid, old])[:43])

    def _method(self) -> Dataset:
        # DICOM has no code for denoising, or for adding noise. These are the nearest.
        denoised = self.label == "Denoised"
        return (
            _code("113087", "Smoothing") if denoised else _code("113042", "Pixel by pixel addition")
        )

    def _join_series(self, dataset: Dataset) -> None:
        equipment = _item(
            Manufacturer=PRODUCT,
            # dcm2niix would take Software Versions here for the scanner's.
            ContributionDescription=f"{self.text[:900]}; {PRODUCT} {__version__}",
            PurposeOfReferenceCodeSequence=[_code("109102", "Processing Equipment")],
        )
        _append(dataset, "ContributingEquipmentSequence", equipment)
        dataset.SeriesInstanceUID = self.uid
        number = int(dataset.get("SeriesNumber") or 0)
        dataset.SeriesNumber = (number + SERIES_NUMBER_OFFSET) % 2**31
        description = f"{self.label} {dataset.get('SeriesDescription') or ''}"
        dataset.SeriesDescription = description[:64].strip()
        created = self._now(dataset.get("TimezoneOffsetFromUTC") or "")
        for event in ("InstanceCreation", "Series"):
            setattr(dataset, f"{event}Date", created.strftime("%Y%m%d"))
            setattr(dataset, f"{event}Time", created.strftime("%H%M%S"))

    def _now(self, zone: str) -> datetime:
        if re.fullmatch(r"[+-][01]\d[0-5]\d", zone):
            return self.created.astimezone(datetime.strptime(zone, "%z").tzinfo)
        return self.created


def _source_image(reference: dict[str, Any]) -> Dataset:
    purpose = _code("121322", "Source image for image processing operation")
    return _item(
        **reference, SpatialLocationsPreserved="YES", PurposeOfReferenceCodeSequence=[purpose]
    )


def _append(dataset: Dataset, keyword: str, item: Dataset) -> None:
    setattr(dataset, keyword, [*(dataset.get(keyword) or ()), item])


def _item(**elements: object) -> Dataset:
    item = Dataset()
    for keyword, value in elements.items():
        setattr(item, keyword, value)
    return item


def _code(value: str, meaning: str) -> Dataset:
    return _item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)
