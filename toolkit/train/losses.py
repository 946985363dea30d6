"""The losses of WaveletDFDS-Net (equation 9 and Table 4 of the paper), and the plain ones."""

import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.networks.wavelet import DWT
from toolkit.quality.metrics import SSIM_WINDOW, ssim_map


class Loss(nn.Module):
    """L1 or MSE, plus `ssim_weight` times (1 - SSIM) on the image or on its Haar LL band.

    `mean_weight` adds the error of each patch's mean, which L1 alone would move to the median.
    """

    def __init__(
        self, pixels: str, ssim_weight: float, ssim_on: str, mean_weight: float = 0
    ) -> None:
        super().__init__()
        self.distance = F.l1_loss if pixels == "l1" else F.mse_loss
        self.ssim_weight, self.mean_weight = ssim_weight, mean_weight
        self.dwt = DWT() if ssim_on == "wavelet" else None

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        loss = self.distance(output, target)
        if self.mean_weight:
            loss = loss + self.mean_weight * (output - target).mean((2, 3)).abs().mean()
        if not self.ssim_weight:
            return loss
        a, b = (image.flatten(0, 1)[:, None] for image in (output, target))
        if self.dwt is not None:
            # Haar's LL is twice the local mean; halved, it has the image's scale.
            a, b = (self.dwt(image)[:, :1] / 2 for image in (a, b))
        ssim: Tensor = ssim_map(a, b, lambda x: F.avg_pool2d(x, SSIM_WINDOW, stride=1)).mean()
        return loss + self.ssim_weight * (1 - ssim)
