"""`nn.MultiheadAttention` in plain layers, which export as they are and can be reduced."""

from typing import Any

import torch
from torch import Tensor, nn

from toolkit.compiler.passes.analysis import Call, is_plain
from toolkit.compiler.passes.layers import linear


def substitute(module: Any, call: Call) -> nn.Module | None:
    simple = is_plain(module, nn.MultiheadAttention) and module.bias_k is None
    return Multihead(module) if simple and not module.add_zero_attn else None


class Multihead(nn.Module):
    # PyTorch's transformer layers read these, and then keep off their fused operator.
    in_proj_bias = None
    _qkv_same_embed_dim = False

    def __init__(self, source: nn.MultiheadAttention) -> None:
        super().__init__()
        self.num_heads, self.batch_first = source.num_heads, source.batch_first
        weights: list[Tensor] = [source.q_proj_weight, source.k_proj_weight, source.v_proj_weight]
        if source.in_proj_weight is not None:
            weights = list(source.in_proj_weight.chunk(3))
        biases = [None] * 3 if source.in_proj_bias is None else source.in_proj_bias.chunk(3)
        self.q, self.k, self.v = map(linear, weights, biases)
        for parameter in self.q.parameters():
            parameter.mul_(source.head_dim**-0.5)
        self.out_proj = linear(source.out_proj.weight, source.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        order = (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
        q, k, v = (
            layer(x).unflatten(2, (self.num_heads, -1)).permute(order)
            for layer, x in ((self.q, query), (self.k, key), (self.v, value))
        )
        scores = q @ k.mT
        if attn_mask is not None:
            each = attn_mask.ndim == 3
            scores = _masked(scores, attn_mask.reshape(scores.shape) if each else attn_mask)
        if key_padding_mask is not None:
            scores = _masked(scores, key_padding_mask[:, None, None])
        weights = scores.softmax(-1)
        out = self.out_proj((weights @ v).transpose(1, 2).flatten(2))
        shown = weights.mean(1) if average_attn_weights else weights
        return out if self.batch_first else out.transpose(0, 1), shown if need_weights else None


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
