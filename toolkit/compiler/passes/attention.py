"""Swin's attention, with all that does not depend on the image done in advance."""

import copy

import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.compiler.passes.quantization import Dense, arithmetic_of, lower, stored
from toolkit.networks.swin import SwinBlock, WindowAttention
from toolkit.spec import HALVES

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


def at_any_size(block: SwinBlock) -> SwinBlock:
    """A copy of the folded `block`, with its attention in the form that runtimes fuse."""
    block = copy.deepcopy(block)
    block.add_module("attn", Attention(block.attn, shares_masks=True))
    return block


class FoldedBlock(nn.Module):
    """A folded `block` on (windows, tokens, C), given a mask of (windows, tokens, tokens)."""

    def __init__(self, block: SwinBlock) -> None:
        super().__init__()
        self.attention = Attention(block.attn)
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
            if not self.shares_masks:
                scores = scores + mask
            elif precision in HALVES:
                scores = scores + mask.repeat(x.shape[0] // mask.shape[0], 1, 1, 1)
            else:  # Or OpenVINO would store the sum of mask and position for every window.
                scores = (scores.unflatten(0, (-1, mask.shape[0])) + mask).flatten(0, 1)
        mixed = lower(lower(scores, precision).softmax(-1), precision) @ v.transpose(1, 2)
        mixed = lower(mixed, precision).transpose(1, 2)[..., : self.head]
        out: Tensor = self.proj(mixed.flatten(2).float())
        return out


def _dense(linear: nn.Linear) -> Dense:
    return Dense(linear.weight, linear.bias, arithmetic_of(linear))


def _pad_heads(rows: Tensor, heads: int, count: int) -> Tensor:
    """Add `count` rows after each head's."""
    rows = rows.unflatten(0, (heads, -1))
    return F.pad(rows, [0, 0] * (rows.ndim - 2) + [0, count]).flatten(0, 1)
