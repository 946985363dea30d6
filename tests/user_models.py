"""Models as users bring them, right and wrong."""

import torch
from torch import nn


class Identity(nn.Module):
    def forward(self, x):
        return x


class Brighter(nn.Module):
    def forward(self, x):
        return x + 0.01


class Darker(nn.Module):
    def forward(self, x):
        return x - 0.01


class Blur(nn.Module):
    def forward(self, x):
        return nn.functional.avg_pool2d(x, 5, 1, 2, count_include_pad=False)


class Conv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3, padding=1)

    def forward(self, x):
        return x + 0.1 * self.conv(x)


class AlwaysNan(nn.Module):
    def forward(self, x):
        return (-1 - x).sqrt()


class NanAtOneValue(nn.Module):
    """With the range 0 to 4096, it fails only on a pixel of 2048.5 HU."""

    def forward(self, x):
        gap = x - 2048.5 / 4096
        return x * (gap / gap).abs()


class WrongWhenExported(nn.Module):
    def forward(self, x):
        return x + 1e-4 if torch.onnx.is_in_onnx_export() else x


class Shrinks(nn.Module):
    def forward(self, x):
        return x[:, :, :1]


class NotExportable(nn.Module):
    def forward(self, x):
        return x if x.mean() > 0 else -x


class Folds(nn.Module):
    def forward(self, x):
        return nn.functional.fold(nn.functional.unfold(x, 2, stride=2), x.shape[2:], 2, stride=2)
