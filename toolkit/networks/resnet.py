"""ldct-benchmark's ResNet, which predicts the noise."""

from torch import Tensor, nn

from toolkit.networks.layers import check_positive, conv


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(conv(3, width, width), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1, groups=8), nn.BatchNorm2d(width), nn.ReLU()),
            conv(1, width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = x + self.layers(x)
        return out


class ResNet(nn.Module):
    def __init__(self, width: int = 128, blocks: int = 10) -> None:
        super().__init__()
        check_positive(width=width, blocks=blocks)
        self.in_conv = conv(9, 1, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.out_conv = conv(3, width, 1)
        self.tile_overlap = 5 + 2 * blocks

    def forward(self, image: Tensor) -> Tensor:
        out: Tensor = image - self.out_conv(self.blocks(self.in_conv(image)))
        return out
