"""A before, after and difference picture."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

SOFT_TISSUE_HU = (-160, 240)
DIFFERENCE_HU = (-50, 50)
DIFFERENCE_SHARE = (-0.05, 0.05)
MIN_PANEL = 512


def save_preview(
    before: NDArray[np.float32], after: NDArray[np.float32], unit: str | None, path: Path
) -> None:
    """Write two (H, W) slices, in HU or from 0 to 1, and what was removed, as one PNG."""
    window, difference = (SOFT_TISSUE_HU, DIFFERENCE_HU) if unit else ((0, 1), DIFFERENCE_SHARE)
    panels = (
        ("Before", before, window),
        ("After", after, window),
        ("Removed", before - after, difference),
    )
    zoom = max(1, MIN_PANEL // max(before.shape))
    grey = np.hstack([np.interp(image, ends, (0, 255)) for _, image, ends in panels])
    picture = Image.fromarray(grey.round().astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1))
    draw = ImageDraw.Draw(picture)
    for i, (title, _, (low, high)) in enumerate(panels):
        corner = (i * before.shape[1] * zoom + 8, 6)
        label = f"{title}, {low} to {high} {unit or 'of the range'}"
        draw.text(corner, label, fill=255, stroke_width=2, stroke_fill=0, font_size=16)
    picture.save(path, "PNG")
