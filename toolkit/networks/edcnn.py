"""EDCNN (Liang et al., ICSP 2020): densely connected blocks that all see the image's edges."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.networks.layers import conv

WIDTH, BLOCKS = 32, 8
SOBELS = (
    ((-1, -2, -1), (0, 0, 0), (1, 2, 1)),
    ((-1, 0, 1), (-2, 0, 2), (-1, 0, 1)),
    ((-2, -1, 0), (-1, 0, 1), (0, 1, 2)),
    ((0, 1, 2), (-1, 0, 1), (-2, -1, 0)),
)


class Sobel(nn.Module):
    """Fixed edge filters, each with a learned strength."""

    def __init__(self) -> None:
        super().__init__()
        filters = torch.tensor(SOBELS * (WIDTH // 4), dtype=torch.float32)[:, None]
        self.sobel_weight = nn.Parameter(filters, requires_grad=False)
        self.sobel_factor = nn.Parameter(torch.ones(WIDTH, 1, 1, 1))
        self.bias = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.sobel_weight * self.sobel_factor, self.bias, padding=1)


class EDCNN(nn.Module):
    tile_overlap = BLOCKS + 1

    def __init__(self) -> None:
        super().__init__()
        self.conv_sobel = Sobel()
        for i in range(1, BLOCKS + 1):
            self.add_module(f"conv_p{i}", conv(1, 1 + WIDTH * min(i, 2), WIDTH))
            self.add_module(f"conv_f{i}", conv(3, WIDTH, WIDTH if i < BLOCKS else 1))
        self.act = nn.LeakyReLU()

    def forward(self, image: Tensor) -> Tensor:
        x = edges = torch.cat([image, self.conv_sobel(image)], 1)
        for i in range(1, BLOCKS + 1):
            x = getattr(self, f"conv_f{i}")(self.act(getattr(self, f"conv_p{i}")(x)))
            if i < BLOCKS:
                x = torch.cat([edges, self.act(x)], 1)
        out: Tensor = self.act(x + image)
        return out
