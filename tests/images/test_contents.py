"""What is a picture, on which scale a model sees it, and which of its pixels stay as they are."""

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import pictures as p
import toolkit
from toolkit import ToolkitError
from toolkit.simulation.scenes import grain

GENERAL = {"runtime": "torch"}
CT = {"model": "ct-fast", "runtime": "torch"}


def denoised(folder, array, **options):
    number = len(list(folder.iterdir()))
    np.save(source := folder / f"{number}.npy", array)
    toolkit.denoise(source, output := folder / f"{number}-out.npy", **GENERAL | options)
    return np.load(output)


def chest():
    """Air, a body of fat and soft tissue, and a lung."""
    clean = -1000 + 900 * p.disc(28) + 140 * p.disc(24) - 880 * p.disc(9, (28, 24))
    return p.noisy(clean, 20, np.int16, planes=2)


@pytest.mark.parametrize("floor", [-1400, -1024])
@pytest.mark.parametrize("name", ["ct-dfds", "ct-fast"])
def test_means_hold_from_air_to_bone_whether_or_not_noise_is_clipped(name, floor):
    rng = np.random.default_rng(0)
    levels = (-1000, 40), (-900, 80), (-850, 40), (-500, 40), (40, 60), (400, 40), (1500, 60)
    with toolkit.load(name, runtime="torch") as denoise:
        for level, sigma in levels:
            noise = np.array([rng.normal(size=(96, 96)), grain(96, 96, rng)])
            before = (level + sigma * noise).clip(floor)
            after = denoise(before)
            assert np.abs((after - before).mean((1, 2))).max() < 2, level
            assert (after < level - 2.5 * sigma).mean() < 0.0006, level


def test_your_own_network_denoises_air_below_its_range_and_keeps_padding(user_models):
    before = p.noisy(np.full((64, 64), -1000), 40, np.int16)
    before[:, :8] = -2048
    after = toolkit.load(f"{user_models}:Blur", range=(-1024, 3072), runtime="torch")(before)
    assert (after[:, :8] == -2048).all() and after[4:-4, 16:-4].std() < 20
    assert abs((after - before)[4:-4, 16:-4].mean()) < 1


def test_a_range_that_misses_soft_tissue_needs_a_clamp(user_models):
    with pytest.raises(ToolkitError, match="add --clamp -1400 3071"):
        toolkit.load(f"{user_models}:Blur", range=(-500, -100))
    assert toolkit.load(f"{user_models}:Blur", range=(-160, 240)).spec.range == (-160, 240)


@pytest.mark.parametrize(
    ("place", "values"),
    [
        (np.s_[1, 1], 65535),
        (np.s_[1:5, 1:5], 65535),
        (np.s_[2, ::9], np.arange(8) * 8000 + 3000),
    ],
    ids=["pixel", "cluster", "scattered"],
)
def test_hot_pixels_stay_and_do_not_spoil_the_rest(tmp_path, place, values):
    clean = p.scene(100, 400)
    plain = p.noisy(clean, 20, np.uint16)
    hot = plain.copy()
    hot[place] = values
    after, rest = denoised(tmp_path, hot), hot == plain
    assert np.array_equal(after[place], hot[place])
    assert (after - clean)[rest].std() < 1.1 * (denoised(tmp_path, plain) - clean)[rest].std()


def test_sparse_spots_and_mere_noise_are_not_taken_for_defects(tmp_path):
    spot = 100 + 3000 * np.exp(-((np.indices((64, 64)) - 30) ** 2).sum(0) / 4.5)
    for clean in spot, np.full((64, 64), 500):
        before = p.noisy(clean, 100, np.int16)
        p.assert_denoised(denoised(tmp_path, before), before, clean)


@pytest.mark.parametrize("flavour", [{"imagej": True}, {"ome": True}, {}])
def test_a_dim_channel_has_its_own_scale(tmp_path, flavour):
    dim = p.noisy(p.scene(100, 200), 8, np.uint16, planes=3)
    stack = np.stack([p.noisy(p.scene(5000, 50000), 900, np.uint16, planes=3), dim], 1)
    tifffile.imwrite(tmp_path / "in.tif", stack, metadata={"axes": "ZCYX"}, **flavour)
    toolkit.denoise(tmp_path / "in.tif", tmp_path / "out.tif", **GENERAL)
    alone = denoised(tmp_path, dim)
    assert np.array_equal(tifffile.imread(tmp_path / "out.tif")[:, 1], alone)
    assert np.array_equal(denoised(tmp_path, stack)[:, 1], alone)


@pytest.mark.parametrize("padding", [-8192, -32768])
def test_ct_with_deep_padding_is_not_taken_for_another_picture(tmp_path, padding):
    with pytest.raises(ToolkitError, match=r"could be HU\.\nAdd --unit HU if"):
        denoised(tmp_path, np.where(p.disc(31), chest(), padding).astype(np.int16))


def test_ct_that_is_stored_with_an_offset_needs_a_rescale(tmp_path):
    stored = (chest() + 1024).clip(0).astype(np.uint16)
    for options in {}, CT | {"unit": "HU"}:
        with pytest.raises(ToolkitError, match="--rescale 1 -1024"):
            denoised(tmp_path, stored, **options)
    after = denoised(tmp_path, stored, unit="HU", rescale=(1, -1024), **CT)
    assert after[:, 36:44, 36:44].std() < 0.7 * stored[:, 36:44, 36:44].std()


def test_the_background_of_a_masked_volume_stays_zero_with_its_holes(tmp_path):
    inside = p.disc()
    inside[30, 40] = False
    clean, before = (picture * inside for picture in p.grey16(planes=2))
    after = denoised(tmp_path, before.astype(np.float32))
    assert not after[:, ~inside].any()
    p.assert_denoised(after, before, clean)


def test_zeros_among_few_photons_are_denoised(tmp_path):
    clean = 2.0 * p.disc()
    before = np.random.default_rng(0).poisson(clean).astype(np.float32)
    after = denoised(tmp_path, before, model="general")
    assert (after[p.disc(18)] > 0.5).all()
    assert after[p.disc(18)].mean() == pytest.approx(before[p.disc(18)].mean(), abs=0.15)


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "general"}, CT | {"unit": "HU"}, CT | {"unit": "HU", "rescale": (1, -1024)}],
)
def test_labels_are_left_alone_however_many(tmp_path, options):
    (tmp_path / "in").mkdir()
    many = np.random.default_rng(0).permutation(256).reshape(16, 16).repeat(4, 0).repeat(4, 1)
    volumes = {"image": p.grey16()[1], "mask": p.disc(), "atlas": many}
    for name, plane in volumes.items():
        image = nibabel.Nifti1Image(plane.T.astype(np.int16), np.eye(4))
        image.to_filename(tmp_path / f"in/{name}.nii")
    done = toolkit.denoise(tmp_path / "in", tmp_path / "out", **GENERAL | options)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["image.nii"]
    assert list(done.skipped.values()) == ["a mask or labels, not a picture"] * 2


def test_an_empty_mask_and_a_channel_of_labels_keep_their_values(tmp_path):
    assert not denoised(tmp_path, np.zeros((32, 32), np.float32), unit="HU", **CT).any()
    clean, before = p.grey16()
    stack = np.array([[before, 7 * p.disc() + 30 * p.disc(9)]], np.uint16)
    after = denoised(tmp_path, stack)
    p.assert_denoised(after[0, 0], before, clean)
    assert np.array_equal(after[0, 1], stack[0, 1])


def test_a_viewers_artwork_beside_a_study_is_left_out(tmp_path, smooth):
    p.save(p.series(p.grey16(2)[1], "MR"), tmp_path / "in/images")
    artwork = {"logo.png": 64, "program/top.png": 64, "small.png": 12}
    (tmp_path / "in/program").mkdir()
    (tmp_path / "in/program/start.exe").write_bytes(b"MZ")
    for name, side in (artwork | {"photo.png": 64}).items():
        Image.fromarray(p.grey8()[1][:side, :side]).save(tmp_path / "in" / name)
    done = toolkit.denoise(tmp_path / "in", tmp_path / "out", **smooth)
    assert all("icon or logo" in done.skipped[tmp_path / "in" / name] for name in artwork)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["images", "photo.png"]
