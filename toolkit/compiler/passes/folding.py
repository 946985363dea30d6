"""`fold` and `unfold` as convolutions with one-hot kernels. TensorRT has no Col2Im."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

NAME = "fold and unfold as convolutions"


class WithoutFolds(nn.Module):
    """Runs `model` with both replaced, wherever it calls them. `met` tells whether it did."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self._mode = model, _Replacing()

    @property
    def met(self) -> bool:
        return self._mode.met

    def forward(self, image: Tensor) -> Tensor:
        with self._mode:
            out: Tensor = self.model(image)
        return out


class _Replacing(TorchFunctionMode):
    met = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.unfold or func is F.fold:
            self.met = True
            func = unfold if func is F.unfold else fold
        return func(*args, **kwargs or {})


def unfold(
    input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    kernels = _one_hot(kernel_size, input)
    planes = input.reshape(-1, 1, *input.shape[-2:])
    patches = F.conv2d(planes, kernels, None, stride, padding, dilation)
    return patches.reshape(*input.shape[:-3], input.shape[-3] * len(kernels), -1)


def fold(
    input: Tensor,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    kernels, (height, width) = _one_hot(kernel_size, input), _pair(output_size)
    axes = zip(*map(_pair, (output_size, kernel_size, dilation, padding, stride)), strict=True)
    counts = [(side + 2 * pad - gap * (k - 1) - 1) // step + 1 for side, k, gap, pad, step in axes]
    planes = input.reshape(-1, len(kernels), *counts)
    sums = F.conv_transpose2d(planes, kernels, None, stride, dilation=dilation)
    # The last patch can end short of the edge, by less than a stride.
    (top, left), (down, across) = _pair(padding), _pair(stride)
    sums = F.pad(sums, [0, across, 0, down]).narrow(2, top, height).narrow(3, left, width)
    return sums.reshape(*input.shape[:-2], input.shape[-2] // len(kernels), height, width)


def _one_hot(kernel_size: Any, like: Tensor) -> Tensor:
    height, width = _pair(kernel_size)
    taps = torch.arange(height * width, device=like.device)
    return (taps[:, None] == taps).to(like.dtype).reshape(-1, 1, height, width)
