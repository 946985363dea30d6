"""ldct-benchmark's TransCT, another network: its tokens are channels, and its features pixels."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.networks.transct import HEADS, LAYERS, WIDTH, Blur, Combine, activated, convolutions

SIDE = 512
LOW_PIXELS, HIGH_PIXELS = (SIDE // 32) ** 2, (SIDE // 16) ** 2


def _halvings(*widths: int) -> nn.Sequential:
    return activated(*(nn.Conv2d(a, b, 5, 2, 2) for a, b in pairwise(widths)))


def _attention(width: int, keys: int) -> nn.MultiheadAttention:
    return nn.MultiheadAttention(width, HEADS, kdim=keys, vdim=keys, batch_first=True)


def _mlp(width: int) -> nn.Sequential:
    return activated(nn.Linear(width, 8 * width), nn.Linear(8 * width, width))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mha, self.ff = _attention(LOW_PIXELS, LOW_PIXELS), _mlp(LOW_PIXELS)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mha(x, x, x)[0]
        out: Tensor = x + self.ff(x)
        return out


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mha1, self.mha2 = (_attention(HIGH_PIXELS, keys) for keys in (HIGH_PIXELS, LOW_PIXELS))
        self.ff = _mlp(HIGH_PIXELS)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        x = x + self.mha1(x, x, x)[0]
        x = x + self.mha2(x, memory, memory)[0]
        out: Tensor = x + self.ff(x)
        return out


class TransCTLDCT(nn.Module):
    fixed_size = (SIDE, SIDE)

    def __init__(self) -> None:
        super().__init__()
        self.blur = Blur("reflect")
        self.conv_encoder_lf = nn.ModuleDict(
            {
                "base_encoder": _halvings(1, 16, 32),
                "lc1": _halvings(32, 64),
                "lc2": _halvings(64, WIDTH),
                "transformer_endoder": _halvings(32, 64, 128, WIDTH),  # So spelt in its files.
            }
        )
        self.conv_encoder_hf = convolutions(WIDTH, 3)
        self.memory = nn.Sequential(*(Encoder() for _ in range(LAYERS)))
        self.decoder = nn.ModuleList(Decoder() for _ in range(LAYERS))
        self.combine = Combine()

    def forward(self, image: Tensor) -> Tensor:
        to_trunk, to_fine, to_coarse, to_texture = self.conv_encoder_lf.values()
        low = self.blur(image)
        trunk = to_trunk(low)
        memory = self.memory(to_texture(trunk).flatten(2))
        high = self.conv_encoder_hf(F.pixel_unshuffle(image - low, 16))
        x = high.flatten(2)
        for layer in self.decoder:
            x = layer(x, memory)
        fine = to_fine(trunk)
        out: Tensor = self.combine(x.reshape(high.shape), to_coarse(fine), fine)
        return out
