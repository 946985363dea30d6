"""RED-CNN (Chen et al., IEEE TMI 2017): five convolutions, mirrored by five transposed ones."""

from torch import Tensor, nn

from toolkit.networks.layers import check_positive, check_switches


class REDCNN(nn.Module):
    """Without `last_relu` it can give negative values, as standardised images need."""

    min_side = 21
    tile_overlap = 20

    def __init__(self, width: int = 96, last_relu: bool = True) -> None:
        super().__init__()
        check_positive(width=width)
        check_switches(last_relu=last_relu)
        self.conv1 = nn.Conv2d(1, width, 5)
        self.conv2, self.conv3, self.conv4, self.conv5 = (
            nn.Conv2d(width, width, 5) for _ in range(4)
        )
        self.tconv1, self.tconv2, self.tconv3, self.tconv4 = (
            nn.ConvTranspose2d(width, width, 5) for _ in range(4)
        )
        self.tconv5 = nn.ConvTranspose2d(width, 1, 5)
        self.act = nn.ReLU()
        self.last = nn.ReLU() if last_relu else nn.Identity()

    def forward(self, image: Tensor) -> Tensor:
        act = self.act
        second = act(self.conv2(act(self.conv1(image))))
        fourth = act(self.conv4(act(self.conv3(second))))
        x = act(self.tconv1(act(self.conv5(fourth))) + fourth)
        x = act(self.tconv3(act(self.tconv2(x))) + second)
        out: Tensor = self.last(self.tconv5(act(self.tconv4(x))) + image)
        return out
