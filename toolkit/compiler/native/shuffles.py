"""Finds what a chain of reshapes, transposes and gathers comes to, by following each element.

Exporters write pixel unshuffle and channel shuffle as such chains, through tensors that are no map.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from toolkit.compiler.native import layers
from toolkit.compiler.native.axes import Tensor
from toolkit.compiler.native.graph import Array
from toolkit.errors import NotCovered

MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Gather")


class Shuffled(NamedTuple):
    """For each element, its place in the flattened `source`."""

    source: Tensor
    places: Array

    @staticmethod
    def of(source: Tensor) -> "Shuffled":
        count = math.prod(source.shape)
        places = np.arange(count, dtype=np.min_scalar_type(count))
        return Shuffled(source, places.reshape(source.shape))

    def recognised(self) -> "Tensor | Shuffled":
        original, places = Shuffled.of(self.source).places, self.places
        with suppress(NotCovered):
            if places.size == original.size and (places.ravel() == original.ravel()).all():
                return self.source.reshaped(places.shape)
            node, (n, c, h, w) = self.source.as_("nchw"), original.shape
            block = h // places.shape[2] if places.ndim == 4 else 0
            if not block or h % block or w % block or places.size != original.size:
                return self
            blocks = original.reshape(n, c, h // block, block, w // block, block)
            plain = blocks.transpose(0, 3, 5, 1, 2, 4).reshape(n, -1, h // block, w // block)
            order = (places[0, :, :1, 0] == plain[0, :, 0, 0]).argmax(1)
            if np.array_equal(plain[:, order], places):
                node = layers.space_to_depth(node, block) if block > 1 else node
                return Tensor(layers.reorder(node, order), n, tuple("nchw"))
        return self
