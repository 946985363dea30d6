"""The layers of neural networks, in terms of the graph's few kinds of node."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product

import numpy as np

from toolkit.compiler.native import graph
from toolkit.compiler.native.graph import Array, Extent, Node, Pair, Taps, pointwise

add = partial(pointwise, "Add")
multiply = partial(pointwise, "Mul")


def pad(x: Node, pads: Sequence[int], mode: str = "constant") -> Node:
    """Add so many pixels at the top, left, bottom and right. `mode` is as in NumPy."""
    (top, left, bottom, right), (height, width, channels) = pads, x.shape
    if mode == "constant" or not any(pads):
        shape = Extent(top + height + bottom, left + width + right, channels)
        return graph.view(x, shape, (-top, -left, 0))
    rows, columns = (
        Taps(np.pad(np.arange(side), ends, mode)[:, None])  # type: ignore[call-overload]
        for side, ends in ((height, (top, bottom)), (width, (left, right)))
    )
    return graph.resample(x, rows, columns)


def taps(x: Node, size: Sequence[int], stride: Pair, dilation: Pair) -> list[Node]:
    """What each tap of a sliding window sees."""
    height, width = (
        (x.shape[i] - (size[i] - 1) * dilation[i] - 1) // stride[i] + 1 for i in (0, 1)
    )
    shape, places = Extent(height, width, x.shape.channels), product(*map(range, size))
    return [graph.view(x, shape, (i * dilation[0], j * dilation[1], 0), stride) for i, j in places]


def convolution(x: Node, weight: Array, groups: int, stride: Pair, dilation: Pair) -> Node:
    if groups == 1 or not groups == len(weight) == x.shape.channels:
        return graph.conv(x, weight, groups, stride, dilation)
    # A depthwise convolution is elementwise, and so fuses with whatever follows.
    seen = taps(x, weight.shape[2:], stride, dilation)
    return reduce(add, map(multiply, seen, weight.reshape(groups, -1).T))


def transposed_convolution(
    x: Node, weight: Array, groups: int, stride: Pair, dilation: Pair, cut: Pair, size: Pair
) -> Node:
    """An ordinary one, with a set of channels for each pixel that a stride puts between two.

    `cut` is what the padding takes from the top and the left, and `size` is that of the result.
    """
    weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    weight = weight.reshape(-1, *weight.shape[2:])
    if stride == (1, 1):
        reach = [(weight.shape[2 + i] - 1) * dilation[i] for i in (0, 1)]
        shape = Extent(size[0] + reach[0], size[1] + reach[1], x.shape.channels)
        x = graph.view(x, shape, (cut[0] - reach[0], cut[1] - reach[1], 0))
        return convolution(x, weight[..., ::-1, ::-1], groups, stride, dilation)
    picks, starts, sides = [], [], []
    for count, step, gap, lost, side in zip(
        weight.shape[2:], stride, dilation, cut, size, strict=True
    ):
        offsets = np.arange(-(((count - 1) * gap - lost) // step), (step - 1 + lost) // step + 1)
        tap = np.arange(step)[:, None] + lost - offsets * step
        picks.append(tap[..., None] == np.arange(count) * gap)
        starts.append(int(offsets[0]))
        sides.append(-(-side // step) + len(offsets) - 1)
    phases = np.einsum("ocij,pai,qbj->pqocab", merge_groups(weight, groups), *picks, optimize=True)
    x = graph.view(x, Extent(sides[0], sides[1], x.shape.channels), (starts[0], starts[1], 0))
    return depth_to_space(graph.conv(x, phases.reshape(-1, *phases.shape[3:])), stride, size)


def merge_groups(weight: Array, count: int) -> Array:
    """Make one group of `count` groups, with zeros between them."""
    blocks = weight.reshape(count, -1, 1, *weight.shape[1:])
    merged: Array = blocks * np.eye(count, dtype=weight.dtype)[:, None, :, None, None, None]
    return merged.reshape(len(weight), -1, *weight.shape[2:])


def depth_to_space(x: Node, block: Pair, size: Pair) -> Node:
    """The channels of `x` are ordered by row in the block, then column, then output channel."""
    (down, across), (y, column) = block, map(np.arange, size)
    rows = Taps(y[:, None] // down)
    columns = Taps((column // across * down * across + column % across)[:, None])
    channels = x.shape.channels // (down * across)
    return graph.resample(x, rows, columns, channels, y % down * across)


def space_to_depth(x: Node, block: int) -> Node:
    """The reverse of `depth_to_space`."""
    one_hot = np.eye(block * block * x.shape.channels, dtype=np.float32)
    weight = one_hot.reshape(len(one_hot), block, block, -1).transpose(0, 3, 1, 2)
    return graph.conv(x, weight, stride=(block, block), exact=True)


def reorder(x: Node, order: Array) -> Node:
    """Permute the channels, if possible in the weights of the layer that makes them."""
    if x.shape.channels == 1 or (order == np.arange(len(order))).all():
        return x
    if isinstance(x, graph.Constant):
        return graph.constant(x.values[order])
    if isinstance(x, graph.Conv) and x.groups == 1:
        return replace(x, weight=x.weight[order])
    if isinstance(x, graph.Pointwise) and all(isinstance(y, graph.Constant) for y in x.inputs[1:]):
        return replace(x, inputs=tuple(reorder(y, order) for y in x.inputs))
    return graph.conv(x, np.eye(len(order), dtype=np.float32)[order, :, None, None], exact=True)


def total(x: Node, axes: str) -> Node:
    """Sum over some of h, w and c. Row by row, rounding stays small on large images."""
    for axis, name in (("w", "width"), ("h", "height")):
        if axis in axes and getattr(x.shape, name) > 1:
            x = graph.Sum(x.shape._replace(**{name: 1}), (graph.stored(x),))
    if "c" in axes and x.shape.channels > 1:
        x = graph.conv(x, np.ones((1, x.shape.channels, 1, 1), np.float32), exact=True)
    return x


def mean(x: Node, axes: str) -> Node:
    summed = total(x, axes)
    return pointwise("Div", summed, np.prod(x.shape) / np.prod(summed.shape))


def normalize(x: Node, axes: str, eps: float) -> Node:
    x = pointwise("Sub", x, mean(x, axes))
    deviation = pointwise("Sqrt", add(mean(multiply(x, x), axes), eps))
    return multiply(x, pointwise("Reciprocal", deviation))
