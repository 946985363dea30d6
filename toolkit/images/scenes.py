"""Random CT-like images, to calibrate and test reduced precision on.

They are meant to be harder than scans: more edges, more metal, and noise of every kind.
"""

import numpy as np
from numpy.typing import NDArray

from toolkit.images.phantom import AIR_HU, PADDING_HU
from toolkit.spec import FLOOR_HU, PADDING_BELOW_HU, Shape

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
