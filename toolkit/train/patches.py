"""Random training patches, from a pool of slices that is renewed as training goes on."""

from collections.abc import Callable

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.train.examples import Array
from toolkit.train.recipe import Recipe

BODY_HU = -500
BODY_TRIES = 20
POOL_SLICES = 128
POOL_SIDE = 768


class PatchSampler:
    """The seed and the step decide a batch, so a run needs no state of ours to resume.

    Of `world` processes, each takes its own part of the batch, from its own part of the pool.
    """

    def __init__(
        self,
        draw: Callable[[np.random.Generator], Array],
        recipe: Recipe,
        rank: int = 0,
        world: int = 1,
    ) -> None:
        self.draw, self.recipe = draw, recipe
        self.places = range(rank, recipe.batch, world)
        self.slots_each = max(1, POOL_SLICES // recipe.batch)
        self.pool: dict[tuple[int, int], tuple[int, Array]] = {}

    def batch(self, step: int, channels: int = 1) -> Array:
        """Return noisy and target as (2, batch, channels, patch, patch); channels are alike."""
        patches = [self._patch(step, place) for place in self.places]
        return np.stack(patches, axis=1)[:, :, None].repeat(channels, 2)

    def _patch(self, step: int, place: int) -> Array:
        recipe = self.recipe
        rng = np.random.default_rng([recipe.seed, 0, step, place])
        slot = int(rng.integers(self.slots_each))
        # The slots are renewed one after another.
        age = (step // recipe.patches_per_slice + slot) // self.slots_each
        if self.pool.get((place, slot), (None,))[0] != age:
            own = np.random.default_rng([recipe.seed, 1, age, place, slot])
            self.pool[place, slot] = age, self._bounded(self.draw(own), own)
        return self._augment(self._crop(self.pool[place, slot][1], rng), rng)

    def _bounded(self, pair: Array, rng: np.random.Generator) -> Array:
        if min(pair.shape[1:]) < self.recipe.patch:
            raise ToolkitError(
                f"A slice is {pair.shape[1:]}, smaller than the patch of {self.recipe.patch}.\n"
                "Lower `patch` in the recipe."
            )
        side = max(POOL_SIDE, self.recipe.patch)
        y, x = (rng.integers(max(length - side, 0) + 1) for length in pair.shape[1:])
        return np.ascontiguousarray(pair[:, y : y + side, x : x + side])

    def _crop(self, pair: Array, rng: np.random.Generator) -> Array:
        side = self.recipe.patch
        # Half of a CT slice is air, where there is little to learn.
        for _ in range(BODY_TRIES if rng.random() < self.recipe.body_share else 1):
            y, x = (rng.integers(length - side + 1) for length in pair.shape[1:])
            if pair[1, y + side // 2, x + side // 2] > BODY_HU:
                break
        return pair[:, y : y + side, x : x + side]

    def _augment(self, pair: Array, rng: np.random.Generator) -> Array:
        # Both act on low and full alike, which keeps the ratio of their noise, and so the dose.
        if rng.random() < self.recipe.gain_share:
            pair = pair * rng.uniform(*self.recipe.gain)
        if rng.random() < self.recipe.shift_share:
            pair = pair + rng.uniform(*self.recipe.shift_hu)
        pair = np.rot90(pair, int(rng.integers(4)), axes=(1, 2))
        return pair[:, ::-1] if rng.integers(2) else pair
