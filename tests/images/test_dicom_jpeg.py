"""Compressed DICOM gives the pixels that were stored, or an error."""

import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate

import toolkit
from helpers import write_ct
from toolkit import ToolkitError, UnavailableError
from toolkit.images.scan import Units, scan

LOSSLESS = {
    uid.JPEGLossless: lambda a, bits: imagecodecs.jpeg8_encode(
        a, lossless=True, predictor=6, bitspersample=bits
    ),
    uid.JPEGLosslessSV1: lambda a, bits: imagecodecs.jpeg8_encode(
        a, lossless=True, bitspersample=bits
    ),
    uid.JPEGLSLossless: lambda a, bits: imagecodecs.jpegls_encode(a, bitspersample=bits),
    uid.JPEG2000Lossless: lambda a, bits: imagecodecs.jpeg2k_encode(
        a, codecformat="J2K", bitspersample=bits
    ),
    uid.HTJ2KLossless: lambda a, bits: imagecodecs.htj2k_encode(
        a, reversible=True, bitspersample=bits
    ),
}
each_lossless = pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
NOISE = np.random.default_rng(0).integers(0, 4096, (48, 64), np.uint16)


def write_coded(path, like, syntax, streams, fragments=1, **elements):
    dataset = pydicom.dcmread(write_ct(path, like, NumberOfFrames=len(streams), **elements))
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.add_new("PixelData", "OB", encapsulate(list(map(bytes, streams)), fragments))
    dataset["PixelData"].is_undefined_length = True
    dataset.save_as(path)
    return path


def read(path):
    return toolkit.read(path).pixels[:, 0]


@each_lossless
@pytest.mark.filterwarnings("ignore:The corners look like padding")
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(("bits", "precision"), [(8, 8), (12, 12), (12, 16), (16, 16)])
def test_every_value_survives(tmp_path, identity, syntax, signed, bits, precision):
    low = -(2 ** (bits - 1)) * signed
    values = np.random.default_rng(bits).integers(low, low + 2**bits, (48, 64))
    values[0, :2] = low, low + 2**bits - 1
    stream = LOSSLESS[syntax]((values % 2**precision).astype(f"u{-(-precision // 8)}"), precision)
    like = values.astype("i2" if signed else "u2")
    path = write_coded(tmp_path / "in", like, syntax, [stream], BitsStored=bits)
    assert np.array_equal(read(path)[0], values)
    toolkit.denoise(path, tmp_path / "out", **identity)
    assert np.array_equal(pydicom.dcmread(tmp_path / "out").pixel_array, values)


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless])
def test_a_sign_below_the_top_of_the_stream_is_found(tmp_path, syntax):
    values = NOISE.astype(np.int16) - 2048
    stream = LOSSLESS[syntax]((values & 0xFFF).astype(np.uint16), 16)
    path = write_coded(tmp_path / "in", values, syntax, [stream], BitsStored=12)
    assert np.array_equal(read(path)[0], values)


def test_signed_jpeg_2000_keeps_its_sign(tmp_path, identity):
    stored = np.full((64, 64), -2048, np.int16)
    stored[20:] = 40
    streams = [imagecodecs.jpeg2k_encode(stored, codecformat="JP2")]
    path = write_coded(
        tmp_path / "in", stored, uid.JPEG2000Lossless, streams, PixelPaddingValue=-2048
    )
    toolkit.denoise(path, tmp_path / "out", **identity)
    assert np.array_equal(pydicom.dcmread(tmp_path / "out").pixel_array, stored)


@each_lossless
def test_frames_in_several_fragments_are_read_from_any_start(tmp_path, syntax):
    frames = np.stack([NOISE, NOISE[::-1], NOISE // 2])
    streams = [LOSSLESS[syntax](frame, 12) for frame in frames]
    path = write_coded(tmp_path / "in", NOISE, syntax, streams, fragments=3)
    assert np.array_equal(read(path), frames)
    (stack,) = scan(path, Units("HU")).whole(path)
    assert np.array_equal([frame.stored[0] for frame in stack.frames(1)], frames[1:])


@pytest.mark.parametrize(
    ("syntax", "precision", "bits"),
    [
        (uid.JPEGBaseline8Bit, 8, 8),
        (uid.JPEGExtended12Bit, 12, 12),
        (uid.JPEGExtended12Bit, 12, 10),
    ],
)
def test_lossy_jpeg_stays_close_and_its_ringing_does_not_wrap(tmp_path, syntax, precision, bits):
    values = np.zeros((48, 64), f"u{-(-precision // 8)}")
    values[11:37, 13:45] = 2**bits - 1
    stream = imagecodecs.jpeg8_encode(values, 90, bitspersample=precision)
    pixels = read(write_coded(tmp_path / "in", values, syntax, [stream], BitsStored=bits))[0]
    assert 0 < np.abs(pixels - values).max() < 32 and pixels.max() == values.max()


@pytest.mark.parametrize("name", ["MR_small_jpeg_ls_lossless.dcm", "MR_small_jp2klossless.dcm"])
def test_another_encoders_file_equals_its_original(name):
    coded, plain = (get_testdata_file(each, download=False) for each in (name, "MR_small.dcm"))
    assert np.array_equal(read(coded), read(plain))


@pytest.mark.parametrize("syntax", [*list(LOSSLESS)[:4], uid.JPEGExtended12Bit])
@pytest.mark.parametrize("kept", [0, 2, 500], ids=["cut", "cut and closed", "with a hole"])
def test_a_stream_that_lacks_a_part_is_refused(tmp_path, syntax, kept):
    stream = LOSSLESS[syntax](NOISE, 12) if syntax in LOSSLESS else imagecodecs.jpeg8_encode(NOISE)
    damaged = stream[: len(stream) // 2] + stream[len(stream) - kept :]
    with pytest.raises(ToolkitError, match="cannot be read"):
        read(write_coded(tmp_path / "in", NOISE, syntax, [damaged]))


@each_lossless
@pytest.mark.parametrize(
    ("elements", "message"),
    [({"Rows": 32}, "another size"), ({"BitsAllocated": 8, "BitsStored": 8}, "have 12 bits")],
)
def test_a_stream_that_is_unlike_its_header_is_refused(tmp_path, syntax, elements, message):
    path = write_coded(tmp_path / "in", NOISE, syntax, [LOSSLESS[syntax](NOISE, 12)], **elements)
    with pytest.raises(ToolkitError, match=message):
        read(path)


def test_another_compression_is_named(tmp_path):
    with pytest.raises(ToolkitError, match=r"MPEG2 .* cannot decode"):
        read(write_coded(tmp_path / "in", NOISE, uid.MPEG2MPML, [bytes(64)]))


def test_only_compressed_files_need_imagecodecs(tmp_path, monkeypatch):
    streams = [imagecodecs.jpegls_encode(NOISE)]
    coded = write_coded(tmp_path / "coded", NOISE, uid.JPEGLSLossless, streams)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert np.array_equal(read(write_ct(tmp_path / "plain", NOISE))[0], NOISE)
    with pytest.raises(UnavailableError, match="pip install imagecodecs"):
        read(coded)
