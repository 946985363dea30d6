"""DICOM as older scanners, other vendors and discs have it."""

from datetime import datetime

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.fileset import FileSet
from pydicom.valuerep import DA, TM

import pictures as p
import toolkit
from toolkit import ToolkitError

HU = p.hounsfield(planes=3)[1]
STORED = (HU + 1024).astype(np.uint16)
TWELVE = {"BitsStored": 12, "HighBit": 11, "RescaleIntercept": -1024}


@pytest.fixture
def run(tmp_path, user_models):
    """Saves the datasets, if any, and adds 10 HU to each of their pixels."""

    def denoise(datasets=(), source="in", **options):
        p.save(datasets, tmp_path / "in")
        brighter = {"model": f"{user_models}:Brighter", "runtime": "torch", "range": (-500, 500)}
        return toolkit.denoise(tmp_path / source, tmp_path / "out", **brighter | options)

    return denoise


def test_an_unspecified_unit_is_hu_in_an_original_image_or_if_the_user_says_so(tmp_path, run):
    derived = p.series(HU, RescaleType="US", ImageType=["DERIVED", "SECONDARY", "AXIAL"])
    p.save(derived, tmp_path / "in/derived")
    done = run(p.series(HU, RescaleType="US"))
    assert np.array_equal(p.values(tmp_path / "out"), HU + 10)
    assert all("--unit HU" in reason for reason in done.skipped.values()) and done.skipped
    assert run(unit="HU").series == 1


@pytest.mark.parametrize("step", [1, -1, 2])
def test_a_modality_lut_is_applied_and_undone(tmp_path, run, step):
    table = p.item(ModalityLUTType="HU")
    table.add_new("LUTDescriptor", "US", [1024 // abs(step), 700, 16])
    table.add_new("LUTData", "OW", np.arange(1024, dtype="<u2")[::step].tobytes())
    stored = ((HU + 250) // 4 + 700).astype(np.uint16) + np.uint16(600 * (step < 0))
    run(p.series(stored, ModalityLUTSequence=[table], RescaleSlope=None, RescaleIntercept=None))
    assert np.array_equal(p.values(tmp_path / "out"), p.values(tmp_path / "in") + 10)


@pytest.mark.parametrize("shift", [4, 0], ids=["as the header says", "at the bottom anyway"])
def test_twelve_bits_under_high_bit_15_move_to_the_bottom(tmp_path, run, shift):
    run(p.series(STORED << shift, **TWELVE | {"HighBit": 15}))
    after = p.load(tmp_path / "out")
    assert np.array_equal([p.words(each) for each in after], STORED + 10)
    assert after[0].HighBit == 11


@pytest.mark.parametrize("frames", [1, 3])
def test_an_overlay_in_unused_bits_moves_to_overlay_data(tmp_path, run, frames):
    overlay = np.array([p.disc(12 + i) & ~p.disc(10) for i in range(frames)])
    words = STORED[:frames] | overlay.astype(np.uint16) << 15
    (dataset,) = p.series(words[None], NumberOfFrames=frames, **TWELVE)
    for element, value in {0x10: 64, 0x11: 64, 0x100: 16, 0x102: 15}.items():
        dataset.add_new((0x6000, element), "US", value)
    run([dataset])
    (after,) = p.load(tmp_path / "out")
    assert np.array_equal(after.overlay_array(0x6000), overlay.squeeze())
    assert np.array_equal(np.frombuffer(after.PixelData, "<u2"), STORED[:frames].ravel() + 10)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_a_phase_that_only_ge_marks_is_left_out(tmp_path, run, smooth, syntax):
    slices = p.series(p.grey16(2)[1], "MR")
    for kind, dataset in enumerate(slices):
        dataset.private_block(0x0043, "GEMS_PARM_01", create=True).add_new(0x2F, "SS", kind)
        dataset.file_meta.TransferSyntaxUID = syntax
    done = run(slices, **smooth)
    assert done.slices == 1 and "phase" in done.skipped[tmp_path / "in/slice1.dcm"]


def test_the_phase_frames_of_an_enhanced_image_are_copied(tmp_path, run, smooth):
    before = p.grey16(planes=4)[1]
    run([p.enhanced_mr(before, ["MAGNITUDE", "PHASE"] * 2)], **smooth)
    (after,) = p.values(tmp_path / "out")
    assert np.array_equal(after[1::2], before[1::2]) and (after[::2] != before[::2]).mean() > 0.9


def test_a_dicomdir_is_followed_and_must_be_whole(tmp_path, run):
    medium = FileSet()
    for dataset in p.series(HU):
        medium.add(dataset)
    medium.write(tmp_path / "in")
    run(p.series(HU[:1]), "in/DICOMDIR")
    assert np.array_equal(p.values(tmp_path / "out"), HU + 10)
    next((tmp_path / "in").rglob("IM*1")).unlink()
    with pytest.raises(ToolkitError, match="lists 1 files that are not there"):
        toolkit.read(tmp_path / "in/DICOMDIR")


@pytest.mark.parametrize("damage", [bytes(100), bytes(9000), b"\xff" * 9000])
@pytest.mark.parametrize("names", [("IM1", "IM2", "IM10"), ("A3F0B21C", "0C11D9EE", "FF02A7B1")])
def test_a_damaged_slice_without_an_extension_fails_its_series(tmp_path, run, names, damage):
    p.save(p.series(HU), tmp_path / "in")
    for file, name in zip(sorted((tmp_path / "in").iterdir()), names, strict=True):
        last = file.rename(file.with_name(name))
    for name in "VERSION", "LOCKFILE":
        (tmp_path / "in" / name).write_text("1.0")
    assert len(toolkit.read(tmp_path / "in").pixels) == 3
    last.write_bytes(damage)
    with pytest.raises(ToolkitError, match=f"incomplete without .*{last.name}"):
        run()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rle", [False, True])
@pytest.mark.parametrize("change", [{"Rows": 32}, {"Columns": 63}, {"NumberOfFrames": 2}])
def test_a_header_that_claims_too_few_pixels_is_refused(run, change, rle):
    frames = 3 if "NumberOfFrames" in change else 1
    (dataset,) = p.series(HU[None, :frames], NumberOfFrames=frames)
    if rle:
        dataset.compress(uid.RLELossless)
    dataset.update(change)
    with pytest.raises(ToolkitError, match=r"more pixels than|not have the shape"):
        run([dataset])


def test_an_instance_in_two_encodings_counts_once_unless_they_differ(tmp_path, run):
    slices = p.series(HU)
    p.save(slices, tmp_path / "in")
    slices[1].compress(uid.RLELossless, generate_instance_uid=False)
    slices[1].save_as(tmp_path / "in/twin.dcm")
    assert run().slices == 3
    slices[0].PixelData = HU[2].tobytes()
    slices[0].save_as(tmp_path / "in/twin.dcm")
    with pytest.raises(ToolkitError, match="claim to be the same image"):
        toolkit.read(tmp_path / "in")


def test_content_times_keep_their_intervals_and_the_scanner_its_version(tmp_path, run):
    slices = p.series(HU, SoftwareVersions="syngo CT")
    moments = ("20200101", "235959.5"), ("20200102", "000001"), ("20200102", "000101.25")
    for dataset, (day, time) in zip(slices, moments, strict=True):
        dataset.ContentDate, dataset.ContentTime = day, time
    run(slices)
    after = p.load(tmp_path / "out")
    times = [datetime.combine(DA(each.ContentDate), TM(each.ContentTime)) for each in after]
    assert [(time - times[0]).total_seconds() for time in times] == [0, 1.5, 61.75]
    assert abs((datetime.now() - times[0]).total_seconds()) < 3600
    written = pydicom.dcmread(tmp_path / "out/slice0.dcm").iterall()
    assert [each.value for each in written if each.keyword == "SoftwareVersions"] == ["syngo CT"]
