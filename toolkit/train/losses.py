"""The dual-domain loss of WaveletDFDS-Net (equation 9 of the paper)."""

import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.networks.wavelet import DWT
from toolkit.quality.metrics import SSIM_WINDOW, ssim_map


class DualDomainLoss(nn.Module):
    """L1 on the image, plus `ssim_weight` times (1 - SSIM) on its Haar LL band."""

    def __init__(self, ssim_weight: float) -> None:
        super().__init__()
        self.ssim_weight = ssim_weight
        self.dwt = DWT()

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        # Haar's LL is twice the local mean; halved, it has the image's scale.
        a, b = (self.dwt(image)[:, :1] / 2 for image in (output, target))
        ssim: Tensor = ssim_map(a, b, lambda x: F.avg_pool2d(x, SSIM_WINDOW, stride=1)).mean()
        return F.l1_loss(output, target) + self.ssim_weight * (1 - ssim)
