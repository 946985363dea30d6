"""NRRD, Analyze, MGH, BMP and palettes. Each output is read back by the format's own library."""

import nibabel
import nrrd
import numpy as np
import pytest
from PIL import Image

import pictures as p
import toolkit
from toolkit import ToolkitError

AFFINE = np.diag([0.5, 0.5, 2, 1])


@pytest.fixture
def expected(tmp_path, smooth):
    """What the same values give as a NumPy array."""

    def of(array):
        np.save(tmp_path / "plain.npy", array)
        toolkit.denoise(tmp_path / "plain.npy", tmp_path / "plain-out.npy", **smooth)
        after = np.load(tmp_path / "plain-out.npy")
        assert not np.array_equal(after, array)
        return after

    return of


@pytest.mark.parametrize("encoding", ["raw", "gzip"])
@pytest.mark.parametrize("components", [False, True])
def test_nrrd_keeps_its_geometry_and_fields(tmp_path, smooth, expected, encoding, components):
    before = p.grey16(planes=6)[1].reshape(3, 2, 64, 64)[:, : 1 + components]
    directions = [[np.nan] * 3] * components + AFFINE[:3, :3].tolist()
    header = {"space": "RAS", "space directions": directions, "encoding": encoding, "note": "kept"}
    array = np.moveaxis(before, 1, -1) if components else before[:, 0]
    nrrd.write(str(tmp_path / "in.nrrd"), array, header, index_order="C")
    toolkit.denoise(tmp_path / "in.nrrd", tmp_path / "out.nrrd", **smooth)
    after, written = nrrd.read(str(tmp_path / "out.nrrd"), index_order="C")
    assert np.array_equal(np.moveaxis(after.reshape(3, 64, 64, -1), -1, 1), expected(before))
    np.testing.assert_equal(written["space directions"], directions)
    assert (written["note"], written["encoding"]) == ("kept", encoding)


@pytest.mark.parametrize("whole_folder", [False, True])
@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        (nibabel.Nifti1Pair, ".hdr"),
        (nibabel.Nifti1Pair, ".img.gz"),
        (nibabel.AnalyzeImage, ".img"),
        (nibabel.Spm2AnalyzeImage, ".hdr"),
        (nibabel.MGHImage, ".mgz"),
        (nibabel.MGHImage, ".mgh"),
    ],
)
def test_a_volume_keeps_its_files_and_geometry(
    tmp_path, smooth, expected, kind, ending, whole_folder
):
    before, (source, output) = p.grey16(planes=2)[1].astype(np.int16), (tmp_path / x for x in "ab")
    source.mkdir()
    kind(before.T, AFFINE).to_filename(file := source / f"t1{ending}")
    written = output / f"{'t1' if whole_folder else 'clean'}{ending}"
    done = toolkit.denoise(*((source, output) if whole_folder else (file, written)), **smooth)
    assert (done.series, done.skipped) == (1, {})
    assert len(list(output.iterdir())) == len(list(source.iterdir()))
    after = nibabel.load(written)
    assert np.array_equal(after.get_fdata().T, expected(before))
    assert np.array_equal(after.affine, nibabel.load(file).affine)


def test_half_of_a_pair_is_neither_taken_nor_replaced(tmp_path, smooth):
    nibabel.Nifti1Pair(p.grey16(2)[1].T, AFFINE).to_filename(tmp_path / "a.hdr")
    (tmp_path / "b.img").write_text("mine")
    with pytest.raises(ToolkitError, match=r"b\.img already exists"):
        toolkit.denoise(tmp_path / "a.hdr", tmp_path / "b.hdr", **smooth)
    assert (tmp_path / "b.img").read_text() == "mine" and not (tmp_path / "b.hdr").exists()
    (tmp_path / "a.img").unlink()
    with pytest.raises(ToolkitError, match="voxels is missing"):
        toolkit.read(tmp_path / "a.hdr")


def test_nifti_with_an_unknown_unit_is_read_and_a_phase_is_not(tmp_path):
    image = nibabel.Nifti1Image(p.grey16(2)[1].T, AFFINE)
    image.header["xyzt_units"] = 7
    for name in "gre_e1.nii", "gre_e1_ph.nii":
        image.to_filename(tmp_path / name)
    assert {file.name for file in toolkit.read(tmp_path).files} == {"gre_e1.nii"}


@pytest.mark.parametrize("ending", ["png", "bmp"])
@pytest.mark.parametrize("palette", ["none", "ramp", "shuffled"])
def test_a_palette_gives_what_its_intensities_do(tmp_path, smooth, expected, palette, ending):
    before, order = p.grey8()[1], np.arange(256, dtype=np.uint8)
    if palette == "shuffled":
        order = np.random.default_rng(0).permutation(order)
    picture = Image.fromarray(np.argsort(order).astype(np.uint8)[before])
    if palette != "none":
        picture.putpalette([part for level in order.tolist() for part in (0, level, 0)])
    picture.save(tmp_path / f"in.{ending}")
    toolkit.denoise(tmp_path / f"in.{ending}", tmp_path / f"out.{ending}", **smooth)
    with Image.open(tmp_path / f"out.{ending}") as written:
        assert written.mode == {"none": "L", "ramp": "P", "shuffled": "RGB"}[palette]
        after = np.asarray(written.convert("RGB"))
    assert np.array_equal(after[..., 1], expected(before))
    assert palette == "none" or not after[..., ::2].any()


def test_an_archive_is_to_be_unpacked(tmp_path):
    (tmp_path / "study.zip").write_bytes(b"PK\3\4")
    with pytest.raises(ToolkitError, match="unpack it first"):
        toolkit.denoise(tmp_path / "study.zip", f"{tmp_path}/out/")
