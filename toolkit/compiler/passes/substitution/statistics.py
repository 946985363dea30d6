"""InstanceNorm and GroupNorm with their sums taken a row at a time.

Runtimes add up a whole image in one fp32 total, which can be several HU off at 512x512.
"""

from typing import Any

import torch
from torch import Tensor, nn

from toolkit.compiler.passes.analysis import Call, is_plain
from toolkit.compiler.passes.quantization import constant


def substitute(norm: Any, call: Call) -> nn.Module | None:
    shape = call.shape or ()
    if len(shape) != 4:
        return None
    if is_plain(norm, nn.InstanceNorm2d) and not norm.track_running_stats:
        return _RowByRow(norm, shape[1], 1)
    if is_plain(norm, nn.GroupNorm):
        return _RowByRow(norm, norm.num_groups, shape[1] // norm.num_groups)
    return None


class _RowByRow(nn.Module):
    def __init__(self, norm: Any, groups: int, size: int) -> None:
        super().__init__()
        self.eps, self.averaging = norm.eps, None
        if size > 1:
            group = torch.arange(groups * size) // size
            self.averaging = constant((group[:, None] == group)[..., None, None] / size)
        self.weight, self.bias = (
            None if each is None else constant(each[:, None, None])
            for each in (norm.weight, norm.bias)
        )

    def forward(self, x: Tensor) -> Tensor:
        # A flat map then gives exact zeros, not rounding errors for the gain to magnify.
        x = x - self._of_groups(x.narrow(2, x.shape[2] // 2, 1).narrow(3, x.shape[3] // 2, 1))
        x = x - self._mean(x)
        gain = (self._mean(x * x) + self.eps).rsqrt()
        x = x * (gain if self.weight is None else gain * self.weight)
        out: Tensor = x if self.bias is None else x + self.bias
        return out

    def _mean(self, x: Tensor) -> Tensor:
        """Return (N, C, 1, 1). A runtime would merge two reductions of one kind."""
        return self._of_groups((x.sum(2, keepdim=True) / x.shape[2]).mean(3, keepdim=True))

    def _of_groups(self, means: Tensor) -> Tensor:
        return means if self.averaging is None else nn.functional.conv2d(means, self.averaging)
