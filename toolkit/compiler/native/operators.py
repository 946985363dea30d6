"""ONNX's operators, each as a function of its inputs and attributes.

An input is a Tensor if it depends on the image, and otherwise an array. The annotations say which
the function covers, and an attribute that it does not name is not covered either.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from toolkit.artifacts import SWIN_WEIGHTS
from toolkit.compiler.native import graph, layers
from toolkit.compiler.native.axes import Tensor, elementwise
from toolkit.compiler.native.graph import Array, Extent, Node, Pair, Taps, pointwise
from toolkit.compiler.native.layers import add, multiply
from toolkit.errors import NotCovered
from toolkit.kernels.cpu.elementwise import FUNCTIONS

Operand = Tensor | Array
NO_PADS, ONES = (0, 0, 0, 0), (1, 1)


def _need(covered: object, otherwise: str) -> None:
    if not covered:
        raise NotCovered(otherwise)


def _image(x: Tensor, node: Node, bias: Array | None = None) -> Tensor:
    return Tensor(node if bias is None else add(node, bias), x.batch, tuple("nchw"))


def conv(
    x: Tensor,
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    pads: Sequence[int] = NO_PADS,
    strides: Pair = ONES,
    dilations: Pair = ONES,
    kernel_shape: Any = None,
) -> Tensor:
    node = x.as_("nchw")
    return _image(
        x, layers.convolution(layers.pad(node, pads), weight, group, strides, dilations), bias
    )


def conv_transpose(
    x: Tensor,
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    pads: Sequence[int] = NO_PADS,
    strides: Pair = ONES,
    dilations: Pair = ONES,
    output_padding: Pair = (0, 0),
    kernel_shape: Any = None,
) -> Tensor:
    node = x.as_("nchw")
    height, width = (
        (node.shape[i] - 1) * strides[i]
        + (weight.shape[2 + i] - 1) * dilations[i]
        + (1 + output_padding[i] - pads[i] - pads[2 + i])
        for i in (0, 1)
    )
    cut, size = (pads[0], pads[1]), (height, width)
    node = layers.transposed_convolution(node, weight, group, strides, dilations, cut, size)
    return _image(x, node, bias)


def mat_mul(x: Tensor, weight: Array) -> Tensor:
    _need(weight.ndim == 2, "its weights are not one matrix")
    return x.with_channels(-1, graph.conv(x.node, weight.T[..., None, None]))


def gemm(
    x: Tensor,
    weight: Array,
    bias: Array | None = None,
    *,
    transB: int = 0,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    y = mat_mul(x, alpha * (weight.T if transB else weight))
    return y if bias is None else elementwise("Add", y, beta * bias)


def max_pool(
    x: Tensor,
    *,
    kernel_shape: Pair,
    pads: Sequence[int] = NO_PADS,
    strides: Pair = ONES,
    dilations: Pair = ONES,
) -> Tensor:
    _need(dilations == ONES or not any(pads), "it is both padded and dilated")
    # A copy of the edge changes no maximum.
    seen = layers.taps(layers.pad(x.as_("nchw"), pads, "edge"), kernel_shape, strides, dilations)
    return _image(x, reduce(partial(pointwise, "Max"), seen))


def average_pool(
    x: Tensor,
    *,
    kernel_shape: Pair,
    pads: Sequence[int] = NO_PADS,
    strides: Pair = ONES,
    dilations: Pair = ONES,
    count_include_pad: int = 0,
) -> Tensor:
    _need(count_include_pad or not any(pads), "it leaves its padding out of the count")
    seen = layers.taps(layers.pad(x.as_("nchw"), pads), kernel_shape, strides, dilations)
    return _image(x, pointwise("Div", reduce(add, seen), len(seen)))


def global_average_pool(x: Tensor) -> Tensor:
    return _image(x, layers.mean(x.as_("nchw"), "hw"))


def pad(
    x: Tensor,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    node, ends = x.as_("nchw"), np.zeros((2, 4), int)
    ends[:, slice(None) if axes is None else axes] = pads.reshape(2, -1)
    _need(not ends[:, :2].any(), "it pads the batch or the channels")
    _need(ends.min() >= 0 if mode != "constant" else not value, "it crops, or fills with a number")
    return _image(x, layers.pad(node, ends[:, 2:].ravel().tolist(), mode))


def slice_(
    x: Tensor, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Tensor:
    start, step, shape = [0, 0, 0], [1, 1, 1], list(x.node.shape)
    for i, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        kept = range(x.shape[axis])[starts[i] : ends[i] : 1 if steps is None else steps[i]]
        if kept != range(x.shape[axis]):
            place = "hwc".find(x.letter(axis))
            _need(place >= 0 and kept and kept.step > 0, "it cuts the batch, or goes backwards")
            start[place], step[place], shape[place] = kept.start, kept.step, len(kept)
    _need(step[2] == 1, "it skips channels")
    node = graph.view(x.node, Extent(*shape), (start[0], start[1], start[2]), (step[0], step[1]))
    return replace(x, node=node)


def split(
    x: Tensor, sizes: Array | None = None, *, axis: int = 0, num_outputs: int = 1
) -> list[Tensor]:
    cuts = np.cumsum(
        [0, *([-(-x.shape[axis] // num_outputs)] * num_outputs if sizes is None else sizes)]
    )
    return [
        slice_(x, cuts[i : i + 1], cuts[i + 1 :], np.array([axis])) for i in range(len(cuts) - 1)
    ]


def concat(*parts: Tensor, axis: int) -> Tensor:
    node = graph.concat([part.node for part in parts])
    (axes, *others) = {part.with_channels(axis, node).axes for part in parts}
    _need(not others, "its inputs differ in what their axes are")
    return Tensor(node, parts[0].batch, axes)


def _by_channel_first(block: int, channels: int) -> Array:
    """For each channel in the order of `layers.depth_to_space`, its place in PyTorch's order."""
    return np.arange(channels).reshape(-1, block * block).T.ravel()


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    node = x.as_("nchw")
    if mode == "CRD":
        node = layers.reorder(node, _by_channel_first(blocksize, node.shape.channels))
    size = node.shape.height * blocksize, node.shape.width * blocksize
    return _image(x, layers.depth_to_space(node, (blocksize, blocksize), size))


def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    node = layers.space_to_depth(x.as_("nchw"), blocksize)
    if mode == "CRD":
        node = layers.reorder(node, _by_channel_first(blocksize, node.shape.channels).argsort())
    return _image(x, node)


def resize(
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    extrapolation_value: float = 0,
) -> Tensor:
    node, old = x.as_("nchw"), np.array(x.shape)
    if sizes is None:
        assert scales is not None
        sizes, strides = (old * scales).astype(int), 1 / scales
    else:
        strides = (old / sizes).astype(np.float32)
    _need(tuple(sizes[:2]) == x.shape[:2], "it resizes the batch or the channels")

    def taps(axis: int) -> Taps:
        i, last = np.arange(sizes[axis], dtype=np.float32), old[axis] - 1
        centres = (i + 0.5) * strides[axis] - 0.5
        place = {
            "asymmetric": i * strides[axis],
            "half_pixel": centres,
            "pytorch_half_pixel": centres * (len(i) > 1),
            "align_corners": i * np.float32(last / max(len(i) - 1, 1)),
        }.get(coordinate_transformation_mode)
        _need(place is not None, f"its coordinates are {coordinate_transformation_mode}")
        place = np.asarray(place)[:, None]
        if mode == "nearest":
            _need(nearest_mode != "ceil", "it rounds up")
            rounded = {
                "floor": np.floor(place),
                "round_prefer_floor": np.ceil(place - 0.5),
                "round_prefer_ceil": np.floor(place + 0.5),
            }
            return Taps(rounded[nearest_mode].clip(0, last).astype(int))
        near = np.floor(place) + (np.arange(2) if mode == "linear" else np.arange(-1, 3))
        d, a = abs(near - place), cubic_coeff_a
        cubic = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
        return Taps(near.clip(0, last).astype(int), 1 - d if mode == "linear" else cubic)

    return _image(x, graph.resample(node, taps(2), taps(3)))


def batch_normalization(
    x: Tensor,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0,
) -> Tensor:
    gain = scale / np.sqrt(var.astype(np.float64) + epsilon)
    return x.with_channels(1, add(multiply(x.node, gain), bias - mean * gain))


def instance_normalization(
    x: Tensor, scale: Array, bias: Array, *, epsilon: float = 1e-5
) -> Tensor:
    return _image(x, multiply(layers.normalize(x.as_("nchw"), "hw", epsilon), scale), bias)


def layer_normalization(
    x: Tensor,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    letters = "".join(x.axes[axis:])
    _need("n" not in letters, "it mixes the images of a batch")
    y = elementwise("Mul", replace(x, node=layers.normalize(x.node, letters, epsilon)), scale)
    return y if bias is None else elementwise("Add", y, bias)


def reduction(
    how: Callable[[Node, str], Node], x: Tensor, axes: Array, *, keepdims: int = 1
) -> Tensor:
    gone = {axis % len(x.axes) for axis in axes.ravel().tolist()}
    letters = "".join(x.axes[axis] for axis in gone)
    _need(gone and "n" not in letters, "it mixes the images of a batch")
    kept = tuple(axis for i, axis in enumerate(x.axes) if keepdims or i not in gone)
    return Tensor(how(x.node, letters), x.batch, kept)


def transpose(x: Tensor, *, perm: Sequence[int]) -> Tensor:
    return replace(x, axes=tuple(x.axes[i] for i in perm))


def _outline(x: Tensor) -> Array:
    return np.broadcast_to(np.False_, x.shape)


def reshape(x: Tensor, shape: Array, *, allowzero: int = 0) -> Tensor:
    sizes = [size or x.shape[i] for i, size in enumerate(shape.tolist())]
    return x.reshaped(_outline(x).reshape(sizes).shape)


def squeeze(x: Tensor, axes: Array | None = None) -> Tensor:
    return x.reshaped(_outline(x).squeeze(None if axes is None else tuple(axes.ravel())).shape)


def unsqueeze(x: Tensor, axes: Array) -> Tensor:
    return x.reshaped(np.expand_dims(_outline(x), tuple(axes.ravel())).shape)


def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    _need(to == TensorProto.FLOAT, "it is to another type than float32")
    return x


def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    return elementwise(
        "Clip", x, -math.inf if low is None else low, math.inf if high is None else high
    )


def power(x: Tensor, exponent: Array) -> Tensor:
    forms: dict[float, Any] = {
        2: ("Mul", x, x),
        1: ("Identity", x),
        0.5: ("Sqrt", x),
        -1: ("Reciprocal", x),
    }
    _need(exponent.size == 1 and exponent.item() in forms, "its exponent is not 2, 1, 0.5 or -1")
    return elementwise(*forms[exponent.item()])


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return elementwise("Gelu", x)
    inner = multiply(x.node, add(multiply(multiply(x.node, x.node), 0.044715), 1))
    return swish(x, replace(x, node=inner), alpha=math.sqrt(8 / math.pi))


def swish(x: Tensor, gate: Tensor | None = None, *, alpha: float = 1) -> Tensor:
    return elementwise("Mul", x, elementwise("Sigmoid", elementwise("Mul", gate or x, alpha)))


def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return elementwise("PRelu", x, alpha)


def elu(x: Tensor, *, alpha: float = 1) -> Tensor:
    below = multiply(add(pointwise("Exp", x.node), -1), alpha)
    return replace(x, node=pointwise("Where", x.node, x.node, below))


def _plain(function: str, *operands: Operand) -> Tensor:
    _need(function not in ("Max", "Min") or len(operands) == 2, "it does not have two inputs")
    return elementwise(function, *operands)


def swin_blocks(
    x: Tensor, *weights: Array, window: int, shifts: Sequence[int], eps: Sequence[float]
) -> Tensor:
    node = graph.stored(x.as_("nhwc"))
    _need(not node.shape.height % window and not node.shape.width % window, "a window is cut off")
    for i, shift in enumerate(shifts):
        w = dict(zip(SWIN_WEIGHTS, weights[i * len(SWIN_WEIGHTS) :], strict=False))
        qkv = np.hstack([w["q"], w["k"], w["v"]]).T, np.pad(w["q_bias"], (0, 2 * len(w["q"])))
        linear = (qkv, *((w[name].T, w[f"{name}_bias"]) for name in ("proj", "fc1", "fc2")))
        facts: Any = {"position": w["position"], "window": window, "shift": shift, "eps": eps[i]}
        node = graph.Swin(node.shape, (node,), layers=linear, **facts)
    return replace(x, node=node)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_plain, name) for name in FUNCTIONS},
    "AveragePool": average_pool,
    "BatchNormalization": batch_normalization,
    "Cast": cast,
    "Clip": clip,
    "Concat": concat,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DepthToSpace": depth_to_space,
    "Elu": elu,
    "Gelu": gelu,
    "Gemm": gemm,
    "GlobalAveragePool": global_average_pool,
    "InstanceNormalization": instance_normalization,
    "LayerNormalization": layer_normalization,
    "LeakyRelu": leaky_relu,
    "MatMul": mat_mul,
    "MaxPool": max_pool,
    "Pad": pad,
    "Pow": power,
    "ReduceMean": partial(reduction, layers.mean),
    "ReduceSum": partial(reduction, layers.total),
    "Reshape": reshape,
    "Resize": resize,
    "Shape": shape,
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": squeeze,
    "Swish": swish,
    "Transpose": transpose,
    "Unsqueeze": unsqueeze,
}
