"""Whole training slices: real pairs, simulated ones and drawn ones."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from toolkit.datasets.patients import Case, Sample, centre
from toolkit.errors import ToolkitError
from toolkit.simulation import ct, scenes
from toolkit.simulation.noises import add_noise
from toolkit.simulation.scenes import AIR_HU
from toolkit.spec import FLOOR_HU, PADDING_BELOW_HU
from toolkit.train.recipe import Recipe

Array = NDArray[np.float32]
Teacher = Callable[[Array], Array]

READ_SLICES = 256
SMOOTHING_PIXELS = (0.4, 0.9)
DRAWN_SIDE = 256
# Sparse like a phantom, and now and then as busy as a body.
DRAWN_PIXELS_EACH = (600, 8000)
DRAWN_NOISE_HU = (5, 120)
# Soft tissue, lung, air and bone.
DRAWN_BACKGROUNDS_HU = ((-120, 100), (-950, -500), (AIR_HU - 20, AIR_HU + 20), (-500, 2000))
# Of simulated and drawn slices, so many have their noise clipped at -1024 HU.
CLIPPED_SHARE = 0.5
# Clipping moves the mean of what is darker than this. It is measured over so many pixels.
DARK_HU, MEAN_PIXELS = -700, 8


class Examples:
    """Makes (2, H, W): a noisy slice and its target. The generator decides everything."""

    def __init__(self, cases: Sequence[Case], recipe: Recipe, teacher: Teacher | None) -> None:
        self.recipe, self.teacher = recipe, teacher
        self.all = [(case, i) for case in cases for i in range(case.count)]
        self.paired = [(case, i) for case, i in self.all if case.paired]
        self.simulated_share = 1 - len(self.paired) / len(self.all)
        if recipe.simulated_share is not None:
            self.simulated_share = recipe.simulated_share
        if not self.paired and self.simulated_share < 1:
            raise ToolkitError(
                "The recipe asks for real pairs, but the data has none.\n"
                "Remove `simulated_share`, or see docs/training.md for how pairs are laid out."
            )
        self._read = functools.lru_cache(READ_SLICES)(lambda case, i: case.read(i))

    def draw(self, rng: np.random.Generator) -> Array:
        recipe = self.recipe
        if rng.random() < recipe.drawn_share:
            return self._drawn(rng)
        simulated = rng.random() < self.simulated_share
        places = self.all if simulated else self.paired
        if recipe.shares:
            parts = [[place for place in places if place[0].is_(name)] for name in recipe.include]
            shares = np.multiply(recipe.shares, [bool(part) for part in parts])
            places = parts[rng.choice(len(parts), p=shares / shares.sum())]
        sample: Sample = self._read(*places[rng.integers(len(places))])
        images = np.stack([sample.full] if simulated else [sample.low, sample.full])
        padding = images[-1] < PADDING_BELOW_HU
        images[:, padding] = FLOOR_HU
        if rng.random() < recipe.smoothed_share:
            images = ndimage.gaussian_filter(images, rng.uniform(*SMOOTHING_PIXELS), axes=(1, 2))
        if simulated:
            images = self.degrade(images[0], sample.pixel_mm, rng)
        if images.shape[1:] == padding.shape:
            images[:, padding] = FLOOR_HU
        if recipe.crop is not None:
            images = centre(images, recipe.crop)
        if self.teacher is not None:
            images[1] += recipe.teacher_share * (self.teacher(images[0]) - images[1])
        return _keeping_means(images) if recipe.unit == "HU" else images

    def degrade(self, clean: Array, pixel_mm: float, rng: np.random.Generator) -> Array:
        recipe = self.recipe
        if (zoom := _log_uniform(recipe.zoom, rng)) != 1:
            clean, pixel_mm = ndimage.zoom(clean, zoom, order=3, mode="reflect"), pixel_mm / zoom
        if recipe.unit == "none":
            kind = recipe.noise[rng.integers(len(recipe.noise))]
            return np.stack([add_noise(clean, kind, rng.uniform(*recipe.sigma), rng), clean])
        scanner = ct.Scanner(clean, pixel_mm)
        kernel = scanner.own_kernel() or ct.KERNELS["smooth"]
        dose, clip = _log_uniform(recipe.dose, rng), rng.random() < CLIPPED_SHARE
        return np.stack([scanner.at_dose(dose, kernel, rng, clip=clip), clean])

    def _drawn(self, rng: np.random.Generator) -> Array:
        """They teach that hard edges and flat areas are not noise. Some have none at all."""
        side = max(DRAWN_SIDE, self.recipe.patch)
        kind = scenes.BODY[0], int(_log_uniform(DRAWN_PIXELS_EACH, rng)), side // 2
        background = DRAWN_BACKGROUNDS_HU[rng.integers(len(DRAWN_BACKGROUNDS_HU))]
        clean = scenes.draw(side, side, rng.uniform(*background), kind, rng)
        if rng.random() < 0.4:
            clean = scenes.blurred(clean, rng.uniform(0.2, 0.8))
        noise = (
            scenes.grain(side, side, rng) if rng.random() < 0.7 else rng.normal(size=clean.shape)
        )
        noise *= _log_uniform(DRAWN_NOISE_HU, rng) * (rng.random() < 0.75)
        # A full dose holds this share of a low dose's noise.
        kept = _log_uniform(self.recipe.dose, rng)
        floor = FLOOR_HU if rng.random() < CLIPPED_SHARE else PADDING_BELOW_HU
        pair = np.array([clean + noise, clean + kept * noise], np.float32)
        return _keeping_means(pair.clip(floor))


def _keeping_means(pair: Array) -> Array:
    """Give the target the noisy slice's local mean in lung and air.

    Clipping brightens the noisier of the two more. A network that learnt to undo that would darken
    the scans that are not clipped.
    """
    dark = ndimage.uniform_filter(pair.mean(0), 3) < DARK_HU
    gap, share = ndimage.gaussian_filter(
        np.array([dark * (pair[0] - pair[1]), dark], np.float32), MEAN_PIXELS, axes=(1, 2)
    )
    pair[1, dark] += gap[dark] / share[dark]
    return pair


def _log_uniform(ends: tuple[float, float], rng: np.random.Generator) -> float:
    low, high = ends
    return float(low * (high / low) ** rng.random())
