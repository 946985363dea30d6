"""WaveletDFDS-Net (Electronics 2024, 13, 1906): convolution and Swin streams on wavelet bands.

The authors published no code. Where the paper is silent we use the Haar wavelet, ReLU, concatenated
streams, shifts of 0 and 4, Swin's relative position tables and a global skip.
"""

import math

import torch
from torch import Tensor, nn

from toolkit.networks.layers import check_switches, conv
from toolkit.networks.swin import SwinBlock
from toolkit.networks.wavelet import DWT, IDWT

STAGES = 3
WINDOW = 8


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = conv(3, width, width)
        self.act = nn.ReLU()
        self.conv2 = conv(3, width, width)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = x + self.conv2(self.act(self.conv1(x)))
        return out


class Stage(nn.Module):
    """Feed one input to both streams and fuse their outputs."""

    def __init__(self, width: int, nc: int, nt: int, heads: int) -> None:
        super().__init__()
        self.convs = nn.Sequential(*(ResidualBlock(width) for _ in range(nc)))
        self.swins = nn.Sequential(
            *(SwinBlock(width, heads, WINDOW, shift=i % 2 * WINDOW // 2) for i in range(nt))
        )
        self.fuse = conv(3, width * (bool(nc) + bool(nt)), width)

    def streams(self, x: Tensor) -> list[Tensor]:
        streams = []
        if self.convs:
            streams.append(self.convs(x))
        if self.swins:
            streams.append(self.swins(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))
        return streams

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.fuse(torch.cat(self.streams(x), 1))
        return out


class WaveletDFDSNet(nn.Module):
    """Denoise (N, channels, H, W), where H and W are multiples of `self.multiple`.

    `nc` and `nt` count the residual and the Swin blocks of a stage; 0 removes that stream.
    `dwt=False` works on the image itself.
    """

    def __init__(
        self,
        nc: int = 2,
        nt: int = 2,
        width: int = 64,
        heads: int = 8,
        dwt: bool = True,
        wavelet: str = "haar",
        channels: int = 1,
    ) -> None:
        super().__init__()
        if min(nc, nt) < 0 or nc + nt == 0:
            raise ValueError("nc and nt must not be negative, and one must be above 0")
        if min(width, heads, channels) < 1 or (nt and width % heads):
            raise ValueError("width, heads and channels must be positive, and heads divide width")
        check_switches(dwt=dwt)
        bands = 4 * channels if dwt else channels
        self.dwt = DWT(channels, wavelet) if dwt else nn.Identity()
        self.head = conv(3, bands, width)
        self.stages = nn.Sequential(*(Stage(width, nc, nt, heads) for _ in range(STAGES)))
        self.tail = conv(3, width, bands)
        self.idwt = IDWT(channels, wavelet) if dwt else nn.Identity()
        # Training starts close to the identity.
        with torch.no_grad():
            for parameter in self.tail.parameters():
                parameter.mul_(0.01)

        self.image_channels = channels
        self.multiple = WINDOW * (2 if dwt else 1)
        swin_reach = WINDOW - 1 + (nt - 1) * WINDOW // 2 if nt else 0
        reach = 2 + STAGES * (max(2 * nc, swin_reach) + 1)
        # Longer wavelets wrap around the image, so no tile can stand alone.
        wraps = isinstance(self.dwt, DWT) and self.dwt.margin > 0
        self.tile_overlap = None if wraps else math.ceil(reach / WINDOW) * self.multiple

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = x + self.idwt(self.tail(self.stages(self.head(self.dwt(x)))))
        return out
