"""Synthetic CT slices that hold what breaks exported models: noise, air, metal and padding.

A `phantom` is one body. A `scene` is random, and harder than scans: more edges, metal and noise.
"""

import numpy as np
from numpy.typing import NDArray

from toolkit.spec import FLOOR_HU, PADDING_BELOW_HU, Shape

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
# Air, lung, fat, soft tissue, contrast agent, bone and metal.
TISSUES_HU = np.array(
    [(-1000, -990), (-900, -600), (-120, -60), (10, 80), (100, 400), (400, 2000), (2500, 4000)]
)
Kind = tuple[tuple[float, ...], int, int]
"""How common each tissue is, the pixels for each shape, and the largest radius."""
BODY: Kind = (0.15, 0.12, 0.18, 0.22, 0.12, 0.15, 0.06), 600, 48
# Metal beside air drives a network hardest, and is too rare in a body to show how hard.
CLUTTER: Kind = (0.3, 0.05, 0.05, 0.1, 0.05, 0.15, 0.3), 150, 16
SMALLEST_RADIUS = 0.6
BACKGROUNDS_HU = (40, AIR_HU, -100, -800)
NOISE_HU = (25, 60, 5, 120, 12, 40, 80)


def scene(shape: Shape, seed: int, kind: Kind = BODY) -> NDArray[np.float32]:
    """Return a batch in whole HU. Consecutive seeds go through the backgrounds and noise levels."""
    batch, channels, height, width = shape
    count = batch * channels
    images = [_image(height, width, seed * count + i, kind) for i in range(count)]
    return np.array(images, np.float32).reshape(shape)


def _image(height: int, width: int, seed: int, kind: Kind) -> NDArray[np.float64]:
    rng = np.random.default_rng(seed)
    image = draw(height, width, BACKGROUNDS_HU[seed % len(BACKGROUNDS_HU)], kind, rng)
    image = blurred(image, rng.uniform(0.2, 1.2))
    image += NOISE_HU[seed % len(NOISE_HU)] * grain(height, width, rng)
    clipped = seed // len(BACKGROUNDS_HU) % 2
    image = np.maximum(image.round(), FLOOR_HU if clipped else PADDING_BELOW_HU)
    if seed % 3 == 2:  # The edge of the scan field.
        y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
        image[np.hypot(y, x) > rng.uniform(0.9, 1.2)] = rng.choice(PADDING_HU)
    return image


def draw(
    height: int, width: int, background_hu: float, kind: Kind, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Ellipses with hard edges, and no noise."""
    image = np.full((height, width), background_hu, np.float64)
    shares, pixels_each, largest = kind
    shapes = height * width // pixels_each + 4
    # From organs down to single pixels, the small ones on top.
    radii = SMALLEST_RADIUS * (largest / SMALLEST_RADIUS) ** rng.random(shapes)
    for radius in sorted(radii, reverse=True):
        row, column, reach = int(rng.integers(height)), int(rng.integers(width)), int(radius) + 1
        top, left = max(row - reach, 0), max(column - reach, 0)
        box = image[top : row + reach, left : column + reach]
        down, across = np.indices(box.shape)
        turned = (down + top - row + 1j * (across + left - column)) * 1j ** rng.uniform(0, 2)
        inside = np.hypot(turned.real, turned.imag / rng.uniform(0.15, 1)) < radius
        box[inside] = rng.uniform(*rng.choice(TISSUES_HU, p=shares))
    return image


def blurred(image: NDArray[np.float64], cutoff: float) -> NDArray[np.float64]:
    """`cutoff` is in cycles per pixel."""
    frequency = np.hypot(np.fft.fftfreq(len(image))[:, None], np.fft.rfftfreq(image.shape[1]))
    return np.fft.irfft2(np.fft.rfft2(image) * np.exp(-((frequency / cutoff) ** 2)), image.shape)


def grain(height: int, width: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Streaky noise of unit size, which rises with frequency up to a kernel's cut-off."""
    fy, fx = np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)
    frequency = np.hypot(fy, fx)
    streaks = 1 + rng.uniform(0, 0.9) * np.cos(2 * np.arctan2(fy, fx) + rng.uniform(0, 2 * np.pi))
    gain = np.sqrt(frequency * streaks) * np.exp(-((frequency / rng.uniform(0.15, 0.7)) ** 2))
    noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(height, width))) * gain, (height, width))
    return np.asarray(noise / noise.std())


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
