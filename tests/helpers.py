import subprocess
import sys

import numpy as np
import pytest
import torch
from pydicom import Dataset, FileMetaDataset, uid

from toolkit import runtimes
from toolkit.models import resolve
from toolkit.networks.contract import Contract, describe
from toolkit.networks.loading import checkpoint
from toolkit.networks.waveletdfds import WaveletDFDSNet
from toolkit.runtimes.torch import Eager

TINY = {"nc": 1, "nt": 2, "width": 8, "heads": 2}
SERIES_UID = uid.generate_uid()


def tiny_network(seed=0, **arguments):
    """Random weights, with norms and position tables moved off their neutral start."""
    torch.manual_seed(seed)
    network = WaveletDFDSNet(**TINY | arguments)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            spread = 1.0 if "position" in name else 0.3 if "norm" in name else 0.04
            parameter.add_(spread * torch.randn_like(parameter))
    return network.eval()


def contract(network, **arguments):
    scaling = {"range": (-1024, 3071), "normalize": (0, 400)}
    spec = describe(network, "waveletdfds", arguments=TINY | arguments, **scaling)
    return Contract(network, spec).eval()


def save_checkpoint(path, network, **arguments):
    checkpoint.save(network, contract(network, **arguments).spec, path)
    return path


def needs(*precisions):
    """Skip a test on a CPU that lacks this arithmetic."""
    missing = set(precisions) - runtimes.backend("openvino").precisions("cpu")
    return pytest.mark.skipif(bool(missing), reason=f"this CPU has no {missing}")


def assert_within(output, expected, rms):
    """The budget, written out: RMS, ten times that at any pixel, and a quarter as bias."""
    error = output.astype(float) - expected
    assert np.sqrt(np.mean(error**2)) <= rms
    assert np.abs(error).max() <= 10 * rms and abs(error.mean()) <= rms / 4


def reference(model, batch):
    return Eager(resolve(model).module).run(batch)


def max_error(a, b):
    assert a.shape == b.shape
    return np.abs(a - b).max()


def cli(*arguments, cwd=None):
    command = [sys.executable, "-m", "toolkit", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_ct(path, stored, z=0.0, **elements):
    """Save a minimal CT slice. An element given as None is left out."""
    signed = stored.dtype.kind == "i"
    dataset = Dataset()
    padding = {k: elements.pop(k) for k in list(elements) if k.startswith("PixelPadding")}
    defaults = {
        "SOPClassUID": uid.CTImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": SERIES_UID,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImagePositionPatient": [0, 0, z],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "Rows": stored.shape[0],
        "Columns": stored.shape[1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": elements.get("BitsStored", 16) - 1,
        "PixelRepresentation": int(signed),
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
    }
    for keyword, value in (defaults | elements).items():
        if value is not None:
            setattr(dataset, keyword, value)
    for keyword, value in padding.items():
        dataset.add_new(keyword, "SS" if value < 0 else "US", value)
    dataset.add_new("PixelData", "OW", stored.astype("<i2" if signed else "<u2").tobytes())
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
