"""pytorch-wavelets' transforms as fixed convolutions, at any size and in each of its modes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.compiler.passes.analysis import Call

HEIGHT, WIDTH = 2, 3
PERIODIZATION = ("per", "periodization")


def substitute(module: nn.Module, call: Call) -> nn.Module | None:
    for kind in type(module).__mro__:
        if kind.__module__.startswith("pytorch_wavelets") and kind.__name__ in FORMS:
            return FORMS[kind.__name__](module)
    return None


class _Bank(nn.Module):
    """The low and the high filter of each axis. Its library has their names the other way round."""

    across: Tensor
    down: Tensor

    def __init__(self, source: Any, letter: str) -> None:
        super().__init__()
        self.mode = source.mode
        for ours, theirs, shape in (("across", "col", (1, -1)), ("down", "row", (-1, 1))):
            pair = torch.cat([getattr(source, f"{letter}{band}_{theirs}") for band in (0, 1)])
            self.register_buffer(ours, pair.detach().reshape(2, 1, *shape))

    def along(self, axis: int, channels: int) -> tuple[Tensor, int, tuple[int, int]]:
        """The kernels, their length and the stride."""
        filters, stride = (self.down, (2, 1)) if axis == HEIGHT else (self.across, (1, 2))
        return filters.repeat(channels, 1, 1, 1), filters.shape[axis], stride


class Analysis(_Bank):
    def __init__(self, source: Any) -> None:
        super().__init__(source, "h")
        self.J = source.J

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        details = []
        for _ in range(self.J):
            channels = x.shape[1]
            for axis in (WIDTH, HEIGHT):
                kernels, taps, stride = self.along(axis, x.shape[1])
                x = F.conv2d(
                    self._extended(x, axis, taps), kernels, None, stride, groups=x.shape[1]
                )
            bands = x.unflatten(1, (channels, 4))
            x = bands[:, :, 0]
            details.append(bands[:, :, 1:].contiguous())
        return x.contiguous(), details

    def _extended(self, x: Tensor, axis: int, taps: int) -> Tensor:
        """The last value added is read only if the side is odd, so no code asks whether it is."""
        side = x.shape[axis]
        if taps == 2 and isinstance(side, int) and side % 2 == 0:
            return x
        if self.mode == "zero":
            return _padded(x, axis, taps - 2, taps - 1)
        n = _as_tensor(side, x)
        if self.mode in PERIODIZATION:
            # Their signal wraps only once, which shows where it is shorter than the filter.
            even, places = n + n % 2, torch.arange(1 - taps, side, device=x.device)
            index = torch.minimum(_rolled(places, taps // 2, even), n - 1)
            return _padded(x, axis, 0, 1).index_select(axis, torch.where(places < -even, n, index))
        places = torch.arange(2 - taps, side + taps - 1, device=x.device)
        period = {"periodic": n, "symmetric": 2 * n, "reflect": (2 * n - 2).clamp(min=1)}[self.mode]
        places = (places + taps * period) % period
        if self.mode != "periodic":
            places = torch.minimum(places, period - places - int(self.mode == "symmetric"))
        return x.index_select(axis, places)


class Synthesis(_Bank):
    def __init__(self, source: Any) -> None:
        super().__init__(source, "g")

    def forward(self, coeffs: tuple[Tensor, list[Tensor | None]]) -> Tensor:
        x, details = coeffs
        for high in details[::-1]:
            if high is None:
                high = torch.zeros_like(x)[:, :, None].expand(-1, -1, 3, -1, -1)
            # An odd side has come back one too long.
            x = x.narrow(HEIGHT, 0, high.shape[-2]).narrow(WIDTH, 0, high.shape[-1])
            x = torch.cat([x[:, :, None], high], 2).flatten(1, 2)
            x = self._merged(self._merged(x, HEIGHT), WIDTH)
        return x

    def _merged(self, x: Tensor, axis: int) -> Tensor:
        groups, side = x.shape[1] // 2, 2 * x.shape[axis]
        kernels, taps, stride = self.along(axis, groups)
        wraps = self.mode in PERIODIZATION and taps > 2
        crop = [0 if wraps else (step - 1) * (taps - 2) for step in stride]
        x = F.conv_transpose2d(x, kernels, None, stride, crop, groups=groups)
        if not wraps:
            return x
        n = _as_tensor(side, x)
        index = _rolled(torch.arange(side, device=x.device), taps // 2 - 1, n)
        beyond = torch.minimum(index + n, n + taps - 2)
        return x.index_select(axis, index) + _padded(x, axis, 0, 1).index_select(axis, beyond)


FORMS = {"DWTForward": Analysis, "DWTInverse": Synthesis}


def _padded(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    return F.pad(x, [0, 0] * (WIDTH - axis) + [before, after])


def _as_tensor(side: int, like: Tensor) -> Tensor:
    """Arithmetic on it stays in the graph, where that on a size would be fixed by the tracer."""
    return torch.arange(side, side + 1, device=like.device)


def _rolled(places: Tensor, shift: int, n: Tensor) -> Tensor:
    """Their roll does nothing from twice the length on."""
    return (places + n + shift * (shift < 2 * n).long()) % n
