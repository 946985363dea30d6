"""Noisy pictures whose clean form is known, and DICOM series of them."""

import numpy as np
import pydicom
from pydicom import Dataset, FileMetaDataset, uid

SIDE = 64


def disc(radius=24, centre=(32, 32), side=SIDE):
    rows, columns = np.indices((side, side))
    return np.hypot(rows - centre[0], columns - centre[1]) < radius


def scene(low, high):
    """A large disc that holds a bright and a dark one."""
    shape = 0.5 * disc() + 0.5 * disc(8, (26, 24)) - 0.25 * disc(7, (40, 40))
    return low + (high - low) * shape


def noisy(clean, sigma, dtype, planes=None, seed=0):
    shape = clean.shape if planes is None else (planes, *clean.shape)
    values = np.rint(clean + np.random.default_rng(seed).normal(0, sigma, shape))
    return values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def grey8(planes=None):
    """A clean picture, and a noisy one of 8 bits."""
    clean = scene(50, 200)
    return clean, noisy(clean, 15, np.uint8, planes)


def grey16(planes=None):
    """A clean picture, and a noisy one that fits 12 bits."""
    clean = scene(600, 3000)
    return clean, noisy(clean, 150, np.uint16, planes)


def hounsfield(planes=None):
    """Clean HU of fat and soft tissue, and noisy ones."""
    clean = scene(-100, 200)
    return clean, noisy(clean, 25, np.int16, planes)


def error(pixels, clean):
    """The RMS error of each plane."""
    return np.sqrt(((np.asarray(pixels, float) - clean) ** 2).mean(axis=(-2, -1)))


def assert_denoised(after, before, clean):
    """Every plane has lost at least a fifth of its noise."""
    assert np.shape(after) == np.shape(before)
    left = np.round(error(after, clean) / error(before, clean), 2)
    assert np.all(left < 0.8), f"share of the noise left in each plane: {left}"


def item(**attributes):
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def series(planes, modality="CT", **attributes):
    """One dataset for each plane of 16-bit stored values. An attribute of None is left out."""
    own = {
        "CT": {
            "SOPClassUID": uid.CTImageStorage,
            "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
            "RescaleSlope": 1,
            "RescaleIntercept": 0,
        },
        "MR": {"SOPClassUID": uid.MRImageStorage, "ImageType": ["ORIGINAL", "PRIMARY", "OTHER"]},
    }[modality]
    shared = {
        "Modality": modality,
        "PatientName": "Phantom",
        "PatientID": "PHANTOM",
        "StudyID": "1",
        "StudyDate": "20200101",
        "StudyTime": "120000",
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
        "SeriesNumber": 1,
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [1, 1],
        "SliceThickness": 1,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "Rows": planes.shape[-2],
        "Columns": planes.shape[-1],
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": int(planes.dtype.kind == "i"),
    }
    kept = {name: value for name, value in (shared | own | attributes).items() if value is not None}
    datasets = []
    for index, plane in enumerate(planes):
        dataset = item(**kept, SOPInstanceUID=uid.generate_uid(), InstanceNumber=index + 1)
        dataset.ImagePositionPatient = [0, 0, index]
        dataset.add_new("PixelData", "OW", plane.tobytes())
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        datasets.append(dataset)
    return datasets


def enhanced_mr(frames, components):
    """One file, whose frames are each a MAGNITUDE or a PHASE."""
    image_type = ["ORIGINAL", "PRIMARY", "T2_STAR", "NONE"]
    (dataset,) = series(
        frames[None],
        "MR",
        SOPClassUID=uid.EnhancedMRImageStorage,
        ImageType=image_type,
        NumberOfFrames=len(frames),
        ComplexImageComponent="MIXED" if len(set(components)) > 1 else components[0],
    )
    dataset.SharedFunctionalGroupsSequence = [
        item(PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])])
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, index // 2])],
            MRImageFrameTypeSequence=[item(FrameType=image_type, ComplexImageComponent=component)],
        )
        for index, component in enumerate(components)
    ]
    del dataset.ImagePositionPatient, dataset.ImageOrientationPatient
    return dataset


def save(datasets, folder, prefix="slice"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(datasets):
        dataset.save_as(folder / f"{prefix}{index}.dcm", enforce_file_format=True)
    return folder


def load(folder):
    """The DICOM images under a folder, whatever their names, by instance number."""
    files = [f for f in sorted(folder.rglob("*")) if f.is_file() and pydicom.misc.is_dicom(f)]
    images = [dataset for dataset in map(pydicom.dcmread, files) if "PixelData" in dataset]
    return sorted(images, key=lambda dataset: dataset.InstanceNumber)


def values(folder):
    """The pixels of `load`, after their rescale or Modality LUT."""
    return np.array([pydicom.pixels.apply_modality_lut(d.pixel_array, d) for d in load(folder)])


def words(dataset):
    """The 16-bit words of a slice, with the bits that are not part of its pixels."""
    return np.frombuffer(dataset.PixelData, "<u2").reshape(dataset.Rows, dataset.Columns)
