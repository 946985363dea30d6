"""Marks parts of a network as it is traced, so that `onnx/regions.py` finds them in the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.artifacts import SWIN_WEIGHTS
from toolkit.compiler.passes.quantization import constant
from toolkit.networks.swin import SwinBlock

DOMAIN = "toolkit_marks"
SWIN, PICK, STACK = "SwinBlocks", "PickGroup", "StackGroups"


class MarkedSwin(nn.Module):
    """`inner` computes the folded `blocks`. A graph says so, for the native compiler."""

    def __init__(self, inner: nn.Module, blocks: Sequence[SwinBlock]) -> None:
        super().__init__()
        self.inner = inner
        self.weights = nn.ParameterList(w for block in blocks for w in _weights(block))
        self.facts = {
            "window": blocks[0].window,
            "shifts": [block.shift for block in blocks],
            "eps": [float(block.norm1.eps) for block in blocks],
        }

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.inner(x)
        if not torch.onnx.is_in_onnx_export():
            return y
        return _marker(SWIN, (y, x, *self.weights), y.shape, self.facts)


def _weights(block: SwinBlock) -> list[nn.Parameter]:
    attn = block.attn
    found = dict(zip("qkv", attn.qkv.weight.T.chunk(3, 1), strict=True))
    found |= {"q_bias": attn.qkv.bias.chunk(3)[0], "position": attn.position_bias()}
    for name, layer in (("proj", attn.proj), ("fc1", block.fc1), ("fc2", block.fc2)):
        found |= {name: layer.weight.T, f"{name}_bias": layer.bias}
    return [constant(found[name]) for name in SWIN_WEIGHTS]


def one_by_one(body: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """Apply `body`, which keeps the shape, to each item alone. In a graph that is a Loop."""
    items = batch[:, None]
    if not torch.onnx.is_in_onnx_export():
        return torch.cat([body(item) for item in items])
    result = body(_marker(PICK, (items,), items.shape[1:], {}))
    return _marker(STACK, (result,), items.shape, {}).flatten(0, 1)


def _marker(name: str, inputs: Sequence[Tensor], shape: Any, attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{name}", inputs, attributes, dtype=inputs[0].dtype, shape=shape, version=1
    )
