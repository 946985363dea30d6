"""A convolution to very few channels, as a strided one to a block of pixels.

A CPU computes 16 output channels at a time, so a denoiser's last layer otherwise wastes 15.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.compiler.passes.quantization import Arithmetic, QuantizedLayer

LANES = 16


def block_of(conv: nn.Conv2d) -> int:
    """The side of the block that `conv` is best computed in."""
    simple = conv.stride == conv.dilation == (1, 1)
    if not simple or conv.groups > 1 or conv.in_channels < LANES or min(conv.kernel_size) < 3:
        return 1
    return next((side for side in (4, 2) if conv.out_channels * side**2 <= LANES), 1)


class Packed(QuantizedLayer):
    """Stands in for `conv`, of stride 1, as if it had this `padding` and no dilation."""

    def __init__(self, conv: nn.Conv2d, arithmetic: Arithmetic, padding: tuple[int, int]) -> None:
        self.block = block = block_of(conv)
        self.padding, self.kernel, self.groups = padding, conv.kernel_size, conv.groups
        shifted = [
            F.pad(conv.weight, [x, block - 1 - x, y, block - 1 - y])
            for y in range(block)
            for x in range(block)
        ]
        bias = None if conv.bias is None else conv.bias.repeat_interleave(block**2)
        super().__init__(torch.stack(shifted, 1).flatten(0, 1), bias, arithmetic, 1, 0)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(self.operand(x, -3))

    def multiply(self, x: Tensor) -> Tensor:
        """Take an operand."""
        block = self.block
        sides = zip(x.shape[-2:], self.padding, self.kernel, strict=True)
        h, w = (side + 2 * padding - k + 1 for side, padding, k in sides)
        # Where the last block is not whole, one more at each end covers it.
        top, left = (block if side % block else 0 for side in (h, w))
        padding = self.padding[0] + top, self.padding[1] + left
        y = self.widen(F.conv2d(x, self.weights(), self.biases(), block, padding, 1, self.groups))
        return y if block == 1 else F.pixel_shuffle(y, block)[..., top : top + h, left : left + w]
