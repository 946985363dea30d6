"""Modules that run on the kernels. Those that follow each other pass maps without copying them.

A map is (N, C, H, W) in shape, with its channels last in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.compiler.passes.quantization import constant
from toolkit.kernels.triton import autotune, conv, scaling, swin
from toolkit.kernels.triton.matmul import DTYPES, PARTS
from toolkit.kernels.triton.support import NAMESPACE, OPERATOR
from toolkit.networks.contract import Contract
from toolkit.networks.swin import SwinBlock
from toolkit.spec import Precision


class KernelContract(Contract):
    """Does in one kernel before the network, and one after it, what takes PyTorch about forty."""

    def forward(self, image: Tensor) -> Tensor:
        image = image.contiguous()
        padded = autotune.run(scaling.prepare(image, self))
        output = self.network(padded)
        if output.shape != padded.shape:
            raise ValueError(f"the network turned {tuple(padded.shape)} into {tuple(output.shape)}")
        return autotune.run(scaling.finish(image, output.float().contiguous(), self))


class Kernel(nn.Module):
    """It gives ordinary float32 tensors, unless it is told that it `feeds_kernels` alone."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self.precision, self.feeds_kernels = precision, False

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision] if self.feeds_kernels else torch.float32

    def result(self, channels_last: Tensor) -> Tensor:
        output = channels_last.permute(0, 3, 1, 2)
        return output if self.feeds_kernels else output.contiguous()


@dataclass(frozen=True)
class Fusion:
    """What a convolution's kernel does besides, in this order. An activation is its slopes."""

    concatenates: bool = False
    shuffle: int = 1
    before_skip: Tensor | None = None
    after_skip: Tensor | None = None


class Convolution(Kernel):
    """Stands in for a convolution or a transposed one, and what `fusion` adds to it."""

    def __init__(
        self, layer: nn.Conv2d | nn.ConvTranspose2d, precision: Precision, fusion: Fusion
    ) -> None:
        super().__init__(precision)
        bias = torch.zeros(layer.out_channels) if layer.bias is None else layer.bias
        if isinstance(layer, nn.ConvTranspose2d):
            weight, geometry = _untransposed(layer)
            bias = bias.repeat(geometry.shuffle**2)
        else:
            weight, geometry = layer.weight, _geometry(layer, fusion.shuffle)
            # PixelShuffle orders its input by channel, then by pixel.
            weight, bias = (
                rows.unflatten(0, (geometry.outputs, -1)).transpose(0, 1).flatten(0, 1)
                for rows in (weight, bias)
            )
        if fusion.concatenates:
            geometry = replace(geometry, inputs=geometry.inputs // 2, maps=2)
        slopes = fusion.before_skip, fusion.after_skip
        self.geometry, self.activations = geometry, (slopes[0] is not None, slopes[1] is not None)
        packed = conv.pack(weight, bias, geometry, PARTS[precision], slopes)
        self.weights, self.vectors = map(constant, packed)

    def forward(
        self, x: Tensor, *, beside: Tensor | None = None, skip: Tensor | None = None
    ) -> Tensor:
        g = self.geometry
        if beside is not None and beside.shape != x.shape:
            x, beside = torch.cat([x, beside], 1).chunk(2, 1)
        dtype = torch.float32 if g.gathers else DTYPES[self.precision]
        if skip is not None:
            sides = (g.positions(side) * g.shuffle for side in x.shape[2:])
            skip = _channels_last(skip.expand(len(x), g.outputs, *sides), skip.dtype)
        launch = conv.convolve(
            _channels_last(x, dtype),
            self.weights,
            self.vectors,
            g,
            beside=None if beside is None else _channels_last(beside, dtype),
            skip=skip,
            activations=self.activations,
            dtype=self.dtype,
        )
        return self.result(autotune.run(launch))


class SwinBlocks(Kernel):
    """Stands in for folded `blocks` on (N, H, W, C). Exported, each is a node for the plugin."""

    def __init__(self, blocks: Sequence[SwinBlock], precision: Precision) -> None:
        super().__init__(precision)
        packed = (swin.pack(block, PARTS[precision]) for block in blocks)
        self.blocks = nn.ModuleList(nn.ParameterList(map(constant, each)) for each in packed)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(DTYPES[self.precision]).contiguous()
        blocks: Any = self.blocks
        for packed in blocks:
            if torch.onnx.is_in_onnx_export():
                x = _plugin_node(x, *packed)
            else:
                x = autotune.run(swin.swin_block(x, *packed))
        return x.to(self.dtype)


def _plugin_node(x: Tensor, *packed: Tensor) -> Tensor:
    attributes: dict[str, Any] = {"plugin_namespace": NAMESPACE, "aot": 1}
    return torch.onnx.ops.symbolic(
        f"{NAMESPACE}::{OPERATOR}",
        (x, *packed),
        attributes,
        dtype=x.dtype,
        shape=x.shape,
        version=1,
    )


def _channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.permute(0, 2, 3, 1).to(dtype, memory_format=torch.contiguous_format).contiguous()


def _geometry(layer: nn.Conv2d, shuffle: int) -> conv.Geometry:
    # This is also right where the padding is given as "same" or "valid".
    before, after = layer._reversed_padding_repeated_twice[:2]
    return conv.Geometry(
        inputs=layer.in_channels,
        outputs=layer.out_channels // shuffle**2,
        side=layer.kernel_size[0],
        padding=(before, after),
        stride=layer.stride[0],
        dilation=layer.dilation[0],
        shuffle=shuffle,
    )


def _untransposed(layer: nn.ConvTranspose2d) -> tuple[Tensor, conv.Geometry]:
    """A plain convolution that gives each of the stride x stride output pixels as channels."""
    side, stride, cut = layer.kernel_size[0], layer.stride[0], int(layer.padding[0])
    # Output stride * i + p takes input i + d through tap cut + p - stride * d.
    first, last = -((side - 1 - cut) // stride), (cut + stride - 1) // stride
    taps = cut + torch.arange(stride)[:, None] - stride * torch.arange(first, last + 1)
    taps = torch.where((taps >= 0) & (taps < side), taps, side)
    picked = F.pad(layer.weight, [0, 1, 0, 1])[:, :, taps[:, :, None, None], taps]
    weight = torch.einsum("iopyqx->pqoiyx", picked).flatten(0, 2)
    growth = (side + layer.output_padding[0] - 2 * cut) // stride - 1
    return weight, conv.Geometry(
        inputs=layer.in_channels,
        outputs=layer.out_channels,
        side=last - first + 1,
        padding=(-first, last + growth),
        shuffle=stride,
    )
