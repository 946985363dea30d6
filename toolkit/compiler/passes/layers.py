"""PyTorch's own layers, made from given weights. Only they can take a reduced precision."""

from typing import Any

from torch import Tensor, nn

from toolkit.compiler.passes.quantization import constant


def linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    fill(layer, weight, bias)
    return layer


def conv2d(weight: Tensor, bias: Tensor | None, groups: int = 1, **options: Any) -> nn.Conv2d:
    outputs, inputs, height, width = weight.shape
    layer = nn.Conv2d(
        inputs * groups, outputs, (height, width), groups=groups, device="meta", **options
    )
    fill(layer, weight, bias)
    return layer


def fill(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> None:
    layer.register_parameter("weight", constant(weight.float()))
    layer.register_parameter("bias", None if bias is None else constant(bias.float()))


def untranspose(weight: Tensor, groups: int = 1) -> Tensor:
    """The kernel with which a convolution equals a transposed one of stride 1."""
    out: Tensor = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
    return out
