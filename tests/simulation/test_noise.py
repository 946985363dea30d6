import numpy as np
import pydicom
import pytest
from scipy.ndimage import uniform_filter
from skimage.transform import radon

import toolkit
from helpers import cli, write_ct
from toolkit import ToolkitError, ToolkitWarning
from toolkit.simulation import ct
from toolkit.simulation.noises import add_noise
from toolkit.simulation.projector import Projector

Y, X = np.ogrid[-64:64, -64:64]
WATER = np.where(np.hypot(Y, X) < 56, 0, -1000).astype(np.float32)
MIDDLE = np.s_[40:88, 40:88]


def test_projections_equal_scikit_images_and_reconstruct_the_image():
    blob = np.exp(-((Y - 12) ** 2 / 90 + (X + 20) ** 2 / 40)).astype(np.float32)
    projector = Projector(blob.shape, pixel_mm=0.8, views=180, bin_mm=0.8)
    sinogram = projector.project(blob)
    expected = 0.8 * radon(blob * (np.hypot(Y, X) < 60), -np.arange(180.0)).T
    assert np.abs(np.roll(sinogram, 64, 1)[:, :128] - expected).max() < 0.01 * expected.max()
    assert np.abs(projector.reconstruct(sinogram, np.ones_like) - blob).max() < 0.005


def test_noise_follows_the_dose_the_kernel_and_the_patients_width():
    def spread(dose, kernel="smooth", hu=WATER, pixel_mm=2):
        low = ct.Scanner(hu, pixel_mm).at_dose(dose, ct.KERNELS[kernel], np.random.default_rng(0))
        assert abs(low[MIDDLE].mean()) < 1
        return low[MIDDLE].std()

    assert spread(1) == 0
    # Quantum noise alone gives the root of 3, and the electronics add a little.
    assert 3**0.5 < spread(0.25) / spread(0.5) < 1.85
    assert spread(0.25, "sharp") > 2 * spread(0.25)
    assert spread(0.25, pixel_mm=3) > 1.3 * spread(0.25)


def statistics(noise, body):
    """The standard deviation, and the mean frequency of the radial spectrum."""
    window = np.outer(*[np.hanning(64)] * 2)
    corners = [np.s_[y : y + 64, x : x + 64] for y in range(0, 449, 32) for x in range(0, 449, 32)]
    patches = [noise[c] - np.average(noise[c], weights=window) for c in corners if body[c].all()]
    power = (np.abs(np.fft.fft2(np.array(patches) * window)) ** 2).sum(0)
    rings = np.rint(np.hypot(*np.meshgrid(*[np.fft.fftfreq(64)] * 2)) * 64).astype(int).ravel()
    radial = (np.bincount(rings, power.ravel()) / np.bincount(rings))[:32]
    return noise[body].std(), (np.arange(32) * radial).sum() / radial.sum()


@pytest.mark.parametrize("kernel", ["B30f", "D45f"])
def test_a_quarter_dose_matches_the_real_one_of_a_patient_that_it_was_not_fitted_to(data, kernel):
    ratios = []
    with np.load(data / "ct_pairs/L192.npz") as pairs:
        for i in np.flatnonzero(pairs["kernel"] == kernel):
            low, full = (pairs[key][i].astype(np.float32) for key in ("low", "full"))
            scanner = ct.Scanner(full, pairs["pixel_mm"][i])
            made = scanner.at_dose(0.25, scanner.own_kernel(), np.random.default_rng(i))
            body = uniform_filter(full, 5) > -700
            ratios.append(np.divide(*(statistics(x - full, body) for x in (made, low))))
    print(kernel, np.mean(ratios, 0), np.min(ratios, 0), np.max(ratios, 0))
    assert np.mean(ratios, 0) == pytest.approx([1, 1], abs=0.15)


@pytest.mark.parametrize(
    ("kind", "level", "mean", "spread"),
    [
        ("gaussian", 0.25, 0.25, 0.1),
        ("speckle", 0.25, 0.25, 0.025),
        ("poisson", 0.25, 0.25, 0.05),
        ("rician", 0, 0.1 * (np.pi / 2) ** 0.5, 0.1 * (2 - np.pi / 2) ** 0.5),
    ],
)
def test_each_kind_of_noise_has_its_distribution(kind, level, mean, spread):
    noisy = add_noise(np.full((300, 300), level, np.float32), kind, 25.5, np.random.default_rng(0))
    assert (noisy.mean(), noisy.std()) == pytest.approx((mean, spread), rel=0.01)


def test_the_command_writes_a_new_series_that_a_seed_decides(tmp_path, identity):
    stored = WATER.astype(np.int16)
    stored[:4] = -2000
    write_ct(tmp_path / "in", stored, PixelSpacing=[2, 2], PixelPaddingValue=-2000)
    done = cli("simulate", tmp_path / "in", "-o", tmp_path / "a", "--dose", "0.25")
    assert done.returncode == 0 and "too little soft tissue or noise" in done.stderr
    for name, seed in ("b", 0), ("c", 1):
        toolkit.simulate(tmp_path / "in", tmp_path / name, dose=0.25, kernel="smooth", seed=seed)
    a, b, c = (pydicom.dcmread(tmp_path / name) for name in "abc")
    assert a.PixelData == b.PixelData != c.PixelData
    assert (a.pixel_array[:4] == -2000).all() and a.pixel_array[MIDDLE].std() > 3
    assert a.SeriesDescription == "Simulated" and "0.25 of the dose" in a.DerivationDescription
    with np.testing.assert_no_warnings():
        toolkit.denoise(tmp_path / "a", tmp_path / "d", **identity)
    with pytest.warns(ToolkitWarning, match="already denoised"):
        toolkit.denoise(tmp_path / "d", tmp_path / "e", **identity)


def test_other_images_get_sigma_on_their_own_scale_and_bad_wishes_are_named(tmp_path):
    np.save(tmp_path / "in.npy", np.full((200, 200), 128, np.uint8))
    toolkit.simulate(tmp_path / "in.npy", tmp_path / "out.npy", sigma=25)
    assert np.load(tmp_path / "out.npy").std() == pytest.approx(25, rel=0.02)
    for options, words in [
        ({}, "No noise is asked for"),
        ({"dose": 25}, "share of the scan's own"),
        ({"dose": 0.25}, "--dose is for CT"),
        ({"dose": 0.25, "unit": "HU"}, "Add --pixel-mm"),
        ({"sigma": 5, "unit": "HU"}, "Give --dose"),
        ({"sigma": 5, "noise": "pink"}, "Choose from: gaussian"),
    ]:
        with pytest.raises(ToolkitError, match=words):
            toolkit.simulate(tmp_path / "in.npy", tmp_path / "bad.npy", **options)
