"""LPIPS (Zhang et al. 2018), through its library. This has never run with AlexNet's weights."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from toolkit.errors import UnavailableError, first_line, require


class Lpips:
    def __init__(self) -> None:
        try:
            self._network = require("lpips", "lpips").LPIPS(net="alex", verbose=False)
        except (OSError, RuntimeError) as error:
            raise UnavailableError(
                f"LPIPS needs torchvision and AlexNet's weights, which cannot be had here "
                f"({first_line(error)}).\nPut the weights in PyTorch's hub cache, or drop --lpips."
            ) from error

    def __call__(
        self, image: NDArray[Any], truth: NDArray[Any], window: tuple[float, float]
    ) -> float:
        """Compare two (H, W) images as grey pictures of `window`."""
        pictures = np.interp([image, truth], window, (-1, 1)).astype(np.float32)
        a, b = torch.from_numpy(pictures)[:, None, None].expand(-1, 1, 3, -1, -1)
        with torch.no_grad():
            return float(self._network(a, b))
