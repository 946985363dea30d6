"""MAP-NN (Shan et al., Nature Machine Intelligence 2019): one small module, applied repeatedly."""

import torch
from torch import Tensor, nn

from toolkit.networks.layers import check_positive

WIDTH = 32


class Merge(nn.Module):
    """A 1x1 convolution of a skip and a decoded map, side by side."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Conv2d(2 * WIDTH, WIDTH, 1).weight

    def forward(self, skip: Tensor, x: Tensor) -> Tensor:
        return nn.functional.conv2d(torch.cat([skip, x], 1), self.weight)


class MAPNN(nn.Module):
    """Each of the `passes` smooths more. Values are from 0 to 1."""

    def __init__(self, passes: int = 5) -> None:
        super().__init__()
        check_positive(passes=passes)
        self.passes = passes
        self.conv1, self.conv2, self.conv3, self.conv4 = (
            nn.Conv2d(inputs, WIDTH, 3, bias=False) for inputs in (1, WIDTH, WIDTH, WIDTH)
        )
        self.deconv5, self.deconv6, self.deconv7, self.deconv8 = (
            nn.ConvTranspose2d(WIDTH, outputs, 3, bias=False) for outputs in (WIDTH,) * 3 + (1,)
        )
        self.transpose1, self.transpose2, self.transpose3 = Merge(), Merge(), Merge()
        self.act = nn.ReLU()
        self.tile_overlap = 8 * passes

    def forward(self, image: Tensor) -> Tensor:
        decoder = (
            (self.deconv5, self.transpose1),
            (self.deconv6, self.transpose2),
            (self.deconv7, self.transpose3),
        )
        for _ in range(self.passes):
            skips = [image]
            for layer in (self.conv1, self.conv2, self.conv3, self.conv4):
                skips.append(self.act(layer(skips[-1])))
            x = skips.pop()
            for up, merge in decoder:
                # The original activates both after joining them, which leaves the skip as it is.
                x = self.act(merge(skips.pop(), self.act(up(x))))
            image = (self.deconv8(x) + image).clamp(0, 1)
        return image
