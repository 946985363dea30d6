import shutil

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

import toolkit
from helpers import python, write_ct
from toolkit import ToolkitError, ToolkitWarning

FLAT = np.zeros((16, 20), np.int16)


@pytest.fixture
def using(user_models, identity):
    """Arguments for a model of `user_models`; Brighter and Darker add and take 41 HU."""
    return lambda name: identity | {"model": f"{user_models}:{name}"}


def pixels(path):
    return pydicom.dcmread(path).pixel_array


def test_slices_are_read_in_hu_in_order_of_position(tmp_path):
    for name, z, slope in [("a", 5.0, 1), ("b", -5.0, 2), ("c", 0.0, 0.5)]:
        write_ct(tmp_path / name, FLAT + 100, z, RescaleSlope=slope, RescaleIntercept=-1000)
    image = toolkit.read(tmp_path)
    assert (image.pixels.shape, image.pixels.dtype) == ((3, 1, 16, 20), np.float32)
    assert image.pixels[:, 0, 0, 0].tolist() == [-800, -950, -900]
    assert [path.name for path in image.files] == ["b", "c", "a"]


def test_the_output_is_a_derived_image_that_names_its_source(tmp_path, using):
    stale = {"IconImageSequence": [pydicom.Dataset()], "LossyImageCompression": "01"}
    text = {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "山田^太郎", "SeriesNumber": 4}
    source = pydicom.dcmread(write_ct(tmp_path / "in.dcm", FLAT, **stale, **text))
    source.add_new("LargestImagePixelValue", "SS", 0)
    source.save_as(tmp_path / "in.dcm")
    outputs = []
    for name in ("Brighter", "Darker"):
        toolkit.denoise(tmp_path / "in.dcm", tmp_path / name, **using(name))
        outputs.append(pydicom.dcmread(tmp_path / name))
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID"):
        assert len({dataset[keyword].value for dataset in (source, *outputs)}) == 3
    output = outputs[0]
    assert (output.pixel_array == 41).all()
    assert output.file_meta.MediaStorageSOPInstanceUID == output.SOPInstanceUID
    assert output.ImageType == ["DERIVED", "SECONDARY", "AXIAL"]
    assert output.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
    assert (output.LossyImageCompression, output.SeriesNumber) == ("01", 1004)
    assert output.PatientName == "山田^太郎"
    assert "SHA-256" in output.DerivationDescription
    assert str(tmp_path.anchor) not in output.DerivationDescription
    assert "LargestImagePixelValue" not in output and "IconImageSequence" not in output


@pytest.mark.parametrize(("name", "value"), [("Brighter", 4095), ("Darker", 0)])
def test_twelve_bits_saturate_and_do_not_wrap(tmp_path, using, name, value):
    stored = np.full((16, 16), value, np.uint16)
    write_ct(tmp_path / "in", stored, BitsStored=12, RescaleIntercept=-1024)
    toolkit.denoise(tmp_path / "in", tmp_path / "out", **using(name))
    assert pydicom.dcmread(tmp_path / "out").PixelData == stored.tobytes()


@pytest.mark.parametrize(
    ("tag", "value"), [(-2000, -2000), (63536, -2000), (500, 500), (32767, 32767)]
)
def test_declared_padding_is_kept_and_does_not_bleed(tmp_path, using, tag, value):
    stored = FLAT + 40
    stored[:5] = value
    write_ct(tmp_path / "in", stored, PixelPaddingValue=tag)
    toolkit.denoise(tmp_path / "in", tmp_path / "out", **using("Blur"))
    assert (pixels(tmp_path / "out") == stored).all()


def test_undeclared_padding_is_kept_with_a_warning(tmp_path, using):
    stored = FLAT + 40
    stored[:5] = -2048
    write_ct(tmp_path / "in", stored)
    with pytest.warns(ToolkitWarning, match="no PixelPaddingValue"):
        toolkit.denoise(tmp_path / "in", tmp_path / "out", **using("Blur"))
    assert (pixels(tmp_path / "out") == stored).all()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    signed=st.booleans(),
    bits=st.integers(8, 16),
    slope=st.sampled_from([1, 0.25, 3, -1]),
    padding=st.none() | st.tuples(st.integers(0, 60), st.integers(0, 60)),
    seed=st.integers(0, 99),
)
def test_written_pixels_are_the_nearest_legal_values(
    tmp_path_factory, signed, bits, slope, padding, seed
):
    folder, rng = tmp_path_factory.mktemp("property"), np.random.default_rng(seed)
    legal = np.arange(2**bits) - signed * 2 ** (bits - 1)
    stored = rng.choice([*legal[:40], *legal[-40:], *range(80)], (16, 16))
    tags = dict(zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), padding or (), strict=False))
    kind = np.int16 if signed else np.uint16
    tags |= {"BitsStored": bits, "RescaleSlope": slope, "RescaleIntercept": -1000}
    write_ct(folder / "in", stored.astype(kind), **tags)
    steps = rng.integers(-30, 30, stored.shape)
    image = toolkit.read(folder / "in")
    assert np.array_equal(image.pixels[0, 0], stored * slope - 1000)
    toolkit.write(folder / "out", image.pixels + steps * slope, like=image)
    written = np.frombuffer(pydicom.dcmread(folder / "out").PixelData, kind).reshape(16, 16)
    padded = np.arange(min(padding), max(padding) + 1) if padding else []
    was_padding, wanted = np.isin(stored, padded), (stored + steps).clip(legal[0], legal[-1])
    assert (written == stored)[was_padding].all()
    assert not np.isin(written, padded)[~was_padding].any()
    assert (written == wanted)[~was_padding & ~np.isin(wanted, padded)].all()
    assert legal[0] <= written.min() and written.max() <= legal[-1]


def test_a_tree_is_mirrored_and_whatever_is_left_out_is_listed(tmp_path, identity):
    source = tmp_path / "in"
    write_ct(source / "a/1", FLAT)
    write_ct(source / "b/1", np.zeros((20, 32), np.int16), SeriesInstanceUID=uid.generate_uid())
    write_ct(source / "scout", FLAT, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_ct(source / "mr", FLAT, SOPClassUID=uid.MRImageStorage, SeriesInstanceUID="1.2")
    write_ct(source / "iodine", FLAT, RescaleType="MGML")
    shutil.copy(source / "a/1", source / "a/1 copy")
    (source / "notes.txt").write_text("hello")
    (source / "a/._1.dcm").write_bytes(b"resource fork")
    done = toolkit.denoise(source, tmp_path / "out", preview=tmp_path / "p.png", **identity)
    assert (done.series, done.slices) == (2, 2)
    assert {path.name for path in done.skipped} == {"scout", "mr", "iodine", "1 copy", "notes.txt"}
    first, second = (pydicom.dcmread(tmp_path / "out" / name) for name in ("a/1", "b/1"))
    assert first.SeriesInstanceUID != second.SeriesInstanceUID
    assert Image.open(tmp_path / "p.png").size == (3 * 500, 400)
    with pytest.raises(ToolkitError, match="3 series"):
        toolkit.read(source)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_cut_anywhere_is_an_error_and_not_a_missing_slice(tmp_path):
    write_ct(tmp_path / "1.dcm", FLAT)
    whole = write_ct(tmp_path / "2.dcm", FLAT, 1.0).read_bytes()
    for length in [*range(0, len(whole) - FLAT.nbytes, 3), len(whole) - 2]:
        (tmp_path / "2.dcm").write_bytes(whole[:length])
        with pytest.raises(ToolkitError, match=r"2\.dcm|2 CT series"):
            toolkit.read(tmp_path)


def test_a_failure_late_in_a_series_leaves_nothing(tmp_path, identity):
    write_ct(tmp_path / "in/1", FLAT)
    last = write_ct(tmp_path / "in/2", FLAT, 1.0)
    last.write_bytes(last.read_bytes()[:-50])
    with pytest.raises(ToolkitError, match="cannot be read"):
        toolkit.denoise(tmp_path / "in", tmp_path / "out", preview=tmp_path / "p.png", **identity)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ({"RescaleIntercept": None}, "HU are unknown"),
        ({"RescaleSlope": 0}, "HU are unknown"),
        ({"Rows": 65535, "Columns": 65535}, "limit is 16384"),
        ({"SOPClassUID": uid.UltrasoundImageStorage}, "Ultrasound Image Storage, not"),
    ],
)
def test_what_cannot_be_read_as_hu_is_refused(tmp_path, elements, message):
    with pytest.raises(ToolkitError, match=message):
        toolkit.read(write_ct(tmp_path / "in", FLAT, **elements))


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_an_attribute_that_cannot_be_renewed_is_a_clear_error(tmp_path, identity):
    source = write_ct(tmp_path / "in", FLAT, SeriesNumber=987654)
    source.write_bytes(source.read_bytes().replace(b"987654", b"first!"))
    with pytest.raises(ToolkitError, match=r"Cannot write the result for .*: a value"):
        toolkit.denoise(source, tmp_path / "out", **identity)
    assert list(tmp_path.iterdir()) == [source]


def test_nothing_is_written_into_the_input(tmp_path, identity):
    write_ct(tmp_path / "in/1", FLAT)
    for output, preview in [("in", None), ("in/out", None), ("out", tmp_path / "in/p.png")]:
        with pytest.raises(ToolkitError, match="inside the input"):
            toolkit.denoise(tmp_path / "in", tmp_path / output, preview=preview, **identity)
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "1"]


def test_one_file_goes_into_a_folder_if_the_output_ends_in_a_slash(tmp_path, identity):
    toolkit.denoise(write_ct(tmp_path / "a.dcm", FLAT + 7), f"{tmp_path}/out/", **identity)
    assert (pixels(tmp_path / "out/a.dcm") == 7).all()


def test_slices_run_in_the_direction_of_their_numbers_but_in_geometric_order(tmp_path):
    for z, number in [(0, 4), (1, 2), (2, 3), (3, 1)]:
        write_ct(tmp_path / f"{number}", FLAT + z, z, InstanceNumber=number)
    assert toolkit.read(tmp_path).pixels[:, 0, 0, 0].tolist() == [3, 2, 1, 0]


def test_denoising_our_own_output_is_noticed(tmp_path, identity):
    toolkit.denoise(write_ct(tmp_path / "in", FLAT), tmp_path / "once", **identity)
    with pytest.warns(ToolkitWarning, match="already denoised"):
        toolkit.denoise(tmp_path / "once", tmp_path / "twice", **identity)


def test_each_slice_of_a_long_series_of_two_sizes_gets_its_own_result(tmp_path, using):
    sizes = [(32, 32)] * 50 + [(32, 48)] * 3 + [(32, 32)] * 2
    for i, size in enumerate(sizes):
        write_ct(tmp_path / f"in/{i}.dcm", np.full(size, 10 * i, np.int16), z=i)
    options = using("Brighter") | {"runtime": "openvino"}
    assert toolkit.denoise(tmp_path / "in", tmp_path / "out", **options).slices == len(sizes)
    for i in range(len(sizes)):
        assert (toolkit.read(tmp_path / f"out/{i}.dcm").pixels == 10 * i + 41).all()


def test_a_series_at_a_fixed_batch_equals_the_python_call(tmp_path, tiny_fixed):
    images = np.random.default_rng(0).integers(-900, 900, (5, 40, 56), np.int16)
    for i, image in enumerate(images):
        write_ct(tmp_path / f"in/{i}", image, i)
    toolkit.denoise(tmp_path / "in", tmp_path / "out", model=tiny_fixed)
    difference = toolkit.read(tmp_path / "out").pixels[:, 0] - toolkit.load(tiny_fixed)(images)
    assert np.abs(difference).max() <= 0.501


def write_enhanced(path, stored, intercepts, **elements):
    def item(**values):
        made = pydicom.Dataset()
        made.update(values)
        return made

    frames = [
        item(
            PixelValueTransformationSequence=[
                item(RescaleSlope=1, RescaleIntercept=intercept, RescaleType="HU")
            ],
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, z])],
        )
        for z, intercept in enumerate(intercepts)
    ]
    kind = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
    return write_ct(
        path,
        stored.reshape(-1, stored.shape[-1]),
        Rows=stored.shape[1],
        NumberOfFrames=len(stored),
        SOPClassUID=uid.EnhancedCTImageStorage,
        ImageType=kind,
        RescaleSlope=None,
        RescaleIntercept=None,
        SharedFunctionalGroupsSequence=[item(CTImageFrameTypeSequence=[item(FrameType=kind)])],
        PerFrameFunctionalGroupsSequence=frames,
        **elements,
    )


@pytest.mark.parametrize("side", [16, 600])
def test_enhanced_ct_has_a_rescale_and_a_derivation_for_each_frame(tmp_path, using, side):
    stored = np.full((2, side, side), 1000, np.int16)
    source = pydicom.dcmread(write_enhanced(tmp_path / "in", stored, [-1024, -500]))
    assert toolkit.read(tmp_path / "in").pixels[:, 0, 0, 0].tolist() == [-24, 500]
    toolkit.denoise(tmp_path / "in", tmp_path / "out", **using("Brighter"))
    assert toolkit.read(tmp_path / "out").pixels[:, 0, -1, -1].tolist() == [17, 541]
    output = pydicom.dcmread(tmp_path / "out")
    (frame_type,) = output.SharedFunctionalGroupsSequence[0].CTImageFrameTypeSequence
    assert output.ImageType == frame_type.FrameType == ["DERIVED", "PRIMARY", "VOLUME", "NONE"]
    assert output.SOPClassUID == uid.EnhancedCTImageStorage
    for number, groups in enumerate(output.PerFrameFunctionalGroupsSequence, 1):
        (origin,) = groups.DerivationImageSequence[0].SourceImageSequence
        assert origin.ReferencedFrameNumber == number
        assert origin.ReferencedSOPInstanceUID == source.SOPInstanceUID


def test_a_multi_frame_file_that_lacks_a_frame_is_an_error(tmp_path):
    path = write_enhanced(tmp_path / "in", np.zeros((3, 16, 16), np.int16), [0, 0, 0])
    path.write_bytes(path.read_bytes()[:-512])
    with pytest.raises(ToolkitError, match="cannot be read"):
        toolkit.read(path)


@pytest.mark.parametrize(("colours", "change"), [("MONOCHROME2", 10), ("MONOCHROME1", -10)])
def test_a_radiograph_is_seen_as_it_is_displayed(tmp_path, unitless, colours, change):
    stored = np.tile(np.linspace(1000, 2000, 21), (16, 1)).astype(np.uint16)
    header = {"SOPClassUID": uid.ComputedRadiographyImageStorage, "RescaleSlope": None}
    write_ct(tmp_path / "in", stored, PhotometricInterpretation=colours, **header)
    toolkit.denoise(tmp_path / "in", tmp_path / "out", **unitless("Brighter"))
    assert (pixels(tmp_path / "out") == stored.astype(int) + change).all()
    assert pydicom.dcmread(tmp_path / "out").PhotometricInterpretation == colours


def test_slices_of_a_tilted_gantry_are_ordered_along_their_normal(tmp_path):
    tilted = [1, 0, 0, 0, 0.8, -0.6]
    for value, position in enumerate([[0, 0, 5], [0, 10, 1], [0, 20, -3]]):
        place = {"ImagePositionPatient": position, "ImageOrientationPatient": tilted}
        write_ct(tmp_path / f"{2 - value}", FLAT + value, **place)
    assert toolkit.read(tmp_path).pixels[:, 0, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("charset", "name", "description"),
    [("ISO_IR 144", "Иванов^Иван", "Голова"), (["", "ISO 2022 IR 87"], "山田^太郎", "頭部")],
)
def test_names_in_other_scripts_survive(tmp_path, identity, charset, name, description):
    text = {"SpecificCharacterSet": charset, "PatientName": name, "SeriesDescription": description}
    for z in range(3):
        write_ct(tmp_path / f"in/{z}.IMA", FLAT, z, **text)
    toolkit.denoise(tmp_path / "in", tmp_path / "out", **identity)
    for path in (tmp_path / "out").iterdir():
        output = pydicom.dcmread(path)
        assert (output.PatientName, output.SeriesDescription) == (name, f"Denoised {description}")


def test_slices_that_differ_in_their_text_each_keep_their_own(tmp_path, identity):
    sources = [
        write_ct(tmp_path / f"in/{z}", FLAT, z, SeriesDescription=text, SOPInstanceUID=own)
        for z, (text, own) in enumerate([("a", "1.2"), ("a", "1.2.34"), ("b", "1.3"), ("a", "1.4")])
    ]
    toolkit.denoise(tmp_path / "in", tmp_path / "out", **identity)
    outputs = [pydicom.dcmread(tmp_path / "out" / path.name) for path in sources]
    assert [each.SeriesDescription[-1] for each in outputs] == list("aaba")
    origins = [each.SourceImageSequence[0].ReferencedSOPInstanceUID for each in outputs]
    assert origins == ["1.2", "1.2.34", "1.3", "1.4"]
    assert len({each.SOPInstanceUID for each in outputs}) == 4
    assert all(o.file_meta.MediaStorageSOPInstanceUID == o.SOPInstanceUID for o in outputs)


def test_a_huge_claim_is_refused_before_any_memory_is_taken(tmp_path):
    write_ct(tmp_path / "in.dcm", FLAT, Rows=65535, Columns=65535, NumberOfFrames=1000)
    said = python(
        "import resource, toolkit\n"
        "resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))\n"
        f"try: toolkit.denoise({str(tmp_path / 'in.dcm')!r}, {str(tmp_path / 'out.dcm')!r})\n"
        "except toolkit.ToolkitError as error: print(error)"
    )
    assert "claims 1000 frame(s) of 65535x65535" in said


def test_a_deflated_file_is_measured_before_it_is_inflated(tmp_path, monkeypatch):
    dataset = pydicom.dcmread(write_ct(tmp_path / "in", np.zeros((1024, 1024), np.int16)))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(tmp_path / "in")
    assert not toolkit.read(tmp_path / "in").pixels.any()
    monkeypatch.setattr("toolkit.images.dicom.header.MAX_INFLATED_BYTES", 2**20)
    with pytest.raises(ToolkitError, match="inflates to more than the limit"):
        toolkit.read(tmp_path / "in")
