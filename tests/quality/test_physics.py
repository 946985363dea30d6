"""Each measure against a case whose answer is known."""

import numpy as np
import pytest
from scipy import ndimage, stats

from toolkit.errors import silent
from toolkit.quality import observer, spectrum
from toolkit.quality.intervals import jackknife, mean_interval
from toolkit.quality.resolution import RodEdge, falls_to
from toolkit.reporting.evidence import measure
from toolkit.reporting.physics import run_physics
from toolkit.simulation.phantoms import KERNEL, Phantoms


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("pixel_mm", [0.4, 1.3])
def test_white_noise_has_a_flat_spectrum_that_integrates_to_its_variance(pixel_mm, rng):
    structure = 500 * rng.standard_normal((200, 32, 32))
    repeats = structure + 20 * rng.standard_normal((4, 200, 32, 32))
    nps = spectrum.power_spectrum(spectrum.noise_of(repeats), pixel_mm).mean((0, 1))
    assert nps.sum() / (32 * pixel_mm) ** 2 == pytest.approx(20**2, rel=0.01)
    assert spectrum.ring_means(nps)[1:] == pytest.approx((20 * pixel_mm) ** 2, rel=0.06)


def test_a_wave_shows_at_its_own_frequency():
    wave = np.cos(2 * np.pi * 0.25 * np.arange(64) * 0.5) * np.ones((64, 1))
    rings = spectrum.ring_means(spectrum.power_spectrum(wave, 0.5))
    assert spectrum.ring_frequencies(64, 0.5)[rings.argmax()] == 0.25


@pytest.mark.parametrize(("sigma_mm", "contrast"), [(0.4, 100), (0.8, -1000), (1.5, 10)])
def test_a_gaussian_blur_gives_its_analytic_mtf(sigma_mm, contrast):
    offsets = (np.arange(101) - 50) * 0.66
    distances = np.hypot(offsets[:, None], offsets)
    # A blurred disc is the chance that a Gaussian around each point falls inside it.
    disc = stats.ncx2.cdf((15 / sigma_mm) ** 2, 2, (distances / sigma_mm) ** 2)
    edge = RodEdge(distances, 15, 10, 0.66)
    ttf = edge.transfer(edge.spread(40 + contrast * disc))
    assert ttf == pytest.approx(np.exp(-2 * (np.pi * sigma_mm * edge.frequencies) ** 2), abs=0.015)
    half = np.sqrt(np.log(2) / 2) / (np.pi * sigma_mm)
    assert falls_to(0.5, edge.frequencies, ttf) == pytest.approx(half, rel=0.02)


@pytest.mark.parametrize("expected", [0, 0.7, 2.5])
def test_the_observer_gives_the_analytic_index_in_white_noise(expected, rng):
    offsets = np.arange(21) - 10
    signal = np.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * 2.2**2)).ravel()
    signal *= expected * 15 / np.linalg.norm(signal)
    present, absent = 15 * rng.standard_normal((2, 500, 12, 21 * 21))
    channels = observer.laguerre_gauss(21, 7)
    found = observer.detectability((present + signal) @ channels, absent @ channels)
    assert found == pytest.approx(expected, abs=0.06)


def test_the_observers_error_bars_cover_the_truth_as_often_as_they_claim(rng):
    def index(scans):
        return [observer.detectability(scans + 1.2 / 5**0.5, scans)]

    found = [jackknife(index, rng.standard_normal((20, 13, 5)))[0] for _ in range(60)]
    assert np.mean([abs(each.mean - 1.2) <= each.margin for each in found]) >= 0.85
    spread = np.std([each.mean for each in found])
    assert np.mean([each.margin for each in found]) == pytest.approx(2.1 * spread, rel=0.3)


def test_the_jackknife_of_a_mean_is_students_interval(rng):
    values = rng.standard_normal(9)
    (found,) = jackknife(lambda some: [some.mean()], values)
    assert found.margin == pytest.approx(mean_interval(values).margin)


@pytest.mark.parametrize(
    ("goal", "shift", "verdict"),
    [
        ("lower", 3, "worse"),
        ("higher", 3, "better"),
        ("unchanged", -3, "worse"),
        ("lower", 0.5, "no clear change"),
        (13.0, 3, "better"),
        (13.0, 9, "worse"),
    ],
)
def test_a_verdict_follows_the_goal(goal, shift, verdict):
    scans = np.array([[10, 10 + shift]] * 5, float)
    assert measure("noise", "", "", np.mean, scans, goal, least=1).verdict == verdict


def test_a_change_within_its_margin_is_none():
    scans = np.array([[0, 30], [0, -20], [0, 5]], float)
    assert measure("noise", "", "", np.mean, scans, "lower").verdict == "no clear change"


def test_a_phantom_holds_the_values_and_areas_that_it_claims():
    phantoms = Phantoms((256, 300))
    image = phantoms.drawn(phantoms.water, phantoms.rods)
    found = [image[disc.row, disc.column] for disc in phantoms.rods]
    assert found == pytest.approx([disc.hu for disc in phantoms.rods], abs=0.05)
    assert (image[128, 150], image[0, 0]) == pytest.approx((0, -1000), abs=0.05)
    for disc in phantoms.inserts[:4]:
        total = phantoms.drawn(np.zeros(image.shape), [disc]).sum() * phantoms.pixel_mm**2
        assert total == pytest.approx(disc.hu * np.pi * disc.diameter_mm**2 / 4, rel=0.01)


def study(denoise):
    physics, _ = run_physics(denoise, (256, 256), 0.25, 8, None, silent)
    return physics, {each.name: each for each in physics.measures}


def test_a_known_blur_and_offset_are_reported_as_they_are():
    physics, found = study(lambda image: ndimage.gaussian_filter(image, 1.0) + 6)
    frequencies = np.linspace(0, 0.4, 4000)
    blur = np.exp(-2 * (np.pi * physics.pixel_mm * frequencies) ** 2)
    for contrast in ("+25", "+955"):
        ttf = found[f"TTF 50% at {contrast} HU"]
        expected = [falls_to(0.5, frequencies, KERNEL(frequencies) * gain) for gain in (1, blur)]
        assert [ttf.before.mean, ttf.after.mean] == pytest.approx(expected, rel=0.03)
        assert ttf.verdict == "worse"
    rod = found["The +120 HU rod"]
    assert (rod.before.mean, rod.after.mean) == pytest.approx((120, 126), abs=0.2)
    assert rod.verdict == found["Mean frequency of the noise in water"].verdict == "worse"
    assert found["Noise in water"].verdict == "better"
    # Four times the photons halve the noise.
    gains = [curve.before[-1] / curve.before[1] for curve in physics.curves if curve.before_margin]
    assert np.mean(gains) == pytest.approx(2, rel=0.2)


def test_a_model_that_erases_everything_is_worse_and_still_has_figures():
    physics, found = study(np.zeros_like)
    assert all(np.isfinite([m.after.mean, m.after.margin]).all() for m in physics.measures)
    lost = [m for m in physics.measures if m.topic in ("resolution", "detectability")]
    assert {(m.after.mean, m.verdict) for m in lost} == {(0, "worse")}
    assert found["Contrast of 3 mm at 14 HU"].verdict == "worse"
