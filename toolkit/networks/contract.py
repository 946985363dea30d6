"""The contract of every artifact: float32 NCHW in physical units, in and out, at any size."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.spec import FLOOR_HU, MAX_SIDE, PADDING_BELOW_HU, Spec, as_size


def describe(
    network: nn.Module,
    name: str,
    *,
    multiple: int | None = None,
    channels: int | None = None,
    **fields: Any,
) -> Spec:
    """Make a Spec from the limits that `network` states as attributes, and from `fields`."""

    def stated(attribute: str) -> int | None:
        value = getattr(network, attribute, None)
        return value if isinstance(value, int) else None

    multiple = math.lcm(multiple or 1, stated("multiple") or 1)
    size = getattr(network, "fixed_size", None)
    return Spec(
        network=name,
        channels=channels or stated("image_channels") or 1,
        multiple=multiple,
        min_side=max(16, multiple, stated("min_side") or 0),
        max_side=min(MAX_SIDE, stated("max_side") or MAX_SIDE),
        size=as_size(size) if isinstance(size, tuple) and len(size) == 2 else None,
        tile_overlap=stated("tile_overlap"),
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
        # What the network sees in padding that has no real pixel near it.
        self.black = FLOOR_HU if spec.unit else 0

    def normalize(self, image: Tensor) -> Tensor:
        return (image.clamp(self.low, self.high) - self.offset) / self.scale

    def padded(self, side: int) -> int:
        return (side + self.multiple - 1) // self.multiple * self.multiple

    def forward(self, image: Tensor) -> Tensor:
        h, w = image.shape[-2:]
        padding = image < PADDING_BELOW_HU
        x = _fill(self.normalize(torch.where(padding, self.black, image)), padding)
        padded = F.pad(x, [0, self.padded(w) - w, 0, self.padded(h) - h], mode="reflect")
        y = self.network(padded)
        if not isinstance(y, Tensor):
            raise ValueError(f"the network gave a {type(y).__name__}, not a tensor")
        # Cropping and broadcasting would hide a wrong shape.
        if not torch.compiler.is_exporting() and y.shape != padded.shape:
            raise ValueError(f"the network turned {tuple(padded.shape)} into {tuple(y.shape)}")
        # Adding the change, instead of undoing the scaling, keeps an identity network exact.
        y = y[:, :, :h, :w]
        denoised = image + (-y if self.spec.predicts_noise else y - x) * self.scale
        return torch.where(padding | (image < self.low) | (image > self.high), image, denoised)


def _fill(x: Tensor, padding: Tensor) -> Tensor:
    """Give padding the mean of the real pixels near it.

    The network would soften a step at the edge of the scan field, and leave a dark rim on tissue.
    """
    real = (~padding).to(x.dtype)
    total, count = _box_sum(x * real), _box_sum(real)
    return torch.where(padding & (count > 0.5), total / count.clamp(min=1), x)


def _box_sum(x: Tensor) -> Tensor:
    """Sum over 9x9 pixels. Runtimes pool a single channel several times slower than this."""
    x = F.pad(x, [4] * 4)
    for step in (1, 3):
        x = x[:, :, : -2 * step] + x[:, :, step:-step] + x[:, :, 2 * step :]
        x = x[..., : -2 * step] + x[..., step:-step] + x[..., 2 * step :]
    return x
