"""A before, after and difference picture."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

SOFT_TISSUE_HU = (-160, 240)
DIFFERENCE_HU = (-50, 50)
MIN_PANEL = 512


def save_preview(before: NDArray[np.float32], after: NDArray[np.float32], path: Path) -> None:
    """Write two (H, W) slices in HU, and what was removed, side by side as a PNG."""
    panels = (
        ("Before", before, SOFT_TISSUE_HU),
        ("After", after, SOFT_TISSUE_HU),
        ("Removed", before - after, DIFFERENCE_HU),
    )
    zoom = max(1, MIN_PANEL // max(before.shape))
    grey = np.hstack([np.interp(image, window, (0, 255)) for _, image, window in panels])
    picture = Image.fromarray(grey.round().astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1))
    draw = ImageDraw.Draw(picture)
    for i, (title, _, (low, high)) in enumerate(panels):
        corner = (i * before.shape[1] * zoom + 8, 6)
        label = f"{title}, {low} to {high} HU"
        draw.text(corner, label, fill=255, stroke_width=2, stroke_fill=0, font_size=16)
    picture.save(path, "PNG")
