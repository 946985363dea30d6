"""K-SVD denoising (Elad and Aharon, IEEE TIP 2006), on scikit-learn's matching pursuit."""

import warnings

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from toolkit.errors import require
from toolkit.networks.baselines.classical import Classical, Plane
from toolkit.networks.layers import check_positive

PATCH, ATOMS_A_SIDE = 8, 16
GAIN = 1.15
# The weight of the patches against the noisy pixel, for a sigma of 1 on a scale of 0 to 255.
TRUST = 0.034 * 255
# Codes are dense, so the image is coded a strip at a time.
STRIP_PATCHES = 2**15


class KSVD(Classical):
    """Learns a dictionary from up to `patches` of the noisy image itself."""

    def __init__(
        self, sigma: float | None = None, iterations: int = 10, patches: int = 65_000
    ) -> None:
        super().__init__(sigma)
        check_positive(iterations=iterations, patches=patches)
        require("sklearn.linear_model", "ksvd")
        self.iterations, self.patches = iterations, patches

    def denoise(self, plane: Plane, sigma: float) -> Plane:
        windows = sliding_window_view(plane, (PATCH, PATCH))
        down, across = windows.shape[:2]
        tolerance = (GAIN * sigma * PATCH) ** 2
        picked = np.random.default_rng(0).permutation(down * across)[: self.patches]
        atoms = self._learn(_centred(windows[np.divmod(picked, across)]), tolerance)
        total, count = np.zeros_like(plane), np.zeros_like(plane)
        rows = max(STRIP_PATCHES // across, 1)
        for top in range(0, down, rows):
            strip = windows[top : top + rows]
            details = _code(_centred(strip), atoms, tolerance) @ atoms
            clean = details.reshape(strip.shape) + strip.mean((2, 3), keepdims=True)
            for y, x in np.ndindex(PATCH, PATCH):
                place = np.s_[top + y : top + y + len(strip), x : x + across]
                total[place] += clean[..., y, x]
                count[place] += 1
        return (plane + TRUST * sigma * total) / (1 + TRUST * sigma * count)

    def _learn(self, patches: Plane, tolerance: float) -> Plane:
        waves = np.cos(np.outer(np.arange(ATOMS_A_SIDE), np.arange(PATCH)) * np.pi / ATOMS_A_SIDE)
        waves[1:] -= waves[1:].mean(1, keepdims=True)
        waves /= np.linalg.norm(waves, axis=1, keepdims=True)
        atoms = np.asarray(np.kron(waves, waves), np.float64)
        patches = patches[(patches**2).sum(1) > tolerance]
        for _ in range(self.iterations):
            codes = _code(patches, atoms, tolerance)
            residual = patches - codes @ atoms
            for atom, weights in zip(atoms, codes.T, strict=True):
                if len(users := np.flatnonzero(weights)):
                    share = residual[users] + np.outer(weights[users], atom)
                    # Its first right singular vector, from the small side.
                    atom[:] = np.linalg.eigh(share.T @ share)[1][:, -1]
                    residual[users] = share - np.outer(share @ atom, atom)
        return atoms


def _centred(windows: Plane) -> Plane:
    patches = windows.reshape(-1, PATCH**2)
    return np.asarray(patches - patches.mean(1, keepdims=True))


def _code(patches: Plane, atoms: Plane, tolerance: float) -> Plane:
    """The pursuit always takes one atom, so patches that need none are kept from it."""
    norms = (patches**2).sum(1)
    codes, busy = np.zeros((len(patches), len(atoms))), norms > tolerance
    if busy.any():
        pursue = require("sklearn.linear_model", "ksvd").orthogonal_mp_gram
        # It warns where the atoms run out, and gives the best that it found.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            codes[busy] = pursue(
                atoms @ atoms.T, atoms @ patches[busy].T, tol=tolerance, norms_squared=norms[busy]
            ).T
    return codes
