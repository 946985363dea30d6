"""A small U-Net at half and quarter resolution, of plain convolutions alone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.networks.layers import check_positive, conv
from toolkit.networks.waveletdfds import ResidualBlock


class FastNet(nn.Module):
    """`width` channels at half resolution, around `blocks` blocks of `inner` at a quarter."""

    multiple = 4

    def __init__(
        self, width: int = 32, inner: int = 64, blocks: int = 2, channels: int = 1
    ) -> None:
        super().__init__()
        check_positive(width=width, inner=inner, blocks=blocks, channels=channels)
        self.head = nn.Conv2d(channels, width, 6, 2, 2)
        self.encoder = ResidualBlock(width)
        self.down = nn.Conv2d(width, inner, 2, 2)
        self.middle = nn.Sequential(*(ResidualBlock(inner) for _ in range(blocks)))
        self.up = nn.ConvTranspose2d(inner, width, 2, 2)
        self.decoder = ResidualBlock(width)
        self.tail = conv(3, width, 4 * channels)
        # Training starts close to the identity.
        with torch.no_grad():
            for parameter in self.tail.parameters():
                parameter.mul_(0.01)

        self.image_channels = channels
        self.tile_overlap = 16 + 8 * blocks

    def forward(self, x: Tensor) -> Tensor:
        fine = self.encoder(self.head(x))
        fine = self.decoder(fine + self.up(self.middle(self.down(fine))))
        return x + F.pixel_shuffle(self.tail(fine), 2)
