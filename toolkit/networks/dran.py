"""DRAN (Sharif et al., Mathematics 2020): dynamic convolutions and gates predict the noise."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.networks.layers import check_positive, conv

WIDTH, KERNELS, TEMPERATURE = 64, 4, 34


class Shares(nn.Module):
    """How much of each kernel each image takes: (N, KERNELS)."""

    def __init__(self) -> None:
        super().__init__()
        self.fc1 = conv(1, WIDTH, WIDTH // 4, bias=False)
        self.fc2 = conv(1, WIDTH // 4, KERNELS, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.fc2(self.fc1(x.mean((2, 3), keepdim=True)).relu())
        return (logits.flatten(1) / TEMPERATURE).softmax(1)


class DynamicConv(nn.Module):
    """A 3x3 convolution whose kernel is mixed for each image."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = Shares()
        self.weight = nn.Parameter(torch.randn(KERNELS, WIDTH, WIDTH, 3, 3) * (9 * WIDTH) ** -0.5)
        self.bias = nn.Parameter(torch.zeros(KERNELS, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        shares = self.attention(x)
        weight = (shares @ self.weight.flatten(1)).reshape(-1, WIDTH, 3, 3)
        bias = (shares @ self.bias).flatten()
        return F.conv2d(x.flatten(0, 1)[None], weight, bias, 1, 1, 1, len(x)).reshape(x.shape)


class Gate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv2d, self.mask_conv2d = (nn.Conv2d(WIDTH, WIDTH, 3) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, [1] * 4, "reflect")
        out: Tensor = F.leaky_relu(self.conv2d(x), 0.2) * self.mask_conv2d(x).sigmoid()
        return out


class DRAN(nn.Module):
    """Denoise values from 0 to 1. As in the published code, all three stages call one block."""

    def __init__(self, channels: int = 3) -> None:
        super().__init__()
        check_positive(channels=channels)
        self.inputLayer = nn.Sequential(conv(3, channels, WIDTH, bias=False), nn.ReLU())
        self.block1 = nn.Sequential()
        for _ in range(5):
            self.block1.extend([DynamicConv(), nn.BatchNorm2d(WIDTH), nn.ReLU()])
        self.noiseGate1, self.noiseGate2, self.noiseGate3 = Gate(), Gate(), Gate()
        self.outputLayer = conv(3, WIDTH, channels, bias=False)
        self.image_channels = channels

    def forward(self, image: Tensor) -> Tensor:
        x = self.inputLayer(2 * image - 1)
        for gate in (self.noiseGate1, self.noiseGate2, self.noiseGate3):
            x = self.block1(x) + gate(x)
        return image - torch.tanh(self.outputLayer(x)) / 2
