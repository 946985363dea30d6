"""An ordinary U-Net that the kernels were not tuned on: toolkit bench unet.py:UNet --range 0 1"""

from itertools import pairwise

import torch
from torch import nn


def block(inputs, outputs):
    first, second = (nn.Conv2d(n, outputs, 3, padding=1) for n in (inputs, outputs))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width=32, levels=4):
        super().__init__()
        widths = [width * 2**level for level in range(levels)]
        self.downs = nn.ModuleList(block(a, b) for a, b in pairwise([1, *widths]))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairwise(widths))
        self.merges = nn.ModuleList(block(b, a) for a, b in pairwise(widths))
        self.tail, self.multiple = nn.Conv2d(width, 1, 1), 2 ** (levels - 1)

    def forward(self, image):
        skips = [self.downs[0](image)]
        for down in self.downs[1:]:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.ups[::-1], self.merges[::-1], strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return image + self.tail(x)
