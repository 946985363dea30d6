"""An approximation of El-Shafai et al.'s denoising autoencoder, for values from 0 to 1."""

from itertools import pairwise

from torch import nn

from toolkit.networks.layers import check_positive, conv


class DAE(nn.Sequential):
    tile_overlap = 7

    def __init__(self, channels: int = 1) -> None:
        check_positive(channels=channels)
        super().__init__(nn.BatchNorm2d(channels))
        for inputs, outputs in pairwise((channels, 128, 64, 32)):
            self.extend([conv(3, inputs, outputs), nn.ReLU()])
        for inputs, outputs in pairwise((32, 32, 64, 128)):
            self.extend([nn.ConvTranspose2d(inputs, outputs, 3, padding=1), nn.ReLU()])
        self.extend([conv(3, 128, channels), nn.Sigmoid()])
        self.image_channels = channels
