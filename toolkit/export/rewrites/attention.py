"""A Swin block on whole windows, with all that does not depend on the image done in advance."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.networks.swin import SwinBlock

# Within this bound, exp() of a logit and its sums over a window are far inside float32.
SAFE_LOGIT = 70.0


class FoldedBlock(nn.Module):
    """Compute `block` on (windows, tokens, C), given a mask of (windows, 1, tokens, tokens).

    Each norm's scale and bias are folded into the next layer. The query's scale goes into its
    weights and the value's bias into the projection; the key's bias cancels in the softmax.
    """

    def __init__(self, block: SwinBlock, *, for_cpu: bool) -> None:
        super().__init__()
        attn, width = block.attn, block.fc2.out_features
        weight, bias = _fold(block.norm1, attn.qkv)
        (wq, wk, wv), (bq, _, bv) = weight.split(width), bias.split(width)
        wq, bq, position = wq * attn.scale, bq * attn.scale, attn.position_bias()
        direct = for_cpu and _logit_bound(wq, bq, wk, position) <= SAFE_LOGIT
        self.attention = (_DirectAttention if direct else _Attention)(wq, bq, wk, wv, position)
        self.proj = _Dense(attn.proj.weight, attn.proj.bias + attn.proj.weight @ bv)
        self.fc1 = _Dense(*_fold(block.norm2, block.fc1))
        self.fc2 = _Dense(block.fc2.weight, block.fc2.bias)
        self.eps = block.norm1.eps

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.proj(self.attention(F.layer_norm(x, x.shape[2:], eps=self.eps), mask))
        out: Tensor = x + self.fc2(F.gelu(self.fc1(F.layer_norm(x, x.shape[2:], eps=self.eps))))
        return out


class _Dense(nn.Module):
    """A linear layer with its weight already transposed, as ONNX's MatMul takes it."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = _constant(weight.T)
        self.bias = None if bias is None else _constant(bias)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


class _Attention(nn.Module):
    """The usual form, which runtimes recognise and fuse."""

    def __init__(self, wq: Tensor, bq: Tensor, wk: Tensor, wv: Tensor, position: Tensor) -> None:
        super().__init__()
        self.q, self.k, self.v = _Dense(wq, bq), _Dense(wk), _Dense(wv)
        self.position = _constant(position)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (f(x).unflatten(2, (len(self.position), -1)) for f in (self.q, self.k, self.v))
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) + self.position
        if mask is not None:
            scores = scores + mask
        out: Tensor = (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2).flatten(2)
        return out


class _DirectAttention(nn.Module):
    """A form for CPUs, right only where the logits are bounded.

    Tokens lie along the last axis, so that narrow heads still fill the vector registers. Softmax
    needs no maximum, and a row of ones among the values gives its denominator.
    """

    def __init__(self, wq: Tensor, bq: Tensor, wk: Tensor, wv: Tensor, position: Tensor) -> None:
        super().__init__()
        self.heads = len(position)
        wv = wv.unflatten(0, (self.heads, -1))
        self.wq, self.bq, self.wk = _constant(wq), _constant(bq[:, None]), _constant(wk)
        self.wv = _constant(F.pad(wv, [0, 0, 0, 1]).flatten(0, 1))
        self.bv = _constant(F.pad(torch.zeros(wv.shape[:2]), [0, 1], value=1).reshape(-1, 1))
        self.position = _constant(position.mT)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        # A plain transpose would be merged into each of the three products, and so done thrice.
        x = x.unflatten(2, (self.heads, -1)).permute(0, 2, 3, 1).flatten(1, 2)
        q, k, v = (
            rows.unflatten(1, (self.heads, -1))
            for rows in (self.wq @ x + self.bq, self.wk @ x, self.wv @ x + self.bv)
        )
        scores = k.mT @ q + self.position
        if mask is not None:
            scores = scores + mask  # It is symmetric.
        weighted, total = (v @ scores.exp()).split([q.shape[2], 1], 2)
        out: Tensor = (weighted / total).flatten(1, 2).mT
        return out


def _logit_bound(wq: Tensor, bq: Tensor, wk: Tensor, position: Tensor) -> float:
    """The largest |logit| for any image: a normalised token has mean 0 and length at most √C."""
    heads, width = len(position), wq.shape[1]
    wq, wk = ((w - w.mean(1, keepdim=True)).reshape(heads, -1, width) for w in (wq, wk))
    if not (wq.isfinite().all() and wk.isfinite().all()):
        return float("inf")
    quadratic = width * torch.linalg.matrix_norm(wq.mT @ wk, 2)
    linear = width**0.5 * torch.linalg.matrix_norm(bq.reshape(heads, 1, -1) @ wk)
    return float((quadratic + linear + position.abs().amax((1, 2))).max())


def _fold(norm: nn.LayerNorm, linear: nn.Linear) -> tuple[Tensor, Tensor]:
    return linear.weight * norm.weight, linear.bias + linear.weight @ norm.bias


def _constant(value: Tensor) -> nn.Parameter:
    return nn.Parameter(value.detach().clone(memory_format=torch.contiguous_format), False)
