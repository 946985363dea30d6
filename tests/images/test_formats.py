"""NIfTI, TIFF, PNG, JPEG and NumPy. Each output is read back by the format's own library."""

import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

import toolkit
from helpers import write_ct
from toolkit import ToolkitError, ToolkitWarning

RNG = np.random.default_rng(0)
GREY = RNG.integers(20, 200, (3, 24, 32))
AFFINE = np.array([[0, -2, 0, 10], [1.5, 0, 0, -4], [0, 0, 3, 7], [0, 0, 0, 1]])


def save_nifti(path, stack, slope=None, intercept=None, kind=nibabel.Nifti1Image):
    image = kind(stack.T, AFFINE, dtype=stack.dtype)
    image.header.set_slope_inter(slope, intercept)
    image.header["descrip"] = b"as scanned"
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"kept"))
    image.to_filename(path)


FORMATS = {
    "a.nii": (save_nifti, lambda path: nibabel.load(path).dataobj.get_unscaled().T),
    "a.nii.gz": (save_nifti, lambda path: nibabel.load(path).dataobj.get_unscaled().T),
    "a.npy": (np.save, np.load),
    "fortran.npy": (lambda path, stack: np.save(path, np.asfortranarray(stack)), np.load),
    "a.tif": (lambda p, a: tifffile.imwrite(p, a, photometric="minisblack"), tifffile.imread),
    "lzw.tif": (
        lambda p, a: tifffile.imwrite(
            p, a, photometric="minisblack", compression="lzw", byteorder=">"
        ),
        tifffile.imread,
    ),
    "tiled.tif": (
        lambda p, a: tifffile.imwrite(
            p, a, photometric="minisblack", tile=(16, 16), compression="zlib"
        ),
        tifffile.imread,
    ),
}


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(list(FORMATS)),
    kind=st.sampled_from(["u1", "i2", "u2", "i4", "f4", "f8"]),
    slope=st.sampled_from([1, 0.5, -2]),
    seed=st.integers(0, 99),
)
def test_a_round_trip_gives_the_nearest_legal_values(tmp_path_factory, name, kind, slope, seed):
    folder, rng = tmp_path_factory.mktemp("trip"), np.random.default_rng(seed)
    save, load = FORMATS[name]
    low, high = (np.iinfo(kind).min, np.iinfo(kind).max) if kind in "u1 i2 u2" else (-9e4, 9e4)
    stored = rng.choice([low, low + 1, 7, 100, high - 1, high], (2, 17, 20)).astype(kind)
    if kind[0] == "f":
        stored[0, :2] = np.nan
    save(folder / name, stored)
    image = toolkit.read(folder / name, unit="HU", rescale=(slope, -1000))
    assert np.array_equal(image.pixels[:, 0], stored * float(slope) - 1000, equal_nan=True)
    steps = rng.integers(-9, 9, stored.shape)
    toolkit.write(folder / f"new-{name}", image.pixels[:, 0] + steps * slope, like=image)
    written, wanted = load(folder / f"new-{name}"), stored + steps
    assert written.dtype.str[1:] == kind
    assert np.array_equal(written, wanted.clip(low, high) if kind in "u1 i2 u2" else wanted, True)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_nifti_keeps_its_affine_scaling_extensions_and_fourth_axis(tmp_path, user_models, kind):
    stored = np.stack([GREY, GREY + 5]).astype(np.int16)
    save_nifti(tmp_path / "in.nii.gz", stored, 0.5, -100, kind)
    brighter = {"model": f"{user_models}:Brighter", "range": (-1000, 3000), "runtime": "torch"}
    done = toolkit.denoise(tmp_path / "in.nii.gz", tmp_path / "out.nii.gz", unit="HU", **brighter)
    before, after = (nibabel.load(tmp_path / name) for name in ("in.nii.gz", "out.nii.gz"))
    assert done.slices == 6 and type(after) is kind
    assert np.array_equal(after.get_fdata(), before.get_fdata() + 40)
    assert np.array_equal(after.affine, AFFINE) and after.dataobj.slope == 0.5
    assert after.header["descrip"] == b"as scanned"
    assert after.header.extensions[0].get_content() == b"kept"


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("flavour", ["imagej", "ome"])
def test_a_hyperstack_keeps_its_axes_and_calibration(tmp_path, unitless, flavour, compression):
    stack = np.stack([GREY, GREY + 1]).astype(np.uint8)
    tifffile.imwrite(
        tmp_path / "in.tif",
        stack,
        photometric="minisblack",
        resolution=((5, 2), (7, 2)),
        metadata={"axes": "ZCYX", "unit": "um", "Info": "µ"}
        if flavour == "imagej"
        else {"axes": "ZCYX"},
        extratags=[(65000, "s", 0, "private", True)],
        datetime="2020:01:02 03:04:05",
        compression=compression,
        **{flavour: True},
    )
    toolkit.denoise(tmp_path / "in.tif", tmp_path / "out.tif", **unitless("Brighter"))
    with tifffile.TiffFile(tmp_path / "in.tif") as a, tifffile.TiffFile(tmp_path / "out.tif") as b:
        assert b.series[0].axes == "ZCYX" and np.array_equal(b.asarray(), stack + 3)
        assert a.imagej_metadata == b.imagej_metadata
        if flavour == "ome":
            old, new = (tifffile.xml2dict(each.ome_metadata)["OME"] for each in (a, b))
            assert old.pop("UUID") != new.pop("UUID") and old == new
        for code in 259, 282, 283, 305, 306, 65000:
            assert a.pages[0].tags[code].value == b.pages[0].tags[code].value


def test_an_imagej_file_with_one_directory_for_many_planes_is_read_whole(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", GREY.astype("u2"), imagej=True, truncate=True)
    assert np.array_equal(toolkit.read(tmp_path / "in.tif").pixels[:, 0], GREY)


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_rgb_tiff(tmp_path, unitless, planar, compression):
    stored = (GREY if planar == "separate" else np.moveaxis(GREY, 0, -1)).astype("u1")
    how = {"photometric": "rgb", "planarconfig": planar, "compression": compression}
    tifffile.imwrite(tmp_path / "in.tif", stored, **how)
    assert np.array_equal(toolkit.read(tmp_path / "in.tif").pixels[0], GREY)
    toolkit.denoise(tmp_path / "in.tif", tmp_path / "out.tif", **unitless("Brighter"))
    assert np.array_equal(tifffile.imread(tmp_path / "out.tif"), stored + 3)


@pytest.mark.parametrize("kind", ["u1", "u2"])
@pytest.mark.parametrize("samples", [1, 2, 3, 4])
def test_png_changes_its_colours_and_not_its_alpha(tmp_path, samples, kind):
    stored = RNG.integers(0, np.iinfo(kind).max - 5, (20, 24, samples)).astype(kind)
    (tmp_path / "in.png").write_bytes(imagecodecs.png_encode(stored))
    image = toolkit.read(tmp_path / "in.png")
    toolkit.write(tmp_path / "out.png", image.pixels + 5, like=image)
    written = np.atleast_3d(imagecodecs.png_decode((tmp_path / "out.png").read_bytes()))
    assert written.dtype == kind
    assert ((written - stored) == [[5], [5, 0], [5, 5, 5], [5, 5, 5, 0]][samples - 1]).all()


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_pictures_keep_their_metadata(tmp_path, unitless, name, mode):
    text, exif = PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text("Title", "kept")
    exif[0x0112] = 6
    picture = Image.fromarray(GREY[0].astype("u1")).convert(mode)
    picture.save(tmp_path / name, dpi=(150, 150), exif=exif, pnginfo=text)
    toolkit.denoise(tmp_path / name, f"{tmp_path}/out/", **unitless("Brighter"))
    with Image.open(tmp_path / name) as a, Image.open(tmp_path / "out" / name) as b:
        assert (b.format, b.mode) == (a.format, mode) and a.info.items() <= b.info.items()
        assert np.abs(np.asarray(b, int) - np.asarray(a) - 3).max() <= (name == "a.jpg")


@pytest.mark.parametrize("name", ["a.nii", "a.tif", "lzw.tif", "a.png", "a.jpg"])
def test_denoising_our_own_output_is_noticed(tmp_path, unitless, name):
    save = FORMATS[name][0] if name in FORMATS else lambda p, a: Image.fromarray(a[0]).save(p)
    save(tmp_path / name, GREY.astype("u1"))
    toolkit.denoise(tmp_path / name, f"{tmp_path}/once/", **unitless("Identity"))
    with pytest.warns(ToolkitWarning, match="already denoised"):
        toolkit.denoise(tmp_path / "once", tmp_path / "twice", **unitless("Identity"))


@pytest.mark.parametrize("name", [*FORMATS, "a.png", "a.jpg"])
def test_a_file_cut_short_is_an_error_and_leaves_nothing(tmp_path, unitless, name):
    save = FORMATS[name][0] if name in FORMATS else lambda p, a: Image.fromarray(a[0]).save(p)
    save(tmp_path / name, GREY.astype("u1"))
    whole = (tmp_path / name).read_bytes()
    for length in 0, 30, len(whole) // 2, len(whole) * 9 // 10:
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(ToolkitError, match="cannot be read"):
            toolkit.denoise(tmp_path / name, f"{tmp_path}/out/", **unitless("Identity"))
        assert [path.name for path in tmp_path.iterdir()] == [name]


def test_headers_that_claim_too_much_are_refused(tmp_path):
    save_nifti(tmp_path / "a.nii", GREY.astype("u1"))
    content = bytearray((tmp_path / "a.nii").read_bytes())
    content[42:48] = np.array([32000, 32000, 1000], "<i2").tobytes()
    (tmp_path / "a.nii").write_bytes(content)
    content = bytearray(imagecodecs.png_encode(GREY[0].astype("u1")))
    content[16:24] = np.array([16000, 16000], ">u4").tobytes()
    (tmp_path / "a.png").write_bytes(content)
    tifffile.imwrite(tmp_path / "a.tif", GREY[0].astype("u1"), compression="zlib")
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(65535)
    for path in tmp_path.iterdir():
        with pytest.raises(ToolkitError, match="and the limit is"):
            toolkit.read(path)


def test_a_model_is_refused_on_another_kind_of_image(tmp_path, identity, unitless):
    np.save(tmp_path / "a.npy", GREY)
    write_ct(tmp_path / "mr", GREY[0].astype("i2"), SOPClassUID="1.2.840.10008.5.1.4.1.1.4")
    write_ct(tmp_path / "ct", GREY[0].astype("i2"))
    for name, options, words in [
        ("a.npy", identity, "states no unit.\nIf it holds CT, add --unit HU"),
        ("mr", identity | {"unit": "HU"}, "this is MR.\nUse --model general"),
        ("ct", unitless("Identity"), "in HU.\nUse --model ct-dfds"),
        ("a.npy", {"rescale": (1, -1024)}, "--rescale needs --unit HU"),
    ]:
        with pytest.raises(ToolkitError, match=words):
            toolkit.denoise(tmp_path / name, f"{tmp_path}/out/", **options)
    with pytest.raises(ToolkitError, match="same ending"):
        toolkit.denoise(tmp_path / "ct", tmp_path / "out.png")


def test_without_a_model_the_modality_chooses_and_nothing_doubtful_is_guessed(tmp_path):
    write_ct(tmp_path / "in/ct", GREY[0].astype("i2"))
    np.save(tmp_path / "in/image.npy", GREY)
    np.save(tmp_path / "in/mask.npy", GREY // 100)
    np.save(tmp_path / "in/hu.npy", GREY * 10 - 1200)
    with pytest.raises(toolkit.IncompleteError, match="could be HU") as raised:
        toolkit.denoise(tmp_path / "in", tmp_path / "out", runtime="torch")
    done = raised.value.result
    assert done.models == {"CT": "ct-dfds", "images without a unit": "general"}
    assert "mask" in done.skipped[tmp_path / "in/mask.npy"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["ct", "image.npy"]


def test_a_folder_of_pictures_is_one_image_in_natural_order(tmp_path):
    (tmp_path / "in").mkdir()
    for name, plane in zip(("2", "10", "11"), GREY, strict=True):
        Image.fromarray(plane.astype("u2")).save(tmp_path / f"in/{name}.png")
    image = toolkit.read(tmp_path / "in")
    assert image.unit is None and np.array_equal(image.pixels[:, 0], GREY)
    toolkit.write(tmp_path / "out", GREY + 1, like=image)
    assert np.array_equal(toolkit.read(tmp_path / "out").pixels[:, 0], GREY + 1)
    for pixels, words in (GREY[:2], "in its shape"), (GREY * np.nan, "NaN"):
        with pytest.raises(ToolkitError, match=words):
            toolkit.write(tmp_path / "bad", pixels, like=image)
    assert not (tmp_path / "bad").exists()


@pytest.mark.parametrize("name", ["out.nii.gz", "out.tif", "out"])
def test_write_refuses_a_name_that_promises_another_format(tmp_path, name):
    nibabel.Nifti1Image(np.ones((16, 16, 2), np.int16), np.eye(4)).to_filename(tmp_path / "in.nii")
    image = toolkit.read(tmp_path / "in.nii")
    with pytest.raises(ToolkitError, match="Give it the same ending"):
        toolkit.write(tmp_path / name, image.pixels, like=image)
    assert not (tmp_path / name).exists()
