"""BM3D (Dabov et al., IEEE TIP 2007), by Tampere University's `bm3d` package."""

import numpy as np

from toolkit.errors import require
from toolkit.networks.baselines.classical import Classical, Plane


class BM3D(Classical):
    def __init__(self, sigma: float | None = None) -> None:
        super().__init__(sigma)
        require("bm3d", "bm3d")

    def denoise(self, plane: Plane, sigma: float) -> Plane:
        return np.asarray(require("bm3d", "bm3d").bm3d(plane, sigma))
