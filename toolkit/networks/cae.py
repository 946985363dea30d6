"""An approximation of Gondara's convolutional autoencoder (ICDMW 2016), for values from 0 to 1."""

from torch import nn

from toolkit.networks.layers import check_positive, conv


class CAE(nn.Sequential):
    multiple = 4
    tile_overlap = 16

    def __init__(self, width: int = 64, channels: int = 1) -> None:
        check_positive(width=width, channels=channels)
        wide = 2 * width
        super().__init__(
            *(conv(3, channels, width), nn.ReLU(), nn.MaxPool2d(2)),
            *(conv(3, width, wide), nn.ReLU(), nn.MaxPool2d(2)),
            *(conv(3, wide, wide), nn.ReLU(), nn.Upsample(scale_factor=2)),
            *(conv(3, wide, width), nn.ReLU(), nn.Upsample(scale_factor=2)),
            *(conv(3, width, channels), nn.Sigmoid()),
        )
        self.image_channels = channels
