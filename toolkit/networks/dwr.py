"""The DWR + attention network (Mathematics 2024, 12, 2313): a U-Net of dilated residual blocks.

This is a reconstruction, fitted to the published size and cost. docs/networks.md says where it
departs from the paper's text.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from toolkit.networks.layers import check_positive, check_switches, conv


class Block(nn.Module):
    """A deep and wide residual block, or without `dwr` an ordinary one."""

    def __init__(self, width: int, dwr: bool, dilation: int) -> None:
        super().__init__()
        wide = 2 * width
        if dwr:
            dilated = [conv(3, wide, wide, dilation=dilation) for _ in range(2)]
            *hidden, last = conv(1, width, wide), *dilated, conv(1, wide, width)
        else:
            *hidden, last = conv(3, width, width), conv(3, width, width)
        self.body = nn.Sequential(*(m for layer in hidden for m in (layer, nn.PReLU())), last)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = x + self.body(x)
        return out


class ChannelAttention(nn.Module):
    """Restormer's attention among channels, each a row over the whole image."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = conv(1, width, 3 * width, bias=False)
        self.local = nn.Conv2d(3 * width, 3 * width, 3, padding=1, groups=3 * width, bias=False)
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.proj = conv(1, width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        rows = self.local(self.qkv(normed)).flatten(2).unflatten(1, (3, self.heads, -1))
        # Sums over an image overflow fp16, so they stay in fp32 whatever the network is in.
        with torch.autocast(x.device.type, enabled=False):
            q, k = rows[:, 0].float(), rows[:, 1].float()
            cosines = q @ k.mT / (_length(q) * _length(k).mT)
        weights = (cosines * self.temperature).softmax(-1).to(rows.dtype)
        out: Tensor = x + self.proj((weights @ rows[:, 2]).reshape(x.shape))
        return out


def _length(rows: Tensor) -> Tensor:
    return (rows * rows).sum(-1, keepdim=True).sqrt().clamp(min=1e-12)


class DWRNet(nn.Module):
    """Denoise values from 0 to 1. The paper's ablations turn off `attention`, then `dwr` too.

    Without `tanh` the end is linear, so that a clean image can pass unchanged.
    """

    def __init__(
        self,
        channels: int = 1,
        widths: Sequence[int] = (64, 96, 128, 160, 192),
        heads: int = 4,
        dwr: bool = True,
        attention: bool = True,
        tanh: bool = True,
        dilation: int = 4,
    ) -> None:
        super().__init__()
        check_positive(channels=channels, heads=heads, widths=min(widths), dilation=dilation)
        check_switches(dwr=dwr, attention=attention, tanh=tanh)
        if not 2 <= len(widths) <= 7 or (attention and any(w % heads for w in widths[1:])):
            raise ValueError("widths must have 2 to 7 levels, and heads divide all but the first")
        self.head = conv(3, channels, widths[0])
        self.blocks, self.downs, self.gates, self.ups = (nn.ModuleList() for _ in range(4))
        for fine, coarse in pairwise(widths):
            self.blocks.append(Block(fine, dwr, dilation))
            self.gates.append(conv(1, fine, fine))
            self.downs.append(nn.Sequential(nn.Conv2d(fine, coarse, 3, 2, 1), nn.ReLU()))
            mixer = ChannelAttention(coarse, heads) if attention else nn.Identity()
            up = nn.ConvTranspose2d(coarse, fine, 3, 2, 1, output_padding=1)
            self.ups.append(nn.Sequential(Block(coarse, dwr, dilation), mixer, up, nn.ReLU()))
        self.tail = conv(3, widths[0], channels)

        self.image_channels, self.tanh = channels, tanh
        self.multiple = 2 ** (len(widths) - 1)
        # Each level has two blocks, a step down and a step up, and twice the stride of the last.
        reach = 2 + 3 * ((2 * dilation if dwr else 2) + 1) * (self.multiple - 1)
        self.tile_overlap = None if attention else reach + -reach % self.multiple

    def forward(self, image: Tensor) -> Tensor:
        image = 2 * image - 1
        x, skips = self.head(image), []
        for block, gate, down in zip(self.blocks, self.gates, self.downs, strict=True):
            x = block(x)
            skips.append(gate(x))
            x = down(x)
        for up in reversed(list(self.ups)):
            x = up(x) + skips.pop()
        out: Tensor = self.tail(x) + image
        return ((torch.tanh(out) if self.tanh else out) + 1) / 2
