"""3x3 convolutions with what surrounds them: bias, ReLU, skip, concatenation and Haar's wavelet.

Each program computes a tile of 8x16 pixels. A map's height is a multiple of 8.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from toolkit.kernels.launch import Launch

STEP = 16
"""Tensor cores take rows and columns in such steps."""


def pack(conv: nn.Conv2d, maps: int = 1) -> tuple[Tensor, Tensor]:
    """Weights as (maps, 3, 3, C, outputs), for an input that is so many maps concatenated."""
    assert conv.bias is not None
    weights = conv.weight.unflatten(1, (maps, -1)).permute(1, 3, 4, 2, 0)
    return weights.half().contiguous(), conv.bias.clone()


def pack_head(conv: nn.Conv2d, filters: Tensor) -> tuple[Tensor, Tensor]:
    """`conv` of the bands that 2x2 `filters` give, as one 6x6 convolution with a stride of 2."""
    assert conv.bias is not None
    weights = torch.einsum("obyx,bij->yixjo", conv.weight, filters[:, 0]).flatten(0, 3)
    return F.pad(weights, [0, 0, 0, -len(weights) % STEP]).half().contiguous(), conv.bias.clone()


def pack_tail(conv: nn.Conv2d, filters: Tensor) -> tuple[Tensor, Tensor]:
    """`conv` and the inverse transform, as a convolution whose outputs are 2x2 pixels."""
    assert conv.bias is not None
    mixing = F.pad(filters.flatten(1), [0, STEP - 4])
    weights = torch.einsum("bcyx,bp->yxcp", conv.weight, mixing)
    return weights.half().contiguous(), conv.bias @ mixing


def conv3(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    *,
    relu: bool = False,
    skip: Tensor | None = None,
    beside: Tensor | None = None,
) -> Launch:
    """Convolve `x`, or its concatenation with `beside`; then apply ReLU, or add `skip`."""
    # `x` also stands in for what the kernel will not read.
    inputs = (x, x if beside is None else beside, x if skip is None else skip, weights, bias)
    options = {"BESIDE": beside is not None, "RELU": relu, "SKIP": skip is not None}
    return _launch(_conv3, inputs, torch.empty_like(x), x.shape, options)


def head(image: Tensor, weights: Tensor, bias: Tensor) -> Launch:
    """From float32 (N, 1, 2H, 2W) to (N, H, W, C)."""
    n, _, h, w = image.shape
    target = image.new_empty((n, h // 2, w // 2, len(bias)), dtype=torch.float16)
    return _launch(_head, (image, weights, bias), target, target.shape, {})


def tail(x: Tensor, weights: Tensor, bias: Tensor) -> Launch:
    """From (N, H, W, C) to float32 (N, 1, 2H, 2W)."""
    n, h, w, _ = x.shape
    target = x.new_empty((n, 1, 2 * h, 2 * w), dtype=torch.float32)
    return _launch(_tail, (x, weights, bias), target, x.shape, {})


def _launch(
    kernel: object,
    inputs: tuple[Tensor, ...],
    target: Tensor,
    shape: torch.Size,
    options: dict[str, bool],
) -> Launch:
    n, h, w, c = shape
    if h % 8:
        raise ValueError(f"the kernels take heights that are multiples of 8, not {h}")
    tiles = n * h // 8 * triton.cdiv(w, 16)
    return Launch(kernel, tiles, (*inputs, h, w, target), {"C": c, **options}, warps=8, stages=3)


@triton.jit(do_not_specialize=["height", "width"])
def _conv3(
    source: tl.tensor,
    beside: tl.tensor,
    skip: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    target: tl.tensor,
    C: tl.constexpr,
    BESIDE: tl.constexpr,
    RELU: tl.constexpr,
    SKIP: tl.constexpr,
) -> None:
    row, y, x = _tile(height, width)
    channel = tl.arange(0, C)
    places, real = (row * width + x) * C + channel[None, :], x < width
    total = tl.zeros((128, C), tl.float32)
    total = _add_taps(total, source + places, weights, y, x, height, width, C, C)
    if BESIDE:
        total = _add_taps(total, beside + places, weights + 9 * C * C, y, x, height, width, C, C)
    total += tl.load(bias + channel)[None, :]
    if RELU:
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
    if SKIP:
        total += tl.load(skip + places, real, 0.0).to(tl.float32)
    tl.store(target + places, total.to(tl.float16), real)


@triton.jit(do_not_specialize=["height", "width"])
def _head(
    image: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    target: tl.tensor,
    C: tl.constexpr,
) -> None:
    row, y, x = _tile(height, width)
    channel = tl.arange(0, C)
    total = tl.zeros((128, C), tl.float32)
    for start in range(0, 36, 16):
        tap = start + tl.arange(0, 16)
        down, across = (tap // 6 - 2)[None, :], (tap % 6 - 2)[None, :]
        inside = _inside(2 * y + down, 2 * x + across, 2 * height, 2 * width) & (down < 4)
        patch = tl.load(image + (2 * row + down) * 2 * width + 2 * x + across, inside, 0.0)
        filters = tl.load(weights + tap[:, None] * C + channel[None, :])
        total = tl.dot(patch.to(tl.float16), filters, total)
    total += tl.load(bias + channel)[None, :]
    tl.store(target + (row * width + x) * C + channel[None, :], total.to(tl.float16), x < width)


@triton.jit(do_not_specialize=["height", "width"])
def _tail(
    source: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    image: tl.tensor,
    C: tl.constexpr,
) -> None:
    row, y, x = _tile(height, width)
    centres = source + (row * width + x) * C + tl.arange(0, C)[None, :]
    total = _add_taps(tl.zeros((128, 16), tl.float32), centres, weights, y, x, height, width, C, 16)
    corner = tl.arange(0, 16)[None, :]
    places = (2 * row + corner // 2) * 2 * width + 2 * x + corner % 2
    tl.store(image + places, total + tl.load(bias + corner), (x < width) & (corner < 4))


@triton.jit
def _tile(height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's pixels as columns: the row in the batch, the row in its image, and x."""
    tile, across, pixel = tl.program_id(0), (width + 15) // 16, tl.arange(0, 128)[:, None]
    top = tile // across * 8
    return top + pixel // 16, top % height + pixel // 16, tile % across * 16 + pixel % 16


@triton.jit
def _inside(y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    # Without a sign, negative is too large: one comparison tests both ends.
    return (y.to(tl.uint32) < height.to(tl.uint32)) & (x.to(tl.uint32) < width.to(tl.uint32))


@triton.jit
def _add_taps(
    total: tl.tensor,
    centres: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """Add the nine matrix products of a 3x3 convolution with zero padding."""
    first = weights + tl.arange(0, C)[:, None] * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    for tap in range(9):
        down, across = tap // 3 - 1, tap % 3 - 1
        inside = _inside(y + down, x + across, height, width)
        values = tl.load(centres + (down * width + across) * C, inside, 0.0)
        total = tl.dot(values, tl.load(first + tap * C * OUTPUTS), total)
    return total
