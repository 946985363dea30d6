"""The contract of every artifact: float32 NCHW in physical units, in and out, at any size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.spec import Spec


def describe(network: nn.Module, name: str, **fields: Any) -> Spec:
    """Make a Spec from the limits that `network` states as attributes, and from `fields`."""
    multiple = getattr(network, "multiple", 1)
    return Spec(
        network=name,
        channels=getattr(network, "channels", 1),
        multiple=multiple,
        min_side=max(16, multiple),
        tile_overlap=getattr(network, "tile_overlap", None),
        **fields,
    )


class Contract(nn.Module):
    """Wrap a network in its scaling, padding, cropping and pass-through."""

    def __init__(self, network: nn.Module, spec: Spec) -> None:
        super().__init__()
        self.network = network
        self.spec = spec
        self.low, self.high = spec.range
        self.offset = spec.normalize[0]
        self.scale = spec.normalize[1] - spec.normalize[0]
        self.multiple = spec.multiple

    def normalize(self, image: Tensor) -> Tensor:
        # Clamping shows scanner padding to the network as air, so that it leaves no rim.
        return (image.clamp(self.low, self.high) - self.offset) / self.scale

    def padded(self, side: int) -> int:
        return (side + self.multiple - 1) // self.multiple * self.multiple

    def forward(self, image: Tensor) -> Tensor:
        h, w = image.shape[-2:]
        x = self.normalize(image)
        y = self.network(F.pad(x, [0, self.padded(w) - w, 0, self.padded(h) - h], mode="reflect"))
        # Adding the change, instead of undoing the scaling, keeps an identity network exact.
        denoised = image + (y[:, :, :h, :w] - x) * self.scale
        return torch.where((image < self.low) | (image > self.high), image, denoised)
