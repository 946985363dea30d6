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


def test_the_ct_models_lift_the_test_patient_as_their_cards_say(data):
    rows = toolkit.evaluate(["ct-dfds", "ct-fast"], data / "ct_pairs/L192.npz")
    assert [round(row.scores.psnr_db, 2) for row in rows] == [29.24, 34.30, 34.15]
    assert all(row.scores.ssim > 0.91 for row in rows[1:])


def test_general_beats_bm3d_on_a_picture_that_it_has_not_seen(data, tmp_path):
    pytest.importorskip("bm3d")
    cells = toolkit.read(next((data / "microscopy/human_ht29").glob("*d0.tif"))).pixels
    np.save(tmp_path / "cells.npy", cells[0, 0, :128, :128] / 255)
    told = {"range": (0, 1), "arguments": {"sigma": 25 / 255}}
    assert toolkit.evaluate(["bm3d", "general"], tmp_path, sigma=25, **told)[2].lead_db.mean > 0.5


@needs("int8")
def test_int8_keeps_the_default_budget_on_real_scans_that_it_was_not_calibrated_on(data):
    with np.load(data / "ct_pairs/L192.npz") as pairs:
        slices = [*pairs["low"][::5]]
    for name in ("cptac_pda_lung_bases", "ge_head_tilted"):
        slices.append(toolkit.read(data / "ct_series" / name).pixels[2, 0])
    exact, reduced = toolkit.load(), toolkit.load(precision="int8")
    assert len(reduced.prepare(256, 256).reduction.layers) > 15
    for image in (each[128:384, 128:384] for each in slices):
        assert_within(reduced(image), exact(image), 1)


def test_a_real_series_becomes_a_valid_derived_series(data, tmp_path):
    source, output = data / "ct_series/L109_quarter_dose", tmp_path / "out"
    done = cli("denoise", source, "-o", output, "--model", "ct-fast")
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


CT = [
    "ct_pairs_dicom/L143/low",
    "ct_series/L109_quarter_dose",
    "ct_series/cptac_pda_lung_bases",
    "ct_series/ge_head_tilted",
    "ct_slices",
    "formats/ct_transfer_syntaxes",
    "formats/mixed_folder",
    "formats/derived",
]
OTHERS = [
    "formats/single",
    "formats/mr_per_slice_rescale",
    "formats/nifti",
    "mri",
    "microscopy",
    "xray",
]
LEFT_OUT = {
    "S1000_I10": "a localizer",
    "S4010_I10": "Secondary Capture",
    "eCT_Supplemental.dcm": "not HU",
    "expected_hu.npz": "not an image format",
}


def written_beside(source, output, done):
    """Each file is either written, or left out for the right reason."""
    files = [path for path in source.rglob("*") if path.is_file()]
    assert set(done.skipped) == {path for path in files if path.name in LEFT_OUT}
    assert all(LEFT_OUT[path.name] in reason for path, reason in done.skipped.items())
    return [(path, output / path.relative_to(source)) for path in files if path not in done.skipped]


def is_private_value(element):
    return element.is_private and element.VR != "SQ" and element.tag.element != 0


def assert_no_new_objection(source, output):
    # dciodvfy cannot inflate.
    if pydicom.misc.is_dicom(output) and "deflated" not in source.name:
        assert objections("dciodvfy", output) <= objections("dciodvfy", source), source.name


@pytest.fixture
def sample(data, tmp_path):
    """The files of every transfer syntax are one instance, so each is given its own job."""

    def jobs(name):
        if "syntaxes" not in name:
            return [(data / name, tmp_path / "out")]
        for file in (data / name).iterdir():
            (tmp_path / file.stem).mkdir()
            shutil.copy(file, tmp_path / file.stem)
        return [(folder, folder.with_suffix(".out")) for folder in list(tmp_path.iterdir())]

    return jobs


def denoised(jobs, **options):
    for source, output in jobs:
        yield from written_beside(source, output, toolkit.denoise(source, output, **options))


@pytest.mark.filterwarnings("ignore::toolkit.ToolkitWarning")
@pytest.mark.parametrize("name", CT + OTHERS)
def test_an_identity_model_returns_identical_pixels_in_valid_files(
    sample, identity, unitless, name
):
    options = identity | {"unit": "HU", "rescale": (1, 0)} if name in CT else unitless("Identity")
    for source, output in denoised(sample(name), **options):
        assert np.array_equal(toolkit.read(output).pixels, toolkit.read(source).pixels)
        assert_no_new_objection(source, output)
        if pydicom.misc.is_dicom(output):
            a, b = (pydicom.dcmread(path, force=True) for path in (source, output))
            assert [a.get(key) for key in GEOMETRY] == [b.get(key) for key in GEOMETRY]
            private = [[each for each in d if is_private_value(each)] for d in (a, b)]
            assert private[0] == private[1]
            syntax = a.file_meta.get("TransferSyntaxUID")
            if syntax and pydicom.pixels.get_decoder(syntax).is_available:
                assert np.array_equal(a.pixel_array, b.pixel_array)


def test_every_transfer_syntax_gives_the_pixels_of_the_uncompressed_file(data):
    folder = data / "formats/ct_transfer_syntaxes"
    plain = pydicom.dcmread(folder / "ct_implicit_le.dcm")
    expected = pydicom.pixels.apply_modality_lut(plain.pixel_array, plain)
    errors = {
        path.name: np.abs(toolkit.read(path).pixels[0, 0] - expected).max()
        for path in folder.iterdir()
    }
    assert errors.pop("ct_jpegls_near_lossless.dcm") == 1
    assert list(errors.values()) == [0] * 8


@pytest.mark.filterwarnings("ignore::toolkit.ToolkitWarning")
@pytest.mark.parametrize("name", ["ct_slices", "formats/ct_transfer_syntaxes", "formats/single"])
def test_a_real_model_keeps_padding_and_wraps_nothing(sample, name):
    model = "ct-fast" if name in CT else "general"
    for source, output in denoised(sample(name), model=model, runtime="torch"):
        before, after = toolkit.read(source).pixels, toolkit.read(output).pixels
        assert np.array_equal(before[before < -1400], after[before < -1400])
        assert 0 < np.abs(after - before).max() < 400
        assert_no_new_objection(source, output)


def test_enhanced_ct_in_hu_gains_no_objection(data, tmp_path, identity):
    dataset = pydicom.dcmread(data / "formats/single/eCT_Supplemental.dcm")
    (shared,) = dataset.SharedFunctionalGroupsSequence
    shared.PixelValueTransformationSequence[0].RescaleType = "HU"
    dataset.save_as(tmp_path / "in.dcm")
    toolkit.denoise(tmp_path / "in.dcm", tmp_path / "out.dcm", **identity)
    assert_no_new_objection(tmp_path / "in.dcm", tmp_path / "out.dcm")


def test_enhanced_mr_keeps_its_pulse_sequence_on_record(data, tmp_path, unitless):
    source = data / "formats/single/emri_small.dcm"
    toolkit.denoise(source, tmp_path / "out.dcm", **unitless("Identity"))
    (record,) = pydicom.dcmread(tmp_path / "out.dcm").OriginalAttributesSequence
    assert record.ModifiedAttributesSequence[0].EchoPulseSequence == "GRADIENT"


def test_every_encoding_of_three_slices_gives_the_right_hu(data):
    folder = data / "formats/derived"
    with np.load(folder / "expected_hu.npz") as arrays:
        expected = arrays["hu"]
    assert (toolkit.read(folder / "no_preamble_0").pixels[0, 0] == expected[0]).all()
    shifted = {"unit": "HU", "rescale": (1, -1024)}
    for name, units in [
        ("ct_per_slice_rescale", {}),
        ("ct_scl_slope.nii.gz", {}),
        ("stack_hu_plus_1024.tif", shifted),
        ("png_hu_plus_1024", shifted),
    ]:
        assert np.array_equal(toolkit.read(folder / name, **units).pixels[:, 0], expected), name
