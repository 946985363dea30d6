"""Gives the same jobs to toolkit and to other tools: python other_tools.py CT_SLICE.dcm

It needs monai, polygraphy, ldct-benchmark and spandrel. Nothing is downloaded: weights are random.
MONAI 1.6 does not import beside torch 2.16, so run it with torch 2.13.
"""

# ruff: noqa: E402
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import Mock, patch

import toolkit  # This turns the runtimes' telemetry off.

# Imported but not used here: a logger that reports to a server, and what needs torchvision.
UNUSED = ["torchvision" + part for part in ("", ".models", ".transforms", ".transforms.functional")]
UNUSED += ["wandb", "torchvision.ops", "torchmetrics.functional.image"]
sys.modules.update(dict.fromkeys(UNUSED, Mock()))

import numpy as np
import onnxruntime
import openvino
import pydicom
import torch
from ldctbench.hub import utils as ldct
from ldctbench.methods.redcnn.network import Model as RedCnn
from monai.bundle import onnx_export
from monai.networks import convert_to_onnx
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.common import TensorMetadata
from polygraphy.comparator import Comparator, DataLoader
from spandrel.architectures.SwinIR import SwinIR

for name in UNUSED:
    del sys.modules[name]

ROUNDS = 7
AXES = {0: "n", 2: "h", 3: "w"}


def largest_error(path, network, x):
    session = onnxruntime.InferenceSession(path)
    (output,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    return float(np.abs(output - network(x).numpy()).max())


def speed(scan, folder):
    """Milliseconds for RED-CNN on one slice, taking turns."""
    network = RedCnn(None).eval()
    hu = toolkit.read(scan).pixels
    x = (torch.from_numpy(hu) + 542.55) / 502.19
    plain, monai = str(folder / "plain.onnx"), str(folder / "monai.onnx")
    torch.onnx.export(network, (x,), plain, input_names=["x"], external_data=False)
    convert_to_onnx(network, [x], ["x"], filename=monai)
    torch.save(network.state_dict(), folder / "redcnn.pt")
    own = {"weights": folder / "redcnn.pt", "layout": "ldct-benchmark"}
    sessions = [onnxruntime.InferenceSession(path) for path in (plain, monai)]
    compiled = [
        openvino.Core().compile_model(plain, "CPU", {"INFERENCE_PRECISION_HINT": precision})
        for precision in ("f32", "bf16")
    ]
    feed = {"x": x.numpy()}
    with OnnxrtRunner(SessionFromOnnx(plain)) as runner, toolkit.load("redcnn", **own) as denoise:
        jobs = {
            "torch.onnx.export, ONNX Runtime": lambda: sessions[0].run(None, feed),
            "torch.onnx.export, OpenVINO": lambda: compiled[0](feed),
            "torch.onnx.export, OpenVINO bf16": lambda: compiled[1](feed),
            "MONAI, ONNX Runtime": lambda: sessions[1].run(None, feed),
            "Polygraphy, ONNX Runtime": lambda: runner.infer(feed),
            "ldct-benchmark": lambda: ldct.denoise_numpy(hu[0] + 1024, network),
            "toolkit": lambda: denoise(hu),
        }
        times = {name: [] for name in jobs}
        for name in [*jobs] * (ROUNDS + 1):
            time.sleep(0.3)  # The last runtime's threads may still spin.
            start = time.perf_counter()
            jobs[name]()
            times[name].append((time.perf_counter() - start) * 1000)
    return {name: round(statistics.median(each[1:])) for name, each in times.items()}


def other_sizes(folder):
    """SwinIR, exported for any size: the largest errors at 64x64 and at 96x128, or the refusal."""
    shape = {"in_chans": 1, "img_size": 64, "window_size": 8, "embed_dim": 12}
    network = SwinIR(depths=[2], num_heads=[2], **shape).eval()
    x, other = torch.rand(2, 1, 64, 64), torch.rand(3, 1, 96, 128)
    free = dict.fromkeys(AXES, torch.export.Dim.AUTO)
    exports = {
        "torch.onnx.export": lambda to: torch.onnx.export(
            network, (x,), to, dynamic_shapes=(free,)
        ),
        "torch.onnx.export, dynamo=False": lambda to: torch.onnx.export(
            network, (x,), to, input_names=["x"], dynamic_axes={"x": AXES}, dynamo=False
        ),
        "MONAI, verify=True": lambda to: convert_to_onnx(
            network, [x], ["x"], dynamic_axes={"x": AXES}, filename=to, verify=True, device="cpu"
        ),
        "toolkit": lambda to: toolkit.export_model(network, to, range=(0, 1), clamp=(-9, 9)),
    }
    found = {}
    for i, (name, export) in enumerate(exports.items()):
        try:
            export(str(file := folder / f"{i}.onnx"))
        except Exception as error:
            found[name] = f"refused: {str(error.__cause__ or error)[:400]}"
        else:
            found[name] = [largest_error(file, network, each) for each in (x, other)]
    inputs = DataLoader(input_metadata=TensorMetadata().add("x", np.float32, other.shape))
    runners = [OnnxrtRunner(SessionFromOnnx(str(folder / "1.onnx")))]
    found["Polygraphy validates the second"] = bool(
        Comparator.validate(Comparator.run(runners, inputs))
    )
    return found


def prefixed_keys(folder):
    """A checkpoint saved from DataParallel: the largest error of the exported file."""
    network, x = torch.nn.Conv2d(1, 1, 3, padding=1), torch.rand(1, 1, 64, 64)
    weights, config = folder / "parallel.pt", folder / "config.json"
    torch.save(torch.nn.DataParallel(network).state_dict(), weights)
    shape = {"in_channels": 1, "out_channels": 1, "kernel_size": 3, "padding": 1}
    config.write_text(json.dumps({"net": {"_target_": "torch.nn.Conv2d", **shape}}))
    files = {"filepath": folder / "m.onnx", "ckpt_file": weights, "config_file": config}
    onnx_export("net", input_shape=x.shape, **{key: str(file) for key, file in files.items()})
    fresh = torch.nn.Conv2d(**shape)
    toolkit.export_model(fresh, folder / "t.onnx", weights=weights, range=(0, 1), clamp=(-9, 9))
    files = {"MONAI": folder / "m.onnx", "toolkit": folder / "t.onnx"}
    return {k: largest_error(file, network, x) for k, file in files.items()}


def identity(scan, folder):
    """A model that changes nothing, on DICOM."""
    with patch.object(ldct, "load_model", return_value=torch.nn.Identity()):
        ldct.denoise_dicom(str(scan), str(folder / "ldct-benchmark"), "redcnn")
    options = {"model": torch.nn.Identity(), "range": (-1024, 3071), "runtime": "torch"}
    toolkit.denoise(scan, f"{folder}/toolkit/", **options)
    before, found = pydicom.dcmread(scan), {}
    for name in ("ldct-benchmark", "toolkit"):
        after = pydicom.dcmread(next((folder / name).iterdir()))
        found[name] = {
            "mean change, HU": float(np.mean(after.pixel_array.astype(int) - before.pixel_array)),
            "new UID": after.SOPInstanceUID != before.SOPInstanceUID,
            "image type": after.ImageType[0],
        }
    return found


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        scan, folder = Path(sys.argv[1]), Path(scratch)
        results = {
            "other sizes": other_sizes(folder),
            "prefixed keys": prefixed_keys(folder),
            "identity": identity(scan, folder),
            "speed": speed(scan, folder),
        }
    print(json.dumps(results, indent=2))
