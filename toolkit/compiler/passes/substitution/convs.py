"""Convolutions in forms that runtimes are faster at."""

from typing import Any

import torch
from torch import Tensor, nn

from toolkit.compiler.passes.analysis import Call, is_plain
from toolkit.compiler.passes.layers import conv2d, untranspose
from toolkit.networks.edcnn import BLOCKS, EDCNN, WIDTH
from toolkit.networks.loading.own import duplicate
from toolkit.networks.mapnn import Merge


def untransposed(conv: Any, call: Call) -> nn.Module | None:
    if not is_plain(conv, nn.ConvTranspose2d) or conv.stride != (1, 1) or call.shape is None:
        return None
    sides = zip(conv.kernel_size, conv.dilation, conv.padding, strict=True)
    padding = tuple((side - 1) * dilation - cut for side, dilation, cut in sides)
    if min(padding) < 0:
        return None
    weight = untranspose(conv.weight, conv.groups)
    return conv2d(weight, conv.bias, conv.groups, padding=padding, dilation=conv.dilation)


def edges(module: Any, call: Call) -> nn.Module | None:
    return _MergedEdges(module) if is_plain(module, EDCNN) else None


class _MergedEdges(nn.Module):
    """EDCNN without concatenation: 1x1 weights on the image and its edges are one 3x3 filter."""

    def __init__(self, source: EDCNN) -> None:
        super().__init__()
        sobel, self.act = source.conv_sobel, nn.LeakyReLU()
        identity = nn.functional.pad(torch.ones(1, 1, 1, 1), [1] * 4)
        filters = torch.cat([identity, sobel.sobel_weight * sobel.sobel_factor]).flatten(1)
        for i in range(1, BLOCKS + 1):
            qconfig = getattr(source, f"conv_p{i}")
            of_edges, of_block = (
                qconfig.weight[:, : 1 + WIDTH, 0, 0],
                qconfig.weight[:, 1 + WIDTH :],
            )
            merged = (of_edges @ filters).reshape(WIDTH, 1, 3, 3)
            bias = qconfig.bias + of_edges[:, 1:] @ sobel.bias
            self.add_module(f"edges{i}", conv2d(merged, bias, padding=1))
            self.add_module(f"conv_p{i}", conv2d(of_block, None) if i > 1 else None)
            self.add_module(f"conv_f{i}", duplicate(getattr(source, f"conv_f{i}")))

    def forward(self, image: Tensor) -> Tensor:
        x = image
        for i in range(1, BLOCKS + 1):
            edges = getattr(self, f"edges{i}")(image)
            x = getattr(self, f"conv_p{i}")(self.act(x)) + edges if i > 1 else edges
            x = getattr(self, f"conv_f{i}")(self.act(x))
        out: Tensor = self.act(x + image)
        return out


def split_merges(module: Any, call: Call) -> nn.Module | None:
    return _TwoHalves(module) if is_plain(module, Merge) else None


class _TwoHalves(nn.Module):
    """MAP-NN's merge without concatenation. A runtime adds inside the second convolution."""

    def __init__(self, merge: Merge) -> None:
        super().__init__()
        self.skip, self.main = (conv2d(half, None) for half in merge.weight.chunk(2, 1))

    def forward(self, skip: Tensor, x: Tensor) -> Tensor:
        out: Tensor = self.skip(skip) + self.main(x)
        return out
