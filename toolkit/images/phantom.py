"""Synthetic CT slices that hold what breaks exported models: noise, air, metal and padding."""

import numpy as np
from numpy.typing import NDArray

from toolkit.spec import FLOOR_HU, Shape

AIR_HU = -1000
PADDING_HU = (-2000, -3024, -1500)
# Centre (y, x) and half-axes (y, x) as shares of the half image, then HU.
ELLIPSES = (
    (0.0, 0.0, 0.72, 0.92, -100),  # fat
    (0.0, 0.0, 0.62, 0.82, 45),  # soft tissue
    (-0.1, -0.42, 0.36, 0.25, -820),  # lung
    (-0.15, 0.4, 0.25, 0.2, 180),  # contrast agent
    (0.4, 0.0, 0.15, 0.15, 1300),  # bone
    (0.3, 0.45, 0.08, 0.08, 3071),  # metal, saturating a 12-bit scale
    (0.3, -0.3, 0.06, 0.06, 9000),  # metal on an extended scale
)


def phantom(shape: Shape, seed: int = 0) -> NDArray[np.float32]:
    """Return a batch in whole HU. No two of its images are alike, and none is symmetric."""
    rng = np.random.default_rng(seed)
    batch, channels, height, width = shape
    y, x = np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width)
    images = np.full((batch * channels, height, width), AIR_HU, np.float32)
    for i, image in enumerate(images):
        for cy, cx, ry, rx, hu in ELLIPSES:
            dy, dx = rng.uniform(-0.05, 0.05, 2)
            image[((y - cy - dy) / ry) ** 2 + ((x - cx - dx) / rx) ** 2 < 1] = hu
        noise = rng.normal(0, rng.uniform(15, 60), (height + 1, width + 1))
        # Reconstruction correlates neighbouring pixels.
        image += (noise[1:, 1:] + noise[:-1, 1:] + noise[1:, :-1] + noise[:-1, :-1]) / 2
        np.maximum(image.round(), FLOOR_HU, out=image)
        # Passed-through pixels prove little, so two corners keep real ones.
        image[(x**2 + y**2 > 1.1) & (x * y > 0)] = PADDING_HU[i % len(PADDING_HU)]
    return images.reshape(shape)
