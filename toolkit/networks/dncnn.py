"""DnCNN (Zhang et al., IEEE TIP 2017): a plain stack of convolutions that predicts the noise."""

from torch import Tensor, nn

from toolkit.networks.layers import check_positive, check_switches, conv


class DnCNN(nn.Module):
    """`depth` counts the convolutions. `bias` says which have one: "none", "first" or "all"."""

    def __init__(
        self,
        depth: int = 17,
        width: int = 64,
        channels: int = 1,
        norm: bool = True,
        bias: str = "none",
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        check_positive(depth=depth, width=width, channels=channels)
        check_switches(norm=norm)
        if depth < 2 or bias not in ("none", "first", "all"):
            raise ValueError("depth must be at least 2, and bias none, first or all")
        self.dncnn = nn.Sequential(conv(3, channels, width, bias=bias != "none"), nn.ReLU())
        for _ in range(depth - 2):
            self.dncnn.append(conv(3, width, width, bias=bias == "all"))
            self.dncnn.extend([nn.BatchNorm2d(width, eps), nn.ReLU()] if norm else [nn.ReLU()])
        self.dncnn.append(conv(3, width, channels, bias=bias == "all"))
        *hidden, last = (layer for layer in self.dncnn if isinstance(layer, nn.Conv2d))
        for layer in hidden:
            nn.init.kaiming_normal_(layer.weight)
        last.weight.data *= 0.1  # Training starts close to the identity.
        self.image_channels, self.tile_overlap = channels, depth

    def forward(self, image: Tensor) -> Tensor:
        out: Tensor = image - self.dncnn(image)
        return out
