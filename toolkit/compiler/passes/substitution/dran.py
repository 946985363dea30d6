"""DRAN's dynamic convolution, in forms that export at any batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.compiler.passes.analysis import Call, is_plain
from toolkit.compiler.passes.layers import conv2d
from toolkit.compiler.passes.quantization import arithmetic_of, lower
from toolkit.compiler.passes.substitution.norms import affine_of
from toolkit.networks.dran import DRAN, KERNELS, WIDTH, DynamicConv
from toolkit.networks.loading.own import duplicate


def substitute(module: Any, call: Call) -> nn.Module | None:
    if not is_plain(module, DRAN):
        return None
    network: DRAN = duplicate(module)
    for i, layer in enumerate(list(network.block1)):
        if isinstance(layer, DynamicConv):
            network.block1[i] = Mixed(layer, network.block1[i + 1])
            network.block1[i + 1] = nn.Identity()
    return network


class Mixed(nn.Module):
    """Runs all the kernels and mixes their outputs, or with `one_by_one` mixes the kernels.

    That takes a quarter of the work, but needs a fixed batch. The shares sum to 1, so the norm
    after it folds into each kernel.
    """

    one_by_one = False

    def __init__(self, source: DynamicConv, norm: nn.Module) -> None:
        super().__init__()
        gain, offset = affine_of(norm)
        self.attention = source.attention
        weight, bias = source.weight * gain[:, None, None, None], source.bias * gain + offset
        self.kernels = conv2d(weight.flatten(0, 1), bias.flatten(), padding=1)
        self.kernels.not_int8 = "its kernel is mixed for each image"  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        shares: Tensor = self.attention(x)
        if not self.one_by_one:
            each: Tensor = self.kernels(x).unflatten(1, (KERNELS, WIDTH))
            return (each * shares[:, :, None, None, None]).sum(1)
        assert self.kernels.bias is not None
        precision = arithmetic_of(self.kernels).precision
        weights = (shares @ self.kernels.weight.reshape(KERNELS, -1)).reshape(
            -1, WIDTH, WIDTH, 3, 3
        )
        biases = shares @ self.kernels.bias.reshape(KERNELS, -1)
        x, weights, biases = (lower(each, precision) for each in (x, weights, biases))
        if len(x) == 1:  # A runtime would copy even a slice of everything.
            y = F.conv2d(x, weights[0], biases[0], padding=1)
        else:
            y = torch.cat(
                [F.conv2d(x[i : i + 1], weights[i], biases[i], padding=1) for i in range(len(x))]
            )
        return lower(y, precision).float()
