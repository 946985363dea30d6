"""TransCT (Zhang et al., MICCAI 2021): the high band attends to the low band's texture."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.networks.layers import conv

WIDTH, HEADS, LAYERS = 256, 8, 3


class Blur(nn.Module):
    """An 11x11 Gaussian, one axis at a time. `mode` is how it pads."""

    taps: Tensor

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = mode
        taps = (-(torch.arange(-5.0, 6) ** 2) / (2 * 1.5**2)).softmax(0)
        self.register_buffer("taps", taps.reshape(1, 1, 1, -1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(F.conv2d(F.pad(x, [5] * 4, self.mode), self.taps), self.taps.mT)


def activated(*layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.LeakyReLU(0.2))))


def convolutions(width: int, count: int) -> nn.Sequential:
    return activated(*(conv(3, width, width) for _ in range(count)))


class Combine(nn.Module):
    """Rebuilds the image from the decoded map and two of the low band's."""

    def __init__(self) -> None:
        super().__init__()
        self.block1, self.block2 = convolutions(WIDTH, 2), convolutions(WIDTH // 4, 2)

    def forward(self, x: Tensor, coarse: Tensor, fine: Tensor) -> Tensor:
        x = x + coarse
        x = x + self.block1(x)
        # TensorFlow's depth-to-space has the channel last, and PyTorch's has it first.
        x = F.pixel_shuffle(x.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2), 2) + fine
        return F.pixel_shuffle(x + self.block2(x), 8)


class Attention(nn.Module):
    """Queries and keys share one projection."""

    def __init__(self) -> None:
        super().__init__()
        self.query_key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        query = self.query_key(x)
        key = query if memory is None else self.query_key(memory)
        value = self.value(x if memory is None else memory)
        q, k, v = (t.unflatten(2, (HEADS, -1)).transpose(1, 2) for t in (query, key, value))
        mixed = (q * (WIDTH // HEADS) ** -0.5 @ k.mT).softmax(-1) @ v
        out: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return out


class Layer(nn.Module):
    def __init__(self, decodes: bool) -> None:
        super().__init__()
        self.own, self.cross = Attention(), Attention() if decodes else None
        self.ff = activated(nn.Linear(WIDTH, 8 * WIDTH)).append(nn.Linear(8 * WIDTH, WIDTH))

    def forward(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        x = x + self.own(x)
        if self.cross is not None:
            x = x + self.cross(x, memory)
        out: Tensor = x + self.ff(x)
        return out


def _halvings(*widths: int) -> nn.Sequential:
    """Padded as by TensorFlow: one pixel before, and two after."""
    steps = ((nn.ZeroPad2d((1, 2, 1, 2)), nn.Conv2d(a, b, 5, 2)) for a, b in pairwise(widths))
    return activated(*(nn.Sequential(*step) for step in steps))


class TransCT(nn.Module):
    multiple = 32
    # Attention is over the whole image, so its memory grows as the square of the pixels.
    max_side = 1024

    def __init__(self) -> None:
        super().__init__()
        self.blur = Blur("constant")
        self.trunk, self.texture = _halvings(1, 16, 32), _halvings(32, 64, 128, WIDTH)
        self.fine, self.coarse = _halvings(32, 64), _halvings(64, WIDTH)
        self.encoder = nn.Sequential(*(Layer(decodes=False) for _ in range(LAYERS)))
        self.embed = convolutions(WIDTH, 3)
        self.decoder = nn.ModuleList(Layer(decodes=True) for _ in range(LAYERS))
        self.combine = Combine()

    def forward(self, image: Tensor) -> Tensor:
        low = self.blur(image)
        trunk = self.trunk(low)
        memory = self.encoder(self.texture(trunk).flatten(2).mT)
        high = self.embed(F.pixel_unshuffle(image - low, 16))
        x = high.flatten(2).mT
        for layer in self.decoder:
            x = layer(x, memory)
        fine = self.fine(trunk)
        out: Tensor = self.combine(x.mT.reshape(high.shape), self.coarse(fine), fine).relu()
        return out
