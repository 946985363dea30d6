"""A whole Swin block in one kernel: each program reads one 8x8 window and writes it once."""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from toolkit.kernels.triton.launch import Launch, Tile
from toolkit.kernels.triton.matmul import dot, load_parts, split, split_weights
from toolkit.kernels.triton.support import WINDOW
from toolkit.networks.swin import SwinBlock, shift_mask


def pack(block: SwinBlock, parts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `weights`, `biases` and `position` of a block whose norms have been folded.

    Weights and biases are those of the queries, keys and values, the projection, and the MLP's two
    layers. `position` is (kinds, heads, 64, 64). A shifted block has four kinds of window, each
    with its mask added.
    """
    attn, width = block.attn, block.fc2.out_features
    # The kernel's softmax is in base 2.
    base = math.log2(math.e)
    factors = torch.tensor([base, 1, 1]).repeat_interleave(width)

    def grouped(columns: Tensor, fill: float) -> Tensor:
        """Sixteen each of queries, keys, values and `fill`, then the next sixteen of each."""
        groups = (columns * factors).unflatten(-1, (3, -1, 16)).transpose(-3, -2).flatten(-2)
        return F.pad(groups, [0, 16], value=fill).flatten(-2)

    others = (layer.weight.T for layer in (attn.proj, block.fc1, block.fc2))
    weights = torch.cat([m.reshape(-1, width) for m in (grouped(attn.qkv.weight.T, 0), *others)])
    biases = torch.cat([grouped(attn.qkv.bias, 1), attn.proj.bias, block.fc1.bias, block.fc2.bias])
    masks = shift_mask(2 * WINDOW, 2 * WINDOW, WINDOW, block.shift, weights.device)
    position = (attn.position_bias() + masks[: 4 if block.shift else 1, None]) * base
    # The inverse of `_position_bias`.
    order = (0, 4, 1, 3, 6, 5, 2, 7) if parts == 1 else (0, 4, 5, 1, 3, 6, 2, 7)
    position = position.reshape(-1, 4, 2, 8, 4, 2, 4, 2).permute(order).reshape(position.shape)
    return split_weights(weights, parts), biases, position.half() if parts == 1 else position


def swin_block(x: Tensor, weights: Tensor, biases: Tensor, position: Tensor) -> Launch:
    """H and W are multiples of 8. The shapes of what `pack` gave tell the heads and the shift."""
    n, h, w, c = x.shape
    if h % WINDOW or w % WINDOW:
        raise ValueError(f"the kernel takes whole windows of {WINDOW}, not {h}x{w}")
    kinds, heads = position.shape[:2]
    shift = WINDOW // 2 if kinds > 1 else 0
    arguments = (x, weights, biases, position, h, w, shift, torch.empty_like(x))
    constants = {"C": c, "HEAD": c // heads, "PARTS": len(weights)}
    windows = n * h * w // WINDOW**2
    return Launch(
        _swin_block, lambda _: windows, arguments, constants, _tiles(len(weights), c // heads)
    )


def _tiles(parts: int, head: int) -> list[Tile]:
    large = Tile({"HIDDEN": 64, "UNROLL": 2}, stages=2)
    if parts == 2:
        return [Tile({"HIDDEN": 32, "UNROLL": 1}), large]
    # With 128 registers, four programs share a multiprocessor.
    return [
        Tile({"HIDDEN": 32 if head == 8 else 16, "UNROLL": 1}, stages=2, registers=128),
        Tile({"HIDDEN": 32, "UNROLL": 1}, registers=128),
        large,
    ]


def outline(*shapes: tuple[int, ...]) -> Launch:
    """The call of `swin_block` in fp16 on tensors of these shapes, without their memory."""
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
    PARTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """The MLP takes `HIDDEN` of its channels at a time, and attention `UNROLL` heads."""
    window, down, across = tl.program_id(0), height // 8, width // 8
    image, row, column = window // (down * across), window // across % down, window % across
    token, channel, worker = tl.arange(0, 64), tl.arange(0, C), tl.arange(0, 16)
    y, x = row * 8 + shift + token // 8, column * 8 + shift + token % 8
    y, x = tl.where(y < height, y, y - height), tl.where(x < width, x, x - width)
    starts = ((image * height + y) * width + x)[:, None] * C
    places = starts + channel[None, :]
    kind = 2 * (row == down - 1).to(tl.int32) + (column == across - 1).to(tl.int32)
    position += tl.where(shift > 0, kind, 0) * (C // HEAD * 64 * 64)

    normed = split(_norm(tl.load(source + places).to(tl.float32), C), PARTS)
    # Tensor cores take 16 channels at a time, so narrow heads share their product.
    for start in range(0, C, 16):
        qkv = tl.broadcast_to(tl.load(biases + 4 * start + token)[None, :], (64, 64))
        qk, v = _halves(dot(normed, _matrix(weights + 4 * start, C, 64, 4 * C, C, PARTS), qkv))
        q, k = _halves(qk)
        keys, values = split(tl.trans(k), PARTS), split(v, PARTS)
        mixed = tl.zeros((64, 16), target.dtype.element_ty)
        for head in tl.range(16 // HEAD, loop_unroll_factor=UNROLL):
            own = (worker // HEAD == head)[None, :]
            bias = _position_bias(position + (start // HEAD + head) * 64 * 64, PARTS)
            scores = dot(split(tl.where(own, q, 0.0), PARTS), keys, bias)
            shares = split(tl.exp2(scores - tl.max(scores, 1)[:, None]), PARTS)
            # The values end in ones, which give the softmax its denominator.
            weighted, total = _halves(dot(shares, values, tl.zeros((64, 32), tl.float32)))
            mixed = tl.where(own, (weighted / total).to(mixed.dtype), mixed)
        tl.store(target + (starts + start + worker[None, :]), mixed)

    # To spare registers, the heads' results waited in the target, and the window is read again.
    tl.debug_barrier()
    attended = tl.load(target + places)
    residual = tl.load(source + places, cache_modifier=".ca").to(tl.float32)
    residual += tl.load(biases + 4 * C + channel)[None, :]
    projection = _matrix(weights + 4 * C * C, C, C, C, C, PARTS)
    residual = dot(split(attended, PARTS), projection, residual)

    normed = split(_norm(residual, C), PARTS)
    residual += tl.load(biases + 9 * C + channel)[None, :]
    for start in range(0, 4 * C, HIDDEN):
        hidden = tl.load(biases + 5 * C + start + tl.arange(0, HIDDEN))[None, :]
        first = _matrix(weights + 5 * C * C + start, C, HIDDEN, 4 * C, C, PARTS)
        hidden = _gelu(dot(normed, first, tl.broadcast_to(hidden, (64, HIDDEN))), PARTS)
        second = _matrix(weights + (9 * C + start) * C, HIDDEN, C, C, C, PARTS)
        residual = dot(split(hidden, PARTS), second, residual)
    tl.store(target + places, residual)


@triton.jit
def _matrix(
    first: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
    C: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tuple:
    pointers = first + (tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :])
    return load_parts(pointers, 13 * C * C, PARTS)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    """The left and the right half. Each value stays in its thread's registers."""
    return tl.split(tl.permute(tl.reshape(x, (64, 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _position_bias(table: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """One head's (64, 64) bias, stored so that each thread loads the values that it will hold.

    In a tensor core's result, a row's number is made of the warp (4), a register (2) and a thread
    (8). A column's is made of registers (4, 2), a thread (4) and a register (2).
    """
    flat = tl.load(table + tl.arange(0, 64 * 64))
    if PARTS == 1:
        tiles = tl.permute(tl.reshape(flat, (4, 4, 8, 4, 2, 2, 2)), (1, 5, 2, 0, 4, 3, 6))
    else:
        tiles = tl.permute(tl.reshape(flat, (4, 2, 4, 8, 4, 2, 2)), (2, 5, 3, 0, 1, 4, 6))
    return tl.reshape(tiles, (64, 64)).to(tl.float32)


@triton.jit
def _norm(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    centred = x - tl.sum(x, 1)[:, None] * (1 / C)
    variance = tl.sum(centred * centred, 1) * (1 / C)
    return centred * tl.rsqrt(variance + 1e-5)[:, None]


@triton.jit
def _gelu(x: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Within 6e-5 of the exact one, or 1e-6 in fp32.

    The polynomials are minimax fits to log2 of the normal distribution's tail.
    """
    a = tl.abs(x)
    if PARTS == 1:
        power = ((-0.02488553 * a - 0.4988204) * a - 1.1292456) * a - 1.0035318
    else:
        power = ((-0.000473309304 * a + 0.00708455735) * a - 0.0518273835) * a - 0.459992438
        power = (power * a - 1.15078785) * a - 1.00003762
    return tl.maximum(x, 0.0) - a * tl.exp2(power)
