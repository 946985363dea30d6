"""The compiler's own form of a network: a few kinds of node, each a feature map of one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import NotCovered

Array = NDArray[Any]
Pair = tuple[int, int]


class Extent(NamedTuple):
    height: int
    width: int
    channels: int


@dataclass(frozen=True, eq=False)
class Node:
    """A node without inputs is the image."""

    shape: Extent
    inputs: tuple["Node", ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Node):
    """One number, or one for each channel."""

    values: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Pointwise(Node):
    """An input with a single row, column or channel is broadcast."""

    function: str


@dataclass(frozen=True, eq=False, kw_only=True)
class View(Node):
    """Every `step`th pixel from the row, column and channel `start`. Beyond the input are zeros.

    It costs nothing: whoever reads it reads its input instead.
    """

    start: tuple[int, int, int] = (0, 0, 0)
    step: Pair = (1, 1)


@dataclass(frozen=True, eq=False)
class Concat(Node):
    """Of channels."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Node):
    """Of its inputs side by side, without padding or bias. An `exact` one only moves values."""

    weight: Array
    groups: int
    stride: Pair
    dilation: Pair
    exact: bool


class Taps(NamedTuple):
    """For each output along one axis, (outputs, taps): the inputs it takes, and their weights."""

    sources: Array
    weights: Array | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Resample(Node):
    """Columns count pixels of the output's size, and each row adds its own `skips` to them."""

    rows: Taps
    columns: Taps
    skips: Array | int = 0


@dataclass(frozen=True, eq=False)
class Sum(Node):
    """Along the one axis, down or across, that has become a single pixel."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Swin(Node):
    """`layers` are the weights and biases of qkv, the projection and the MLP."""

    layers: tuple[tuple[Array, Array], ...]
    position: Array
    window: int
    shift: int
    eps: float


def in_order(output: Node) -> list[Node]:
    """All that `output` needs, each after its inputs."""
    inputs, pending = {}, [output]
    while pending:
        if (node := pending.pop()) not in inputs:
            inputs[node] = node.inputs
            pending += node.inputs
    return list(TopologicalSorter(inputs).static_order())


def constant(values: Array | float) -> Constant:
    array = np.asarray(values, np.float32).ravel()
    return Constant(Extent(1, 1, len(array)), values=array)


def pointwise(function: str, *operands: Node | Array | float) -> Node:
    inputs = tuple(x if isinstance(x, Node) else constant(x) for x in operands)
    shape = Extent(*np.broadcast_shapes(*(x.shape for x in inputs)))
    return Pointwise(shape, inputs, function=function)


def concat(parts: Sequence[Node]) -> Node:
    flat = tuple(x for part in parts for x in (part.inputs if isinstance(part, Concat) else [part]))
    channels = sum(part.shape.channels for part in flat)
    return Concat(flat[0].shape._replace(channels=channels), flat) if flat[1:] else flat[0]


def view(x: Node, shape: Extent, start: tuple[int, int, int], step: Pair = (1, 1)) -> Node:
    if (shape, start, step) == (x.shape, (0, 0, 0), (1, 1)):
        return x
    if isinstance(x, Concat) and shape.channels == x.shape.channels:
        shapes = (shape._replace(channels=part.shape.channels) for part in x.inputs)
        return concat([view(p, s, start, step) for p, s in zip(x.inputs, shapes, strict=True)])
    if not isinstance(x, View):
        return View(shape, (x,), start=start, step=step)
    for axis in (0, 1):
        # Where this one pads, the two are one view only if the other has cut nothing off.
        pads = start[axis] < 0 or start[axis] + (shape[axis] - 1) * step[axis] >= x.shape[axis]
        end = x.start[axis] + x.shape[axis] * x.step[axis]
        if pads and (x.start[axis] > 0 or end < x.inputs[0].shape[axis]):
            return View(shape, (pointwise("Identity", x),), start=start, step=step)
    y, across, c = (x.start[i] + start[i] * (*x.step, 1)[i] for i in range(3))
    steps = x.step[0] * step[0], x.step[1] * step[1]
    return View(shape, x.inputs, start=(y, across, c), step=steps)


def stored(x: Node) -> Node:
    """The same values in a map of their own."""
    return pointwise("Identity", x) if isinstance(x, View) else x


def conv(
    x: Node,
    weight: Array,
    groups: int = 1,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    *,
    exact: bool = False,
) -> Node:
    def unbroken(part: Node) -> Node:
        whole = isinstance(part, View) and part.shape.channels == part.inputs[0].shape.channels
        return part if whole and part.step == (1, 1) else stored(part)  # type: ignore[attr-defined]

    height, width = (
        (x.shape[i] - (weight.shape[2 + i] - 1) * dilation[i] - 1) // stride[i] + 1 for i in (0, 1)
    )
    if min(height, width) < 1 or weight.shape[1] * groups != x.shape.channels:
        raise NotCovered("a convolution does not fit its input")
    return Conv(
        Extent(height, width, len(weight)),
        tuple(map(unbroken, x.inputs if isinstance(x, Concat) else [x])),
        weight=weight,
        groups=groups,
        stride=stride,
        dilation=dilation,
        exact=exact,
    )


def resample(x: Node, rows: Taps, columns: Taps, channels: int = 0, skips: Array | int = 0) -> Node:
    shape = Extent(len(rows.sources), len(columns.sources), channels or x.shape.channels)
    return Resample(shape, (stored(x),), rows=rows, columns=columns, skips=skips)
