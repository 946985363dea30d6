"""Random training patches from paired slices."""

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import ToolkitError
from toolkit.images.pairs import Pairs
from toolkit.train.recipe import Recipe

BODY_HU = -500
BODY_TRIES = 20


class PatchSampler:
    """Draw flipped, turned and augmented patches; the same recipe draws the same ones."""

    def __init__(self, patients: list[Pairs], recipe: Recipe) -> None:
        for patient in patients:
            if min(patient.low.shape[1:]) < recipe.patch:
                raise ToolkitError(
                    f"The slices of {patient.name} are {patient.low.shape[1:]}, smaller than the "
                    f"patch of {recipe.patch}.\nLower `patch` in the recipe."
                )
        self.slices = [pair for p in patients for pair in zip(p.low, p.full, strict=True)]
        self.recipe = recipe
        self.rng = np.random.default_rng(recipe.seed)

    def batch(self) -> NDArray[np.float32]:
        """Return low and full as (2, batch, 1, patch, patch), in HU."""
        patches = [self._augment(self._crop()) for _ in range(self.recipe.batch)]
        return np.stack(patches, axis=1)[:, :, None]

    def _crop(self) -> NDArray[np.float32]:
        low, full = self.slices[self.rng.integers(len(self.slices))]
        side = self.recipe.patch
        # Half of a CT slice is air, where there is little to learn.
        for _ in range(BODY_TRIES if self.rng.random() < self.recipe.body_share else 1):
            y, x = (self.rng.integers(length - side + 1) for length in full.shape)
            if full[y + side // 2, x + side // 2] > BODY_HU:
                break
        return np.stack([image[y : y + side, x : x + side] for image in (low, full)])

    def _augment(self, pair: NDArray[np.float32]) -> NDArray[np.float32]:
        # Both act on low and full alike, which keeps the ratio of their noise, and so the dose.
        if self.rng.random() < self.recipe.gain_share:
            pair = pair * self.rng.uniform(*self.recipe.gain)
        if self.rng.random() < self.recipe.shift_share:
            pair = pair + self.rng.uniform(*self.recipe.shift_hu)
        pair = np.rot90(pair, int(self.rng.integers(4)), axes=(1, 2))
        return pair[:, ::-1] if self.rng.integers(2) else pair
