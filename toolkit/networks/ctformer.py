"""CTformer (Wang et al., Phys. Med. Biol. 2023): a token-to-token transformer on 64x64 tiles."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TILE, STRIDE, MARGIN = 64, 32, 16
WIDTH, HEADS = 64, 8
# The sides of a tile's three maps of tokens.
FINE, MIDDLE, COARSE = 29, 25, 23
ROLL = 2
EPSILON = 1e-8
# Each takes about 15 MB.
TILES_AT_ONCE = 8


class Performer(nn.Module):
    """Attention through random features, and an MLP. Its denominators can be as small as 1e-8."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.norm1, self.kqv = nn.LayerNorm(inputs), nn.Linear(inputs, 3 * width)
        directions = nn.init.orthogonal_(torch.empty(width // 2, width))
        self.w = nn.Parameter(directions * len(directions) ** 0.5, requires_grad=False)
        self.proj, self.norm2 = nn.Linear(width, width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def features(self, z: Tensor) -> Tensor:
        out: Tensor = (z @ self.w.float().T - (z * z).sum(-1, keepdim=True) / 2).exp()
        return out / float(len(self.w) ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        key, query, value = self.kqv(self.norm1(x)).unflatten(2, (3, -1)).unbind(2)
        with torch.autocast(x.device.type, enabled=False):
            key, query = self.features(key.float()), self.features(query.float())
            total = query @ key.sum(1)[..., None]
            mixed = query @ (key.mT @ value.float()) / (total + EPSILON)
        x = value + self.proj(mixed.to(value.dtype))
        out: Tensor = x + self.mlp(self.norm2(x))
        return out


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = (q * (WIDTH // HEADS) ** -0.5 @ k.mT).softmax(-1) @ v
        out: Tensor = self.proj(mixed.transpose(1, 2).flatten(2))
        return out


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential()
        self.mlp.fc1 = nn.Linear(WIDTH, 2 * WIDTH)
        self.mlp.act = nn.GELU()
        self.mlp.fc2 = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        out: Tensor = x + self.mlp(self.norm2(x))
        return out


class Regroup(nn.Module):
    """Roll a square map of tokens, and make a token of each of its patches."""

    def __init__(self, side: int, kernel: int, roll: int, *, stride: int = 1, dilation: int = 1):
        super().__init__()
        self.side, self.roll = side, roll
        self.patches = {"kernel_size": kernel, "stride": stride, "dilation": dilation}

    def forward(self, tokens: Tensor) -> Tensor:
        x = tokens.mT.unflatten(2, (self.side, self.side))
        return F.unfold(self.rolled(x, self.roll), **self.patches).mT

    @staticmethod
    def rolled(x: Tensor, roll: int) -> Tensor:
        return x.roll((roll, roll), (2, 3)) if roll else x


class Spread(Regroup):
    """The reverse, which sums where patches overlap."""

    def forward(self, tokens: Tensor) -> Tensor:
        x = F.fold(tokens.mT, (self.side, self.side), **self.patches)
        return self.rolled(x, -self.roll).flatten(2).mT


def _steps(kind: type[Regroup]) -> nn.ModuleList:
    return nn.ModuleList(
        [kind(TILE, 7, 0, stride=2), kind(FINE, 3, ROLL, dilation=2), kind(MIDDLE, 3, ROLL)]
    )


class CTformer(nn.Module):
    """Cuts the image into overlapping tiles, and keeps the middle of each."""

    multiple = STRIDE
    tile_overlap = STRIDE

    def __init__(self) -> None:
        super().__init__()
        patch = 9 * WIDTH
        self.regroups, self.spreads = _steps(Regroup), _steps(Spread)
        self.tokens_to_token = nn.ModuleDict(
            {
                "attention1": Performer(49, WIDTH),
                "attention2": Performer(patch, WIDTH),
                "project": nn.Linear(patch, WIDTH),
            }
        )
        rates = 10_000 ** -(torch.arange(0, WIDTH, 2) / WIDTH)
        angles = torch.arange(COARSE**2)[:, None] * rates
        table = torch.stack([angles.sin(), angles.cos()], 2).reshape(1, -1, WIDTH)
        self.pos_embed = nn.Parameter(table, requires_grad=False)
        self.blocks, self.norm = nn.Sequential(Block()), nn.LayerNorm(WIDTH)
        self.dconv1 = nn.ModuleDict(
            {
                "project": nn.Linear(WIDTH, patch),
                "attention2": Performer(WIDTH, patch),
                "attention1": Performer(WIDTH, 49),
            }
        )
        # Never used, but in every checkpoint.
        self.cls_token, self.head = nn.Parameter(torch.zeros(1, 1, WIDTH)), nn.Linear(WIDTH, 1000)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def denoise_tiles(self, tiles: Tensor) -> Tensor:
        """Map (N, 1, 64, 64) to the same, as the published network does."""
        skips = [tiles.flatten(2).mT]
        for regroup, layer in zip(self.regroups, self.tokens_to_token.values(), strict=True):
            skips.append(layer(regroup(skips[-1])))
        x = self.norm(self.blocks(skips.pop() + self.pos_embed))
        for layer, spread in zip(self.dconv1.values(), reversed(self.spreads), strict=True):
            x = spread(layer(x))
            x = x + skips.pop() if len(skips) > 1 else skips[0] - x
        out: Tensor = x.reshape(tiles.shape)
        return out

    def forward(self, image: Tensor) -> Tensor:
        n, _, h, w = image.shape
        down, across = h // STRIDE, w // STRIDE
        # A tile is 2x2 blocks of the padded image.
        x = F.pad(image, [MARGIN] * 4).reshape(n, down + 1, STRIDE, across + 1, STRIDE)
        x = torch.cat([x[:, :-1], x[:, 1:]], 2)
        x = torch.cat([x[:, :, :, :-1], x[:, :, :, 1:]], 4)
        tiles = x.transpose(2, 3).reshape(-1, 1, TILE, TILE)
        whole = torch.compiler.is_exporting() or not tiles.is_cpu
        x = torch.cat([*map(self.denoise_tiles, [tiles] if whole else tiles.split(TILES_AT_ONCE))])
        x = x[:, 0, MARGIN:-MARGIN, MARGIN:-MARGIN].reshape(n, down, across, STRIDE, STRIDE)
        return x.transpose(2, 3).reshape(image.shape)
