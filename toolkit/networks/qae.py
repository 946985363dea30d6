"""The quadratic autoencoder (Fan et al., IEEE TMI 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.networks.layers import check_switches

WIDTH = 15


class Quadratic(nn.Module):
    """r(x) * g(x) + b(x²), of three 3x3 convolutions. It starts as r alone."""

    def __init__(self, inputs: int, outputs: int, padding: int, transposed: bool) -> None:
        super().__init__()
        self.padding, self.transposed = padding, transposed
        shape = (inputs, outputs, 3, 3) if transposed else (outputs, inputs, 3, 3)
        self.W_r = nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), 0, 0.1, -0.2, 0.2))
        self.W_g, self.W_b = (nn.Parameter(torch.zeros(shape)) for _ in range(2))
        self.b_r, self.b_g, self.b_b = (nn.Parameter(torch.ones(outputs) * b) for b in (0, 1, 0))

    def forward(self, x: Tensor) -> Tensor:
        convolve = F.conv_transpose2d if self.transposed else F.conv2d
        r = convolve(x, self.W_r, self.b_r, padding=self.padding)
        g = convolve(x, self.W_g, self.b_g, padding=self.padding)
        return r * g + convolve(x * x, self.W_b, self.b_b, padding=self.padding)


class QAE(nn.Module):
    """Without `last_relu` it can give negative values, as standardised images need."""

    tile_overlap = 10

    def __init__(self, last_relu: bool = True) -> None:
        super().__init__()
        check_switches(last_relu=last_relu)
        self.encoder = nn.ModuleList(
            Quadratic(WIDTH if i else 1, WIDTH, int(i < 4), transposed=False) for i in range(5)
        )
        self.decoder = nn.ModuleList(
            Quadratic(WIDTH, WIDTH if i < 4 else 1, int(i > 0), transposed=True) for i in range(5)
        )
        self.act = nn.ReLU()
        self.last = nn.ReLU() if last_relu else nn.Identity()

    def forward(self, image: Tensor) -> Tensor:
        encoded = [image]
        for layer in self.encoder:
            encoded.append(self.act(layer(encoded[-1])))
        x = encoded[5]
        for i, layer in enumerate(self.decoder):
            x = layer(x) if i % 2 else layer(x) + encoded[4 - i]
            x = self.act(x) if i < 4 else self.last(x)
        return x
