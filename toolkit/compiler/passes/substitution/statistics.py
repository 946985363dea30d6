"""InstanceNorm and GroupNorm with their sums taken a row at a time.

Runtimes add up a whole image in one fp32 total, which can be several HU off at 512x512.
"""

from typing import Any

from torch import Tensor, nn

from toolkit.compiler.passes.analysis import Call, is_plain
from toolkit.compiler.passes.quantization import constant


def substitute(norm: Any, call: Call) -> nn.Module | None:
    shape = call.shape or ()
    if len(shape) != 4:
        return None
    if is_plain(norm, nn.InstanceNorm2d) and not norm.track_running_stats:
        return _RowByRow(norm, shape[1])
    return _RowByRow(norm, norm.num_groups) if is_plain(norm, nn.GroupNorm) else None


class _RowByRow(nn.Module):
    def __init__(self, norm: Any, groups: int) -> None:
        super().__init__()
        self.groups, self.eps = groups, norm.eps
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
        if self.groups == means.shape[1]:
            return means
        grouped = means.unflatten(1, (self.groups, -1))
        out: Tensor = grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1, 2)
        return out
