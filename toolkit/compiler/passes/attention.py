"""Swin's attention, with all that does not depend on the image done in advance."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.compiler.passes.quantization import Dense, arithmetic_of, constant, lower, stored
from toolkit.networks.swin import SwinBlock, WindowAttention
from toolkit.spec import HALVES

# Within this bound, exp() of a logit and its sums over a window are far inside float32.
SAFE_LOGIT = 70.0
# TensorRT fuses attention in fp16 and bf16 where heads have 16, 24, 32, ... channels.
FUSED_HEAD, FUSED_HEAD_STEP = 16, 8


def fold(block: SwinBlock) -> None:
    """Move constants into the linear layers, in place.

    Each norm's scale and bias go into the next layer, the query's scale into its weights and the
    value's bias into the projection. The key's bias cancels in the softmax.
    """
    attn, width = block.attn, block.fc2.out_features
    for norm, linear in ((block.norm1, attn.qkv), (block.norm2, block.fc1)):
        linear.bias.add_(linear.weight @ norm.bias)
        linear.weight.mul_(norm.weight)
    block.norm1 = block.norm2 = nn.LayerNorm(width, block.norm1.eps, elementwise_affine=False)
    attn.proj.bias.add_(attn.proj.weight @ attn.qkv.bias[2 * width :])
    attn.qkv.bias[width:] = 0
    attn.qkv.bias.mul_(attn.scale)
    attn.qkv.weight[:width] *= attn.scale
    attn.scale = 1


class FoldedBlock(nn.Module):
    """A folded `block` on (windows, tokens, C), given a mask of (windows, tokens, tokens)."""

    def __init__(self, block: SwinBlock, *, for_cpu: bool) -> None:
        super().__init__()
        attn = block.attn
        wq, wk, _ = attn.qkv.weight.chunk(3)
        bound = _logit_bound(wq, attn.qkv.bias[: len(wq)], wk, attn.position_bias())
        self.attention = (_DirectAttention if for_cpu and bound <= SAFE_LOGIT else Attention)(attn)
        self.norm = block.norm1
        self.fc1, self.fc2 = _dense(block.fc1), _dense(block.fc2)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.attention(self.norm(x), mask)
        out: Tensor = x + self.fc2(F.gelu(self.fc1(self.norm(x))))
        return out


class Attention(nn.Module):
    """The usual form, which runtimes recognise and fuse.

    With `shares_masks` it takes those of one image for a whole batch, as a folded `attn` does.
    """

    def __init__(self, attn: WindowAttention, *, shares_masks: bool = False) -> None:
        super().__init__()
        self.shares_masks = shares_masks
        arithmetic = arithmetic_of(attn.qkv)
        self.heads, self.precision = attn.heads, arithmetic.attention
        self.head = attn.proj.in_features // attn.heads
        zeros = max(FUSED_HEAD - self.head, -self.head % FUSED_HEAD_STEP)

        def pad(rows: Tensor) -> Tensor:
            return _pad_heads(rows, self.heads, zeros) if self.precision in HALVES else rows

        wq, wk, wv = map(pad, attn.qkv.weight.chunk(3))
        self.q = Dense(wq, pad(attn.qkv.bias.chunk(3)[0]), arithmetic)
        self.k, self.v = Dense(wk, None, arithmetic), Dense(wv, None, arithmetic)
        self.position = stored(attn.position_bias(), self.precision)
        self.proj = _dense(attn.proj)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        precision = self.precision
        x = self.q.operand(x)
        q, k, v = (
            lower(layer.multiply(x), precision).unflatten(2, (self.heads, -1))
            for layer in (self.q, self.k, self.v)
        )
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) + lower(self.position, precision)
        if mask is not None:
            mask = lower(mask, precision)[:, None]
            if self.shares_masks:
                mask = mask.repeat(x.shape[0] // mask.shape[0], 1, 1, 1)
            scores = scores + mask
        mixed = lower(lower(scores, precision).softmax(-1), precision) @ v.transpose(1, 2)
        mixed = lower(mixed, precision).transpose(1, 2)[..., : self.head]
        out: Tensor = self.proj(mixed.flatten(2).float())
        return out


class _DirectAttention(nn.Module):
    """A form for CPUs, right only where the logits are bounded. Its own products stay in fp32.

    Tokens lie along the last axis, so that narrow heads still fill the vector registers. Softmax
    needs no maximum, and a row of ones among the values gives its denominator.
    """

    def __init__(self, attn: WindowAttention) -> None:
        super().__init__()
        self.heads, arithmetic = attn.heads, arithmetic_of(attn.qkv)
        wq, wk, wv = attn.qkv.weight.chunk(3)
        ones = _pad_heads(torch.zeros(len(wv)), self.heads, 1, value=1)
        self.q = Dense(wq, attn.qkv.bias[: len(wq)], arithmetic, left=True)
        self.k = Dense(wk, None, arithmetic, left=True)
        self.v = Dense(_pad_heads(wv, self.heads, 1), ones, arithmetic, left=True)
        self.position = constant(attn.position_bias().mT)
        self.proj = _dense(attn.proj)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.q.precision == "fp32":
            # A plain transpose would be merged into each of the three products, and so done thrice.
            x = _transposed(x.unflatten(1, (2 - x.shape[1] % 2, -1)))
        else:
            # These products repack their input anyway.
            x = self.q.operand(x).mT
        q, k, v = (f.multiply(x).unflatten(1, (self.heads, -1)) for f in (self.q, self.k, self.v))
        scores = k.mT @ q + self.position
        if mask is not None:
            scores = scores + mask[:, None]  # It is symmetric.
        weighted, total = (v @ scores.exp()).split([q.shape[2], 1], 2)
        out: Tensor = self.proj(_transposed(weighted / total))
        return out


def _transposed(x: Tensor) -> Tensor:
    """(N, a, b, c) as (N, c, ab). OpenVINO has a fast kernel for this one permutation."""
    return x.permute(0, 3, 1, 2).flatten(2)


def _logit_bound(wq: Tensor, bq: Tensor, wk: Tensor, position: Tensor) -> float:
    """The largest |logit| for any image: a normalised token has mean 0 and length at most √C."""
    heads, width = len(position), wq.shape[1]
    wq, wk = ((w - w.mean(1, keepdim=True)).reshape(heads, -1, width) for w in (wq, wk))
    if not (wq.isfinite().all() and wk.isfinite().all()):
        return float("inf")
    quadratic = width * torch.linalg.matrix_norm(wq.mT @ wk, 2)
    linear = width**0.5 * torch.linalg.matrix_norm(bq.reshape(heads, 1, -1) @ wk)
    return float((quadratic + linear + position.abs().amax((1, 2))).max())


def _dense(linear: nn.Linear) -> Dense:
    return Dense(linear.weight, linear.bias, arithmetic_of(linear))


def _pad_heads(rows: Tensor, heads: int, count: int, value: float = 0) -> Tensor:
    """Add `count` rows after each head's."""
    rows = rows.unflatten(0, (heads, -1))
    return F.pad(rows, [0, 0] * (rows.ndim - 2) + [0, count], value=value).flatten(0, 1)
