"""WaveletDFDS-Net on the Triton kernels. Its parts pass each other fp16 maps, channels last."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from toolkit import kernels
from toolkit.export.plugin import NAMESPACE, OPERATOR
from toolkit.export.rewrites.products import constant, layers_of
from toolkit.kernels import conv, swin
from toolkit.networks.swin import SwinBlock
from toolkit.networks.wavelet import DWT, IDWT
from toolkit.networks.waveletdfds import ResidualBlock, Stage, WaveletDFDSNet


def obstacles(network: WaveletDFDSNet, in_fp16: Collection[str]) -> dict[str, str | None]:
    """For each part that has a kernel, why it cannot take it, unless it can."""
    width = network.head.out_channels
    haar = isinstance(network.dwt, DWT) and network.dwt.filters.shape == (4, 1, 2, 2)

    def obstacle(name: str, part: nn.Module) -> str | None:
        if width not in kernels.WIDTHS:
            return f"the kernels cover widths {_listed(kernels.WIDTHS)}, not {width}"
        if name in ("head", "tail") and not haar:
            return "the kernels cover only Haar's wavelet on one channel"
        for block in part.children():
            if (
                isinstance(block, SwinBlock)
                and (size := width // block.attn.heads) not in kernels.HEAD_SIZES
            ):
                return f"the kernel covers heads of {_listed(kernels.HEAD_SIZES)}, not {size}"
        layers = (f"{name}.{layer}".rstrip(".") for layer in layers_of(part))
        return next((f"{layer} is not in fp16" for layer in layers if layer not in in_fp16), None)

    return {name: obstacle(name, network.get_submodule(name)) for name in _parts(network)}


def fuse(network: WaveletDFDSNet, parts: Collection[str]) -> None:
    """Put `parts` of a folded `network` on their kernels, in place."""
    for name in list(_parts(network)):
        part = network.get_submodule(name)
        network.set_submodule(name, _kernel(network, name) if name in parts else _Ordinary(part))
    for i, stage in enumerate(network.stages):
        if isinstance(stage, Stage) and isinstance(stage.fuse, _Fusion):
            network.stages[i] = _Stage(stage)
    if "head" in parts:
        network.dwt = nn.Identity()
    if "tail" in parts:
        network.idwt = nn.Identity()


def _parts(network: WaveletDFDSNet) -> Iterator[str]:
    yield "head"
    for i, stage in enumerate(network.stages):
        assert isinstance(stage, Stage)
        yield from (f"stages.{i}.convs.{j}" for j in range(len(stage.convs)))
        yield from [f"stages.{i}.swins"] if stage.swins else []
        yield f"stages.{i}.fuse"
    yield "tail"


def _kernel(network: WaveletDFDSNet, name: str) -> nn.Module:
    part = network.get_submodule(name)
    if isinstance(part, ResidualBlock):
        return _Residual(*conv.pack(part.conv1), *conv.pack(part.conv2))
    if not isinstance(part, nn.Conv2d):
        blocks = [block for block in part.children() if isinstance(block, SwinBlock)]
        return nn.Sequential(*(_Swin(*swin.pack(block)) for block in blocks))
    if name == "head" and isinstance(network.dwt, DWT):
        return _Head(*conv.pack_head(part, network.dwt.filters))
    if name == "tail" and isinstance(network.idwt, IDWT):
        return _Tail(*conv.pack_tail(part, network.idwt.filters))
    return _Fusion(*conv.pack(part, maps=part.in_channels // part.out_channels))


def _listed(numbers: tuple[int, ...]) -> str:
    return " and ".join(map(str, numbers))


def _as_map(x: Tensor) -> Tensor:
    """NCHW as the kernels take it. What one of them made is not copied."""
    return x.permute(0, 2, 3, 1).half().contiguous()


class _Ordinary(nn.Module):
    """A part without a kernel, which takes float32."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.part(x.float())
        return out


class _Packed(nn.Module):
    def __init__(self, *tensors: Tensor) -> None:
        super().__init__()
        self.packed = nn.ParameterList(map(constant, tensors))


class _Swin(_Packed):
    """Exported, it is a node for TensorRT's plugin."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.half().contiguous()
        if not torch.onnx.is_in_onnx_export():
            return swin.swin_block(x, *self.packed).run()
        inputs = (x, *self.packed)
        attributes: dict[str, Any] = {"plugin_namespace": NAMESPACE, "aot": 1}
        return torch.onnx.ops.symbolic(
            f"{NAMESPACE}::{OPERATOR}", inputs, attributes, dtype=x.dtype, shape=x.shape, version=1
        )


class _Residual(_Packed):
    def forward(self, x: Tensor) -> Tensor:
        x, (weights1, bias1, weights2, bias2) = _as_map(x), self.packed
        hidden = conv.conv3(x, weights1, bias1, relu=True).run()
        return conv.conv3(hidden, weights2, bias2, skip=x).run().permute(0, 3, 1, 2)


class _Fusion(_Packed):
    def forward(self, x: Tensor, beside: Tensor | None = None) -> Tensor:
        beside = None if beside is None else _as_map(beside)
        return conv.conv3(_as_map(x), *self.packed, beside=beside).run().permute(0, 3, 1, 2)


class _Head(_Packed):
    def forward(self, image: Tensor) -> Tensor:
        return conv.head(image.contiguous(), *self.packed).run().permute(0, 3, 1, 2)


class _Tail(_Packed):
    def forward(self, x: Tensor) -> Tensor:
        return conv.tail(_as_map(x), *self.packed).run()


class _Stage(nn.Module):
    """The fusion reads both streams where they lie."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.stage.fuse(*self.stage.streams(x))
        return out
