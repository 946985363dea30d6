"""Convolutions and linear layers in fp32, fp16, bf16 or int8. Each takes and gives float32.

Exported, they become typed tensors between Casts, or symmetric Q/DQ pairs. Called on a CPU, they
round as that graph does and multiply in fp32, so any CPU can tell what a precision costs. On a GPU
they multiply in fp16 or bf16.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.spec import Precision

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# A CPU without VNNI adds pairs of products in 16 bits, which larger weights would overflow.
LARGEST_WEIGHT = 64
# Any step would do but 1, which OpenVINO drops, and then multiplies in fp32.
INT8_STEP = 2.0**-7

Layer = nn.Conv2d | nn.ConvTranspose2d | nn.Linear


@dataclass(frozen=True)
class Arithmetic:
    """How one layer computes.

    For int8, `reach` is the largest magnitude that each input channel can hold, and `unsigned`
    says that none is negative. `attention` is the precision of the attention that follows, where
    the layer makes its queries, keys and values.
    """

    precision: Precision = "fp32"
    reach: Tensor | None = None
    unsigned: bool = False
    attention: Precision = "fp32"


QConfig = Mapping[str, Arithmetic]
"""The layers that are not fp32, by their names in the network."""


def halves(layers: Mapping[str, Precision]) -> QConfig:
    """The mix for a GPU that has these layers in fp16 or bf16, and no int8."""
    return {name: Arithmetic(half, attention=half) for name, half in layers.items()}


def layers_of(network: nn.Module) -> dict[str, Layer]:
    """The layers that can be reduced. A subclass or a hook may compute something else."""
    return {
        name: layer
        for name, layer in network.named_modules()
        if type(layer) in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
        and isinstance(layer, Layer)
        and not layer._forward_pre_hooks
        and not (isinstance(layer, nn.ConvTranspose2d) and layer.groups > 1)
    }


def assign(network: nn.Module, qconfig: QConfig) -> None:
    """Quantize the layers in `qconfig`. They keep their types, which their parents may read."""
    layers = layers_of(network)
    for name, arithmetic in qconfig.items():
        layer = layers[name]
        if isinstance(layer, nn.Linear):
            install(layer, Dense(layer.weight, layer.bias, arithmetic))
        else:
            install(layer, Convolution(layer, arithmetic))


def install(layer: nn.Module, quantized: "QuantizedLayer") -> None:
    layer.quantized = quantized
    layer.forward = quantized.forward


def quantized_of(layer: nn.Module) -> "QuantizedLayer | None":
    return getattr(layer, "quantized", None)


def arithmetic_of(layer: nn.Module) -> Arithmetic:
    quantized = quantized_of(layer)
    return Arithmetic() if quantized is None else quantized.arithmetic


def lower(x: Tensor, precision: Precision) -> Tensor:
    """Round to fp16 or bf16, if that is the precision."""
    if precision not in DTYPES:
        return x
    x = x.to(DTYPES[precision])
    return x.float() if x.is_cpu and not torch.onnx.is_in_onnx_export() else x


def constant(value: Tensor) -> nn.Parameter:
    return nn.Parameter(value.detach().clone(memory_format=torch.contiguous_format), False)


def stored(value: Tensor, precision: Precision) -> nn.Parameter:
    """A constant that `lower` need not convert."""
    return constant(value.to(DTYPES.get(precision, torch.float32)))


class QuantizedLayer(nn.Module):
    """Weights, whose channels lie along the axes `inputs` and `outputs`, in an arithmetic.

    TensorRT takes one int8 step for a whole input. So each channel is first scaled to fill the
    range, and the weights undo that.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, arithmetic: Arithmetic, inputs: int, outputs: int
    ) -> None:
        super().__init__()
        self.arithmetic, self.precision, self.outputs = arithmetic, arithmetic.precision, outputs
        self.bias = None if bias is None else stored(bias, self.precision)
        if self.precision != "int8":
            self.weight = stored(weight, self.precision)
            return
        reach = arithmetic.reach
        assert reach is not None
        if len(reach) != weight.shape[inputs]:  # The groups of a convolution share one.
            reach = reach.max()[None]
        self.dtype = torch.uint8 if arithmetic.unsigned else torch.int8
        self.gain = constant(torch.iinfo(self.dtype).max * INT8_STEP / reach)
        weight = weight.detach() / _along(self.gain, inputs, weight.ndim)
        steps = weight.abs().movedim(outputs, 0).flatten(1).amax(1) / LARGEST_WEIGHT
        self.steps = constant(torch.where(steps > 0, steps, 1))
        counts = weight / _along(self.steps, outputs, weight.ndim)
        self.weight = constant(counts.round().to(torch.int8))
        self.step = constant(torch.tensor(INT8_STEP))
        self.zero = constant(torch.zeros((), dtype=self.dtype))

    def operand(self, x: Tensor, axis: int = -1) -> Tensor:
        """Round an input whose channels lie along `axis`."""
        if self.precision != "int8":
            return lower(x, self.precision)
        return self._decode(self._quantise(x * _along(self.gain, axis, x.ndim)))

    def weights(self) -> Tensor:
        if self.precision != "int8":
            return lower(self.weight, self.precision)
        if not torch.onnx.is_in_onnx_export():
            return self.weight * _along(self.steps, self.outputs, self.weight.ndim)
        # No zero point: where layers share one, OpenVINO can leave them in fp32.
        return _node("DequantizeLinear", torch.float32, self.weight, self.steps, axis=self.outputs)

    def biases(self) -> Tensor | None:
        return None if self.bias is None else lower(self.bias, self.precision)

    def widen(self, y: Tensor) -> Tensor:
        return lower(y, self.precision).float()

    def _quantise(self, x: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            ends = torch.iinfo(self.dtype)
            return (x / INT8_STEP).round().clamp(ends.min, ends.max).to(self.dtype)
        return _node("QuantizeLinear", self.dtype, x, self.step, self.zero)

    def _decode(self, x: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            return x * INT8_STEP
        return _node("DequantizeLinear", torch.float32, x, self.step, self.zero)


class Dense(QuantizedLayer):
    """A linear layer."""

    def __init__(self, weight: Tensor, bias: Tensor | None, arithmetic: Arithmetic) -> None:
        super().__init__(weight.T, bias, arithmetic, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(self.operand(x))

    def multiply(self, x: Tensor) -> Tensor:
        """Take an operand, which layers of one arithmetic can share."""
        y, bias = x @ self.weights(), self.biases()
        return self.widen(y if bias is None else y + bias)


class Convolution(QuantizedLayer):
    """Stands in for a convolution or a transposed one."""

    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d, arithmetic: Arithmetic) -> None:
        inputs = int(not conv.transposed)
        super().__init__(conv.weight, conv.bias, arithmetic, inputs, 1 - inputs)
        self.conv = (conv,)  # Not as a child, since this becomes one of its children.

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        (conv,) = self.conv
        x, weight, bias = self.operand(x, -3), self.weights(), self.biases()
        if isinstance(conv, nn.Conv2d):
            return self.widen(conv._conv_forward(x, weight, bias))
        stride, padding, kernel, dilation = (
            list(map(int, pair))
            for pair in (conv.stride, conv.padding, conv.kernel_size, conv.dilation)
        )
        extra = conv._output_padding(x, output_size, stride, padding, kernel, 2, dilation)
        return self.widen(F.conv_transpose2d(x, weight, bias, stride, padding, extra, 1, dilation))


def _along(vector: Tensor, axis: int, dimensions: int) -> Tensor:
    return vector.reshape(-1, *[1] * (dimensions - 1 - axis % dimensions))


def _node(name: str, dtype: torch.dtype, *inputs: Tensor, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=inputs[0].shape)
