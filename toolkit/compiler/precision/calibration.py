"""What each layer of a network sees: the size of its values, and how much work it does."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from toolkit.compiler.passes.quantization import Layer, layers_of
from toolkit.networks.contract import Contract
from toolkit.runtimes import Batch
from toolkit.runtimes.torch import Eager

FP16 = torch.finfo(torch.float16)
# Room for images that drive a layer harder than the calibration's.
FP16_HEADROOM = 4
INT8_HEADROOM = 1.2
# A channel that stayed quiet may not do so on every image: it gets this share of the loudest.
INT8_QUIETEST = 0.5


@dataclass
class LayerStatistics:
    """`low` and `high` bound each input channel. `largest` has the largest magnitudes, by role.

    `not_int8` says why the layer cannot take int8, if it cannot.
    """

    low: Tensor
    high: Tensor
    transposed: bool
    not_int8: str | None
    largest: dict[str, float] = field(default_factory=dict)
    macs: int = 0

    def int8_reach(self) -> Tensor:
        reach = torch.maximum(self.high, -self.low)
        return INT8_HEADROOM * reach.clamp(min=INT8_QUIETEST * float(reach.max()) or 1)

    def fp16_fault(self) -> str | None:
        for role, value in self.largest.items():
            if not value * FP16_HEADROOM <= FP16.max:
                return f"its {role} reach {value:.3g}, and fp16 overflows at {FP16.max:g}"
            if 0 < value < FP16.tiny * FP16_HEADROOM:
                return f"its {role} reach only {value:.3g}, where fp16 underflows"
        return None


def calibrate(model: Contract, images: Iterable[Batch]) -> dict[str, LayerStatistics]:
    """Describe the layers that `images` go through, in the order in which they are first called."""
    layers: dict[str, LayerStatistics] = {}

    def record(name: str, layer: Layer, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if not inputs or not output.numel() or inputs[0].dtype != torch.float32:
            return
        axis = -1 if isinstance(layer, nn.Linear) else -3
        rows = inputs[0].movedim(axis, 0).reshape(inputs[0].shape[axis], -1)
        low, high = rows.amin(1), rows.amax(1)
        transposed, obstacle = isinstance(layer, nn.ConvTranspose2d), vars(layer).get("not_int8")
        statistics = layers.setdefault(name, LayerStatistics(low, high, transposed, obstacle))
        statistics.low, statistics.high = (
            torch.minimum(statistics.low, low),
            torch.maximum(statistics.high, high),
        )
        statistics.macs += layer.weight.numel() * output.numel() // output.shape[axis]
        roles = {"inputs": torch.stack([low, high]), "weights": layer.weight, "outputs": output}
        for role, values in roles.items():
            statistics.largest[role] = max(
                statistics.largest.get(role, 0), float(values.abs().max())
            )

    hooks = [
        layer.register_forward_hook(partial(record, name))
        for name, layer in layers_of(model.network).items()
    ]
    try:
        for image in images:
            Eager(model).run(image)
    finally:
        for hook in hooks:
            hook.remove()
    return layers
