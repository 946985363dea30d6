"""One level of the 2-D discrete wavelet transform, as fixed convolutions.

Borders wrap (PyWavelets' "periodization"), so sides halve exactly for every wavelet.
"""

import numpy as np
import pywt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Wrapping takes at most one whole copy of the smallest band, which is 8 wide.
MAX_TAPS = 32


class DWT(nn.Module):
    """Split (N, C, H, W) into (N, 4C, H/2, W/2); H and W are even.

    Each channel's bands are adjacent: LL, LH, HL, HH (PyWavelets' cA, cH, cV, cD).
    """

    filters: Tensor

    def __init__(self, channels: int = 1, wavelet: str = "haar") -> None:
        super().__init__()
        bank = pywt.Wavelet(wavelet)
        self.channels = channels
        self.margin = bank.dec_len // 2 - 1
        # conv2d correlates, so the analysis filters are reversed.
        filters = _separable(bank.dec_lo[::-1], bank.dec_hi[::-1], channels)
        self.register_buffer("filters", filters, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(_wrap(x, self.margin), self.filters, stride=2, groups=self.channels)


class IDWT(nn.Module):
    """Merge (N, 4C, H, W), ordered as by `DWT`, into (N, C, 2H, 2W)."""

    filters: Tensor

    def __init__(self, channels: int = 1, wavelet: str = "haar") -> None:
        super().__init__()
        bank = pywt.Wavelet(wavelet)
        self.channels = channels
        self.margin = bank.rec_len // 4
        self.crop = bank.rec_len // 2 - 1 + 2 * self.margin
        filters = _separable(bank.rec_lo, bank.rec_hi, channels)
        self.register_buffer("filters", filters, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = _wrap(x, self.margin)
        return F.conv_transpose2d(
            x, self.filters, stride=2, padding=self.crop, groups=self.channels
        )


def _separable(low: list[float], high: list[float], channels: int) -> Tensor:
    if len(low) > MAX_TAPS:
        raise ValueError(f"the wavelet has {len(low)} taps, and the limit is {MAX_TAPS}")
    pairs = ((low, low), (high, low), (low, high), (high, high))
    bands = np.stack([np.outer(down, across) for down, across in pairs])
    return torch.tensor(bands, dtype=torch.float32).unsqueeze(1).repeat(channels, 1, 1, 1)


def _wrap(x: Tensor, margin: int) -> Tensor:
    return F.pad(x, [margin] * 4, mode="circular") if margin else x
