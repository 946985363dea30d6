"""ldct-benchmark's CNN-10 (after Chen et al., Biomed. Opt. Express 2017)."""

from torch import Tensor, nn

from toolkit.networks.layers import conv


class CNN10(nn.Module):
    tile_overlap = 7

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            conv(9, 1, 64), nn.ReLU(), conv(3, 64, 32), nn.ReLU(), conv(5, 32, 1)
        )

    def forward(self, image: Tensor) -> Tensor:
        out: Tensor = self.layers(image)
        return out
