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


class Small(nn.Module):
    """Each kind of layer that can be reduced. Its weights are fixed, so it needs no file."""

    gain = 0.02

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(1, 8, 3, padding=1, padding_mode="reflect")
        self.down = nn.Conv2d(8, 8, 4, 2, 1, groups=2)
        self.mix = nn.Linear(8, 8, bias=False)
        self.up = nn.ConvTranspose2d(8, 6, 2, 2)
        self.last = nn.Conv2d(6, 1, 3, padding=1)
        self.multiple = 2
        self.requires_grad_(False)
        self.adjust()

    def adjust(self):
        pass

    def state_dict(self):
        return {}

    def forward(self, x):
        y = self.down(self.first(x).relu()).relu()
        y = self.mix(y.movedim(1, -1)).movedim(-1, 1)
        return x + self.gain * self.last(self.up(y, output_size=x.shape[2:]).relu())


class Overflows(Small):
    """The same function, with values beyond fp16 between its first two layers."""

    factor = 1e5

    def adjust(self):
        self.first.weight *= self.factor
        self.first.bias *= self.factor
        self.down.weight /= self.factor


class Underflows(Overflows):
    factor = 1e-6


class Cancels(nn.Module):
    """Its result is a small difference of large values, which only fp32 keeps."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 1, bias=False).requires_grad_(False)
        self.conv.weight[:] = 30

    def state_dict(self):
        return {}

    def forward(self, x):
        return self.conv(x) - 29 * x


class Sorts(nn.Module):
    """ONNX has no such operator."""

    def forward(self, x):
        return x + 0 * torch.linalg.eigvalsh(x[..., :4, :4]).sum()


class Nested(nn.Module):
    def __init__(self, part="NotExportable"):
        super().__init__()
        self.body = nn.Sequential(nn.Identity(), globals()[part]())

    def forward(self, x):
        return self.body(x)


class OtherWhenLarge(nn.Module):
    """No ordinary verification image is this large."""

    def forward(self, x):
        return x + 0.01 if x.shape[2] > 700 else x * 1


class OtherAtBatchSeven(nn.Module):
    def forward(self, x):
        return x + 0.01 if x.shape[0] == 7 else x * 1


class PadsOnlyIfNeeded(nn.Module):
    """It asks about the size, but its two paths agree."""

    def forward(self, x):
        h, w = x.shape[2:]
        if h % 100:
            x = nn.functional.pad(x, [0, 0, 0, (100 - h % 100) % 100])
        return 1.01 * x[:, :, :h, :w]


class PlainNumbers(nn.Module):
    def forward(self, x):
        return x + 1e-4 * len(range(x.shape[3]))


class Noise(nn.Module):
    def __init__(self, gain, side=(1, 1), channels=1, halves=False):
        super().__init__()
        assert isinstance(side, tuple)
        self.gain, self.channels, self.halves = gain, channels, halves

    def forward(self, x):
        if self.halves:
            x = nn.functional.pixel_shuffle(nn.functional.pixel_unshuffle(x, 4), 4)
        return self.gain * x.roll(self.channels - 1, 1)


class RawFold(nn.Module):
    """It goes around `F.fold`, so it is not rewritten."""

    def forward(self, x):
        patches = nn.functional.unfold(x, 2, stride=2)
        return torch.ops.aten.col2im(patches, x.shape[2:], [2, 2], [1, 1], [0, 0], [2, 2])


class Remembers(nn.Module):
    """It keeps a table for the first size that it sees."""

    def __init__(self):
        super().__init__()
        self.up, self.ramp = nn.ConvTranspose2d(1, 1, 1), None

    def forward(self, x):
        if self.ramp is None:
            self.ramp = torch.linspace(0, 0.01, x.shape[3])
        return self.up(x) + self.ramp


class Explodes(nn.Module):
    def forward(self, x):
        return (30 * x).exp()


class Random(nn.Module):
    def forward(self, x):
        return x + 1e-3 * torch.rand_like(x)
