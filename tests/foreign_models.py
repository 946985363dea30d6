"""Networks made of other people's libraries. Each has random weights that all matter."""

import sys
from unittest.mock import MagicMock, patch

import torch
import torch.nn.functional as F
from torch import nn


def stirred(network, spread=0.03):
    """Move every weight and statistic off its neutral start."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            size = 1.0 if "position" in name else spread
            if parameter.requires_grad:
                parameter.add_(size * torch.randn(parameter.shape, generator=generator))
        for name, buffer in network.named_buffers():
            if "running_" in name:
                buffer.add_(0.2 * torch.rand(buffer.shape, generator=generator))
    return network.eval()


def _without_torchvision(module):
    """spandrel and timm import it for other networks, and PyPI's build needs CUDA's torch."""
    parts = ("", ".datasets", ".models", ".models.feature_extraction", ".ops", ".ops.misc")
    parts += (".transforms", ".transforms.functional")
    stubs = {"torchvision" + part: MagicMock() for part in parts}
    stubs["torchvision.ops.misc"].FrozenBatchNorm2d = type("Frozen", (nn.Module,), {})
    sys.modules.update(stubs)
    try:
        __import__(module)
    finally:
        for name in stubs:
            del sys.modules[name]
    return sys.modules[module]


def swinir(window=8, width=12, ratio=2):
    torch.manual_seed(0)
    network = _without_torchvision("spandrel.architectures.SwinIR").SwinIR(
        img_size=8 * window,
        in_chans=1,
        embed_dim=width,
        depths=[2],
        num_heads=[2],
        window_size=window,
        mlp_ratio=ratio,
        upscale=1,
        upsampler="",
    )
    return stirred(network)


def raw_monai_unet(*arguments, **options):
    """MONAI 1.6 marks a class of another network with a decorator that torch 2.16 lacks."""
    with patch.object(torch.jit, "interface", lambda kind: kind, create=True):
        from monai.networks.nets import UNet

    torch.manual_seed(0)
    return UNet(2, 1, 1, *arguments, **options)


def monai_unet(norm="instance"):
    network = stirred(raw_monai_unet((4, 8, 8, 16, 16), (2, 2, 2, 2), num_res_units=1, norm=norm))
    # As a trained one's, its output then stays within the range.
    network.model[2][1].conv.unit0.conv.weight.data *= 0.1
    network.model[2][0].adn.N = nn.Identity()
    return network


class TimmSwin(nn.Module):
    def __init__(self, **options):
        super().__init__()
        block = _without_torchvision("timm.models.swin_transformer").SwinTransformerBlock
        torch.manual_seed(0)
        self.head, self.tail = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 1, 3, padding=1)
        options = {"num_heads": 2, "window_size": 8, "dynamic_mask": True} | options
        self.blocks = nn.Sequential(*(block(8, (64, 64), shift_size=s, **options) for s in (0, 4)))
        stirred(self)

    def forward(self, x):
        return x + 0.1 * self.tail(self.blocks(self.head(x).movedim(1, -1)).movedim(-1, 1))


class WaveletNet(nn.Module):
    def __init__(self, wave="db2", mode="symmetric", levels=2):
        from pytorch_wavelets import DWTForward, DWTInverse

        super().__init__()
        torch.manual_seed(0)
        self.dwt, self.idwt = DWTForward(levels, wave, mode), DWTInverse(wave, mode)
        self.low, self.high = nn.Conv2d(1, 1, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        low, highs = self.dwt(x)
        highs = [self.high(high[:, 0])[:, None] for high in highs]
        return self.idwt((low + 0.1 * self.low(low), highs))[..., : x.shape[2], : x.shape[3]]


class ChannelNorm(nn.Module):
    """As in NAFNet and ConvNeXt. With `outside`, it only looks like a LayerNorm."""

    def __init__(self, width, outside=False):
        super().__init__()
        self.beta, self.gamma = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.ones(width))
        self.outside = outside

    def forward(self, x):
        x = x - x.mean(1, keepdim=True)
        variance = x.pow(2).mean(1, keepdim=True)
        x = x / (variance.sqrt() + 1e-6 if self.outside else (variance + 1e-6).sqrt())
        return self.gamma[:, None, None] * x + self.beta[:, None, None]


class PatchTransformer(nn.Module):
    """Unfold, PyTorch's own transformer layer, fold and a hand-written norm."""

    multiple = 16

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.unembed = nn.Linear(256, 16), nn.Linear(16, 4 * 256)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.unfold, self.norm = nn.Unfold(16, stride=16), ChannelNorm(4)
        self.tail = nn.Conv2d(4, 1, 1)
        stirred(self)

    def forward(self, x):
        tokens = self.unembed(self.layer(self.embed(self.unfold(x).mT)))
        return x + 0.02 * self.tail(self.norm(F.fold(tokens.mT, x.shape[2:], 16, stride=16)))
