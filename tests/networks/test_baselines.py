import sys

import numpy as np
import pydicom
import pytest

import toolkit
from helpers import cli, write_ct
from toolkit import ToolkitError, UnavailableError
from toolkit.networks.baselines.classical import estimate_sigma

CLEAN = np.where(np.hypot(*np.mgrid[-20:20, -28:28]) < 13, 200, 20).astype(np.float32)
NOISY = (CLEAN + np.random.default_rng(0).normal(0, 25, CLEAN.shape)).round().astype(np.float32)


def rmse(image):
    return np.sqrt(np.mean((image - CLEAN) ** 2))


@pytest.mark.parametrize("name", ["bm3d", "ksvd"])
def test_it_removes_most_noise_on_any_scale_and_keeps_padding(name):
    assert rmse(toolkit.load(name)(NOISY)) < 0.5 * rmse(NOISY)
    in_hu = toolkit.load(name, arguments={"sigma": 25})(NOISY)
    unitless = toolkit.load(name, range=(0, 1), arguments={"sigma": 25 / 400})(NOISY / 400)
    assert rmse(in_hu) < 0.5 * rmse(NOISY) and np.abs(400 * unitless - in_hu).mean() < 0.1
    flat = np.full((16, 16), 40, np.float32)
    flat[0, 0] = -2000
    assert (toolkit.load(name)(flat) == flat).all()


def test_the_noise_is_measured_in_tissue_and_not_in_air():
    image = np.random.default_rng(0).normal(0, 0.1, (128, 256))
    image[:, 96:] = -2.5 + image[:, 96:] / 5
    assert estimate_sigma(image) == pytest.approx(0.1, rel=0.05)


def test_they_denoise_dicom_and_take_part_in_eval_and_bench(tmp_path, tiny):
    source = write_ct(tmp_path / "in.dcm", NOISY.astype(np.int16))
    done = cli(
        "denoise", source, "-o", tmp_path / "out.dcm", "--model", "bm3d", "--arg", "sigma=25"
    )
    assert "by bm3d on numpy" in done.stdout, done.stderr
    assert rmse(pydicom.dcmread(tmp_path / "out.dcm").pixel_array) < 0.5 * rmse(NOISY)
    np.savez(tmp_path / "p.npz", low=NOISY[None], full=CLEAN[None])
    rows = toolkit.evaluate([tiny, "ksvd"], tmp_path / "p.npz", arguments={"iterations": 1})
    assert rows[2].scores.psnr_db > rows[0].scores.psnr_db + 4
    (case,) = toolkit.benchmark("bm3d", res=32, runs=1, precision="auto").models[0].cases
    assert (case.runtime, case.status) == ("numpy", "ok") and case.median_ms > 0


def test_what_they_cannot_do_is_explained(tmp_path, monkeypatch):
    with pytest.raises(ToolkitError, match="loops that depend on the pixels"):
        toolkit.export_model("ksvd", tmp_path / "m.onnx")
    for options, message in [
        ({"device": "cuda"}, "only on NumPy"),
        ({"runtime": "openvino"}, "only on NumPy"),
        ({"precision": "int8"}, "no reduced precision"),
        ({"weights": "w.pth"}, "Drop --weights"),
        ({"arguments": {"sigma": -1}}, "above 0"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            toolkit.load("ksvd", **options)
    monkeypatch.setitem(sys.modules, "bm3d", None)
    with pytest.raises(UnavailableError, match=r"\.\[bm3d\]"):
        toolkit.load("bm3d")
