"""The generator of ldct-benchmark's WGAN-VGG (after Yang et al., IEEE TMI 2018)."""

from torch import Tensor, nn

from toolkit.networks.layers import conv

WIDTH, DEPTH = 32, 8


class WGANVGG(nn.Module):
    tile_overlap = DEPTH

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(conv(3, 1, WIDTH))
        for outputs in [WIDTH] * (DEPTH - 2) + [1]:
            self.net.extend([nn.ReLU(), conv(3, WIDTH, outputs)])

    def forward(self, image: Tensor) -> Tensor:
        out: Tensor = self.net(image)
        return out
