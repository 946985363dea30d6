"""What the axes of an ONNX tensor are. Transposing or reshaping a map then only renames them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from toolkit.compiler.native import graph
from toolkit.compiler.native.graph import Array, Node
from toolkit.errors import NotCovered


@dataclass(frozen=True)
class Tensor:
    """Each of its `axes` spells what it spans, of n, c, h and w. What has size 1 is left out."""

    node: Node
    batch: int
    axes: tuple[str, ...]

    def __post_init__(self) -> None:
        sizes = self.sizes
        kept = ("".join(letter for letter in axis if sizes[letter] > 1) for axis in self.axes)
        object.__setattr__(self, "axes", tuple(kept))

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip("nhwc", (self.batch, *self.node.shape), strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[letter] for letter in axis) for axis in self.axes)

    def as_(self, order: str) -> Node:
        """The map, for an operator that takes its axes in this order."""
        if self.axes != Tensor(self.node, self.batch, tuple(order)).axes:
            raise NotCovered(f"its input is not in the order {order.upper()}")
        return self.node

    def letter(self, axis: int) -> str:
        """What one axis is. An axis of size 1 is told by its place in NCHW."""
        if len(self.axes[axis]) == 1:
            return self.axes[axis]
        self.as_("nchw")
        return "nchw"[axis]

    def with_channels(self, axis: int, node: Node) -> "Tensor":
        """For an operator that takes the channels along `axis`, and gives those of `node`."""
        if self.axes[axis] != "c" * (self.node.shape.channels > 1):
            raise NotCovered("it does not act along the channels")
        axes = list(self.axes)
        axes[axis] = "c"
        return Tensor(node, self.batch, tuple(axes))

    def reshaped(self, shape: Sequence[int]) -> "Tensor":
        letters, axes = list("".join(self.axes)), []
        for size in shape:
            axis = ""
            while letters and math.prod(self.sizes[letter] for letter in axis) < size:
                axis += letters.pop(0)
            axes.append(axis)
        result = replace(self, axes=tuple(axes))
        if letters or result.shape != tuple(shape):
            raise NotCovered("it splits an axis")
        return result


def elementwise(function: str, *operands: Tensor | Array | float) -> Tensor:
    """With NumPy's broadcasting. A constant may vary along the channels alone."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    spelled = [x.axes for x in tensors]
    for x in operands:
        if not isinstance(x, Tensor):
            spelled.append(tuple("c" * (size > 1) for size in np.shape(x)))
    rank = max(map(len, spelled))
    axes = [
        set(axis) - {""}
        for axis in zip(*(("",) * (rank - len(s)) + s for s in spelled), strict=True)
    ]
    letters = "".join("".join(axis) for axis in axes)
    if any(len(axis) > 1 for axis in axes) or len(set(letters)) < len(letters):
        raise NotCovered("its inputs differ in what their axes are")
    node = graph.pointwise(function, *(x.node if isinstance(x, Tensor) else x for x in operands))
    return Tensor(node, tensors[0].batch, tuple(map("".join, axes)))
