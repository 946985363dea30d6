"""These read TOOLKIT_DATA, and skip without it."""

import shutil
import subprocess

import numpy as np
import pydicom
import pytest

import toolkit
from helpers import assert_within, cli, needs

GEOMETRY = (
    "StudyInstanceUID",
    "FrameOfReferenceUID",
    "ImagePositionPatient",
    "ImageOrientationPatient",
    "PixelSpacing",
    "SliceThickness",
    "InstanceNumber",
    "Rows",
    "Columns",
)


def objections(tool, *files):
    if shutil.which(tool) is None:
        pytest.skip(f"{tool} is not installed; Debian has it in dicom3tools")
    done = subprocess.run(
        [tool, *files], capture_output=True, text=True, errors="replace", check=False
    )
    return {line for line in done.stderr.splitlines() if line.startswith(("Error", "Warning"))}


def test_ct_dfds_lifts_the_test_patient_to_34_db(data):
    before, after = toolkit.evaluate("ct-dfds", data / "ct_pairs/L192.npz")
    assert round(before.scores.psnr_db, 2) == 29.24
    assert after.scores.psnr_db >= 34.0
    assert after.scores.ssim > before.scores.ssim


@needs("int8")
def test_int8_keeps_the_default_budget_on_real_scans_that_it_was_not_calibrated_on(data):
    with np.load(data / "ct_pairs/L192.npz") as pairs:
        slices = [*pairs["low"][::5]]
    for name in ("cptac_pda_lung_bases", "ge_head_tilted"):
        slices.append(toolkit.read(data / "ct_series" / name).pixels[2, 0])
    exact, reduced = toolkit.load(), toolkit.load(precision="int8")
    assert len(reduced.prepare(512, 512).reduction.layers) > 15
    for image in slices:
        assert_within(reduced(image), exact(image), 1)


def test_a_real_series_becomes_a_valid_derived_series(data, tmp_path):
    source, output = data / "ct_series/L109_quarter_dose", tmp_path / "out"
    done = cli("denoise", source, "-o", output)
    assert done.returncode == 0, done.stderr
    before, after = toolkit.read(source), toolkit.read(output)
    assert [file.name for file in after.files] == [file.name for file in before.files]
    change = (after.pixels - before.pixels)[np.abs(before.pixels) < 300]
    assert abs(change.mean()) < 1 and 5 < change.std() < 40
    old, new = ([pydicom.dcmread(file) for file in image.files] for image in (before, after))
    assert len({dataset.SOPInstanceUID for dataset in old + new}) == 48
    assert len({dataset.SeriesInstanceUID for dataset in old + new}) == 2
    for a, b in zip(old, new, strict=True):
        assert [a[keyword] for keyword in GEOMETRY] == [b[keyword] for keyword in GEOMETRY]
        assert objections("dciodvfy", b.filename) <= objections("dciodvfy", a.filename)
    together = objections("dcentvfy", *before.files, *after.files)
    assert together <= objections("dcentvfy", *before.files)


@pytest.mark.filterwarnings("ignore::toolkit.ToolkitWarning")
@pytest.mark.parametrize(
    "name",
    [
        "ct_series/L109_quarter_dose",
        "ct_series/cptac_pda_lung_bases",
        "ct_series/ge_head_tilted",
        "ct_slices",
        "formats/ct_transfer_syntaxes",
        "formats/mixed_folder",
        "formats/derived",
    ],
)
def test_an_identity_model_returns_identical_pixels_in_valid_files(data, tmp_path, identity, name):
    done = toolkit.denoise(data / name, tmp_path / "out", **identity)
    written = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert len(written) == done.slices > 0
    for path in written:
        source = data / name / path.relative_to(tmp_path / "out")
        assert (toolkit.read(path).pixels == toolkit.read(source).pixels).all()
        # dciodvfy cannot inflate.
        if "deflated" not in path.name:
            assert objections("dciodvfy", path) <= objections("dciodvfy", source), path.name


def test_per_slice_rescale_and_a_missing_preamble_give_the_right_hu(data):
    folder = data / "formats/derived"
    with np.load(folder / "expected_hu.npz") as arrays:
        expected = arrays["hu"]
    assert (toolkit.read(folder / "no_preamble_0").pixels[0, 0] == expected[0]).all()
    assert (toolkit.read(folder / "ct_per_slice_rescale").pixels[:, 0] == expected).all()
