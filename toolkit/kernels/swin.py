"""A whole Swin block in one kernel: each program reads one 8x8 window once and writes it once."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from toolkit.kernels.launch import Launch
from toolkit.networks.swin import SwinBlock, shift_mask

SIDE, SHIFT = 8, 4


def pack(block: SwinBlock) -> tuple[Tensor, Tensor, Tensor]:
    """The `weights`, `biases` and `position` of a block whose norms have been folded.

    Weights are rows of C: queries, keys, values, projection, and the MLP's two layers. `position`
    is (kinds, heads, 64, 64). A shifted block has four kinds of window, each with its mask added.
    """
    attn, width = block.attn, block.fc2.out_features
    if block.window != SIDE or block.shift not in (0, SHIFT):
        raise ValueError(f"the kernel takes windows of {SIDE}, shifted by 0 or {SHIFT}")
    # The kernel's softmax is in base 2.
    base = math.log2(math.e)
    queries, others = attn.qkv.weight[:width] * base, attn.qkv.weight[width:]
    weights = [queries, others, attn.proj.weight.T, block.fc1.weight, block.fc2.weight.T]
    biases = [attn.qkv.bias[:width] * base, attn.proj.bias, block.fc2.bias, block.fc1.bias]
    masks = shift_mask(2 * SIDE, 2 * SIDE, SIDE, block.shift, queries.device)
    position = (attn.position_bias() + masks[: 4 if block.shift else 1, None]) * base
    return torch.cat(weights).half(), torch.cat(biases), position.half().contiguous()


def swin_block(x: Tensor, weights: Tensor, biases: Tensor, position: Tensor) -> Launch:
    """H and W are multiples of 8. The shapes of what `pack` gave tell the heads and the shift."""
    n, h, w, c = x.shape
    kinds, heads = position.shape[:2]
    shift = SHIFT if kinds > 1 else 0
    arguments = (x, weights, biases, position, h, w, shift, torch.empty_like(x))
    constants = {"C": c, "HEAD": c // heads}
    return Launch(_swin_block, n * h * w // SIDE**2, arguments, constants, warps=4, stages=2)


def outline(*shapes: tuple[int, ...]) -> Launch:
    """The call of `swin_block` on tensors of these shapes, without their memory."""
    dtypes = (torch.float16, torch.float16, torch.float32, torch.float16)
    pairs = zip(shapes, dtypes, strict=True)
    return swin_block(*(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in pairs))


@triton.jit(do_not_specialize=["height", "width", "shift"])
def _swin_block(
    source: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    position: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    shift: tl.int32,
    target: tl.tensor,
    C: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    window, down, across = tl.program_id(0), height // 8, width // 8
    image, row, column = window // (down * across), window // across % down, window % across
    token, channel, lane = tl.arange(0, 64), tl.arange(0, C), tl.arange(0, 16)
    y, x = row * 8 + shift + token // 8, column * 8 + shift + token % 8
    y, x = tl.where(y < height, y, y - height), tl.where(x < width, x, x - width)
    places = ((image * height + y) * width + x)[:, None] * C + channel[None, :]
    kind = 2 * (row == down - 1).to(tl.int32) + (column == across - 1).to(tl.int32)
    first_table = tl.where(shift > 0, kind, 0) * (C // HEAD)

    residual = tl.load(source + places).to(tl.float32)
    normed = _norm(residual, C)
    residual += tl.load(biases + C + channel)[None, :]
    # Tensor cores take 16 channels at a time, so narrow heads share their projections.
    for start in range(0, C, 16):
        q = tl.dot(normed, tl.trans(_rows(weights, start, 16, C)))
        q += tl.load(biases + start + lane)[None, :]
        k = tl.dot(normed, tl.trans(_rows(weights, C + start, 16, C))).to(tl.float16)
        v = tl.dot(normed, tl.trans(_rows(weights, 2 * C + start, 16, C))).to(tl.float16)
        mixed = tl.zeros((64, 16), tl.float32)
        for head in tl.static_range(16 // HEAD):
            own = (lane // HEAD == head)[None, :]
            bias = _rows(position, (first_table + start // HEAD + head) * 64, 64, 64)
            scores = tl.dot(tl.where(own, q, 0.0).to(tl.float16), tl.trans(k), bias.to(tl.float32))
            shares = tl.exp2(scores - tl.max(scores, 1)[:, None])
            weighted = tl.dot(shares.to(tl.float16), v) * (1 / tl.sum(shares, 1))[:, None]
            mixed = tl.where(own, weighted, mixed)
        residual = tl.dot(mixed.to(tl.float16), _rows(weights, 3 * C + start, 16, C), residual)

    normed = _norm(residual, C)
    residual += tl.load(biases + 2 * C + channel)[None, :]
    for start in range(0, 4 * C, C):
        hidden = tl.dot(normed, tl.trans(_rows(weights, 4 * C + start, C, C)))
        hidden = _gelu(hidden + tl.load(biases + 3 * C + start + channel)[None, :])
        residual = tl.dot(hidden.to(tl.float16), _rows(weights, 8 * C + start, C, C), residual)
    tl.store(target + places, residual.to(tl.float16))


@triton.jit
def _rows(table: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return tl.load(table + (first + tl.arange(0, COUNT))[:, None] * C + tl.arange(0, C)[None, :])


@triton.jit
def _norm(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    centred = x - tl.sum(x, 1)[:, None] * (1 / C)
    variance = tl.sum(centred * centred, 1) * (1 / C)
    return (centred * tl.rsqrt(variance + 1e-5)[:, None]).to(tl.float16)


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """Within 6e-5 of the exact one. The cubic is a minimax fit to log2 of the normal's tail."""
    a = tl.abs(x)
    tail = tl.exp2(((-0.02488553 * a - 0.4988204) * a - 1.1292456) * a - 1.0035318)
    return tl.maximum(x, 0.0) - a * tail
