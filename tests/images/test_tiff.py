"""TIFF as microscopes, ImageJ and tifffile write it."""

from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile

import pictures as p
import toolkit
from toolkit import ToolkitError

CLEAN, PLANES = p.grey16(planes=6)


@pytest.fixture
def run(tmp_path, unitless):
    """Adds 1% of the range to every pixel of in.tif, and gives the new file."""

    def denoise(name="in.tif", **options):
        output = tmp_path / name.replace("in", "out", 1)
        toolkit.denoise(tmp_path / name, output, **unitless("Brighter") | options)
        return output

    return denoise


def assert_brighter(after, before):
    assert after.shape == before.shape and after.dtype == before.dtype
    assert (after > before).mean((-2, -1)).min() > 0.99
    assert np.ptp(after - before, axis=(-2, -1)).max() <= 0.011 * before.max()


def ome_xml(own, files):
    links = "".join(
        f'<TiffData FirstZ="{z}" IFD="0"><UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
        for z, name in enumerate(files)
    )
    return (
        '<?xml version="1.0" encoding="UTF-8"?>'
        f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{own}">'
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" '
        f'SizeX="64" SizeY="64" SizeC="1" SizeZ="{len(files)}" SizeT="1">'
        f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{links}</Pixels></Image></OME>'
    )


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_renamed_ome_file_does_not_point_at_its_source(tmp_path, run, compression):
    xml = ome_xml("in.ome.tif", ["in.ome.tif"])
    how = {"description": xml, "metadata": None, "compression": compression}
    tifffile.imwrite(tmp_path / "in.ome.tif", PLANES[0], **how)
    output = run("in.ome.tif")
    assert b"in.ome.tif" not in output.read_bytes()
    assert_brighter(tifffile.imread(output), PLANES[0])


def test_an_ome_set_points_at_its_new_files_or_is_refused(tmp_path, run):
    (tmp_path / "in").mkdir()
    names = ["a.ome.tif", "b.ome.tif"]
    for name, plane in zip(names, PLANES, strict=False):
        tifffile.imwrite(
            tmp_path / "in" / name, plane, description=ome_xml(name, names), metadata=None
        )
    with pytest.raises(ToolkitError, match="Give the folder"):
        toolkit.write(
            tmp_path / "c.ome.tif", PLANES[0], like=toolkit.read(tmp_path / "in/a.ome.tif")
        )
    first = run("in") / names[0]
    assert_brighter(tifffile.imread(first), PLANES[:2])
    assert "a.ome.tif" not in ElementTree.fromstring(tifffile.tiffcomment(first)).get("UUID")


@pytest.mark.parametrize("rescale", [None, (1, -32768)])
def test_imagej_calibration_gives_signed_values_once(tmp_path, rescale):
    hu, text = p.hounsfield()[1], "ImageJ=1.54f\ncf=0\nc0=-32768.0\nc1=1.0\n"
    stored = (hu.astype(int) + 32768).astype(np.uint16)
    tifffile.imwrite(tmp_path / "in.tif", stored, description=text, metadata=None)
    image = toolkit.read(tmp_path / "in.tif", unit="HU", rescale=rescale)
    assert np.array_equal(image.pixels[0, 0], hu)


def test_an_imagej_stack_with_one_page_is_whole_or_refused(tmp_path, run):
    tifffile.imwrite(source := tmp_path / "in.tif", PLANES, imagej=True, truncate=True)
    assert_brighter(tifffile.imread(run()), PLANES)
    (tmp_path / "in-cut.tif").write_bytes(source.read_bytes()[:-9000])
    with pytest.raises(ToolkitError, match="holds 4 of its 6 planes"):
        run("in-cut.tif")


def test_a_scanimage_stack_is_done_to_its_last_frame(tmp_path, run):
    with tifffile.TiffWriter(tmp_path / "in.tif") as writer:
        for plane in [*PLANES, *PLANES]:
            writer.write(plane, description="state.acq.numberOfFrames=12", metadata=None)
    with tifffile.TiffFile(run(), is_scanimage=False) as file:
        assert_brighter(np.array([page.asarray() for page in file.pages[6:]]), PLANES)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("axes", ["YXZ", "YXC", "YZX", "XYZ"])
def test_declared_axes_say_which_planes_are_pictures(tmp_path, run, smooth, axes, compression):
    order = [{"Y": 1, "X": 2}.get(axis, 0) for axis in axes]
    how = {"metadata": {"axes": axes}, "compression": compression}
    tifffile.imwrite(tmp_path / "in.tif", PLANES.transpose(order), **how)
    tifffile.imwrite(tmp_path / "in-usual.tif", PLANES)
    after, expected = (tifffile.imread(run(name, **smooth)) for name in ("in.tif", "in-usual.tif"))
    assert np.abs(after.astype(int) - expected.transpose(order))[2:-2, 2:-2, 2:-2].max() <= 1


@pytest.mark.parametrize(
    ("name", "pixels", "how"),
    [
        ("in.tif", PLANES[:4], {"photometric": "rgb", "planarconfig": "separate"}),
        ("in.ome.btf", PLANES, {"bigtiff": True, "ome": True}),
        ("in.tif", PLANES, {"bitspersample": 12}),
    ],
    ids=["four planes", "btf", "packed"],
)
def test_other_layouts_have_every_plane_done(tmp_path, run, name, pixels, how):
    tifffile.imwrite(tmp_path / name, pixels, **how)
    with tifffile.TiffFile(run(name)) as file:
        assert_brighter(file.asarray(), pixels)
        assert file.pages.first.bitspersample == how.get("bitspersample", 16)


def test_opacity_is_kept(tmp_path, run):
    pixels = np.moveaxis(PLANES[:4], 0, -1)
    tifffile.imwrite(tmp_path / "in.tif", pixels, photometric="rgb", metadata=None)
    after = np.moveaxis(tifffile.imread(run()), -1, 0)
    assert_brighter(after[:3], PLANES[:3])
    assert np.array_equal(after[3], PLANES[3])


def test_a_pyramid_is_made_anew_from_the_denoised_image(tmp_path, run):
    with tifffile.TiffWriter(tmp_path / "in.ome.tif") as writer:
        writer.write(PLANES, subifds=2, tile=(32, 32))
        for step in 2, 4:
            writer.write(PLANES[:, ::step, ::step], subfiletype=1, tile=(16, 16))
    with tifffile.TiffFile(run("in.ome.tif")) as file:
        full, half, quarter = (level.asarray() for level in file.series[0].levels)
    assert_brighter(full, PLANES)
    assert np.abs(half - full.reshape(6, 32, 2, 32, 2).mean((2, 4))).max() <= 0.5
    assert quarter.shape == (6, 16, 16)


def test_a_thumbnail_is_kept_and_a_smaller_page_is_done(tmp_path, run):
    thumbnail = np.full((20, 20, 3), 7, np.uint8)
    with tifffile.TiffWriter(tmp_path / "in.tif") as writer:
        for page in thumbnail, PLANES[0], PLANES[1, :32]:
            writer.write(page, metadata=None)
    with tifffile.TiffFile(run()) as file:
        first, second, third = (page.asarray() for page in file.pages)
    assert np.array_equal(first, thumbnail)
    assert_brighter(np.vstack([second, third]), np.vstack([PLANES[0], PLANES[1, :32]]))


def test_false_colours_are_kept_and_unrelated_ones_refused(tmp_path, run):
    before, knots = p.grey8()[1], ([0, 0, 255, 255], [0, 0, 128, 255], [0, 220, 0, 255])
    fire = np.array([np.interp(range(256), [0, 85, 170, 255], k) * 256 for k in knots], np.uint16)
    tifffile.imwrite(tmp_path / "in.tif", before, imagej=True, colormap=fire)
    with tifffile.TiffFile(run()) as file:
        assert np.array_equal(file.pages.first.colormap, fire) and (file.asarray() >= before).all()
    shuffled = np.random.default_rng(0).permutation(fire, axis=1)
    tifffile.imwrite(tmp_path / "in-indexed.tif", before, colormap=shuffled)
    with pytest.raises(ToolkitError, match="save it as RGB"):
        run("in-indexed.tif")
