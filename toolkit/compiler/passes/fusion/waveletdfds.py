"""Arranges WaveletDFDS-Net for the kernels: no wavelet layers, and its two streams side by side."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from toolkit.compiler.passes.fusion.layers import Kernel, SwinBlocks
from toolkit.compiler.passes.layers import conv2d
from toolkit.networks.swin import SwinBlock
from toolkit.networks.wavelet import DWT, IDWT
from toolkit.networks.waveletdfds import Stage, WaveletDFDSNet
from toolkit.spec import Precision


def arrange(
    network: WaveletDFDSNet, parts: Collection[str], precision: Precision, *, eager: bool
) -> list[str]:
    """Change `network` in place, and return those of `parts` that still need their kernel."""
    _merge_haar(network, parts)
    left, side = list(parts), _SideStream()
    for i, stage in enumerate(network.stages):
        assert isinstance(stage, Stage)
        blocks = {
            f"stages.{i}.swins.{name}": block
            for name, block in stage.swins.named_children()
            if isinstance(block, SwinBlock)
        }
        if not blocks or not all(name in parts for name in blocks):
            continue
        left = [name for name in left if name not in blocks]
        stage.swins = nn.Sequential(kernel := SwinBlocks(list(blocks.values()), precision))
        if eager and f"stages.{i}.fuse" in parts:
            network.stages[i] = _Stage(stage, kernel, side)
    return left


def _merge_haar(network: WaveletDFDSNet, parts: Collection[str]) -> None:
    """Haar's filters do not overlap, so each transform is part of the convolution next to it."""
    dwt, head, tail, idwt = network.dwt, network.head, network.tail, network.idwt
    if not (isinstance(dwt, DWT) and isinstance(idwt, IDWT) and dwt.filters.shape == (4, 1, 2, 2)):
        return
    assert tail.bias is not None
    if "head" in parts:
        weight = torch.einsum("obyx,bij->oyixj", head.weight, dwt.filters[:, 0])
        network.head = conv2d(weight.reshape(-1, 1, 6, 6), head.bias, stride=2, padding=2)
        network.dwt = nn.Identity()
    if "tail" in parts:
        mixing = idwt.filters.flatten(1)
        weight = torch.einsum("bcyx,bp->pcyx", tail.weight, mixing)
        network.tail = conv2d(weight, tail.bias @ mixing, padding=1)
        network.add_module("idwt", nn.PixelShuffle(2))


class _Stage(nn.Module):
    """Convolutions keep the tensor cores busy and Swin blocks the other units, so they overlap."""

    def __init__(self, stage: Stage, swins: SwinBlocks, side: "_SideStream") -> None:
        super().__init__()
        self.convs, self.fuse = stage.convs, stage.fuse
        self.fork, self.join = _Fork(swins, side), _Join(swins.precision, side)

    def forward(self, x: Tensor) -> Tensor:
        started = self.fork(x)
        if not self.convs:
            return self.fuse(self.join(started, x))  # type: ignore[no-any-return]
        return self.fuse(torch.cat([self.convs(x), self.join(started, x)], 1))  # type: ignore[no-any-return]


class _SideStream:
    """A second CUDA stream, made on first use. It is None in Triton's interpreter."""

    stream: torch.cuda.Stream | None = None

    def after_current(self, device: torch.device) -> torch.cuda.Stream | None:
        if device.type == "cuda":
            self.stream = self.stream or torch.cuda.Stream(device)
            self.stream.wait_stream(torch.cuda.current_stream())
        return self.stream


class _Fork(Kernel):
    def __init__(self, swins: SwinBlocks, side: _SideStream) -> None:
        super().__init__(swins.precision)
        self.swins, self.side, swins.feeds_kernels = swins, side, True

    def forward(self, x: Tensor) -> Tensor:
        with torch.cuda.stream(self.side.after_current(x.device)):
            return self.result(self.swins(x.permute(0, 2, 3, 1)))


class _Join(Kernel):
    def __init__(self, precision: Precision, side: _SideStream) -> None:
        super().__init__(precision)
        self.side = side

    def forward(self, started: Tensor, source: Tensor) -> Tensor:
        """Taking the fork's `source` keeps its memory from being reused before it has been read."""
        if self.side.stream is not None:
            torch.cuda.current_stream().wait_stream(self.side.stream)
        return started
