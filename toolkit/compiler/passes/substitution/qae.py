"""QAE in plain convolutions, with a sixteenth channel of zeros to fill a vector register."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.compiler.passes.analysis import Call, is_plain
from toolkit.compiler.passes.layers import conv2d, untranspose
from toolkit.compiler.passes.quantization import Convolution, arithmetic_of
from toolkit.networks.loading.own import duplicate
from toolkit.networks.qae import QAE, WIDTH, Quadratic


def substitute(module: Any, call: Call) -> nn.Module | None:
    """It takes the whole network, since a wider layer does not fit between the old ones."""
    if not is_plain(module, QAE):
        return None
    network: QAE = duplicate(module)
    for path, layer in list(network.named_modules()):
        if isinstance(layer, Quadratic):
            network.set_submodule(path, Three(layer))
    return network


class Three(nn.Module):
    """A CPU's runtime does the product and the sum inside these, which it cannot inside one."""

    def __init__(self, source: Quadratic) -> None:
        super().__init__()

        def plain(weight: Tensor, bias: Tensor) -> nn.Conv2d:
            weight = untranspose(weight) if source.transposed else weight
            outputs, inputs = (int(n == WIDTH) for n in weight.shape[:2])
            return conv2d(
                F.pad(weight, [0, 0, 0, 0, 0, inputs, 0, outputs]),
                F.pad(bias, [0, outputs]),
                padding=2 - source.padding if source.transposed else source.padding,
            )

        self.r, self.g = plain(source.W_r, source.b_r), plain(source.W_g, source.b_g)
        self.b = plain(source.W_b, source.b_b)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.r(x) * self.g(x) + self.b(x * x)
        return out

    def merged(self) -> nn.Module:
        """As one convolution, if they share a precision that needs no calibration."""
        precision, *others = {arithmetic_of(conv).precision for conv in (self.r, self.g, self.b)}
        return self if others or precision == "int8" else _One(self)


class _One(nn.Module):
    """One convolution of x beside x², which is a third of the launches on a GPU."""

    def __init__(self, three: Three) -> None:
        super().__init__()
        r, g, b = three.r, three.g, three.b
        zeros = torch.zeros_like(r.weight)
        rows = ((r.weight, zeros), (g.weight, zeros), (zeros, b.weight))
        weight = torch.cat([torch.cat(row, 1) for row in rows])
        bias = torch.cat([conv.bias for conv in (r, g, b) if conv.bias is not None])
        self.conv = Convolution(conv2d(weight, bias, padding=r.padding), arithmetic_of(r))

    def forward(self, x: Tensor) -> Tensor:
        r, g, b = self.conv(torch.cat([x, x * x], 1)).unflatten(1, (3, -1)).unbind(1)
        out: Tensor = r * g + b
        return out
