"""What several networks are made of."""

from torch import nn


def conv(
    side: int, inputs: int, outputs: int, *, dilation: int = 1, bias: bool = True
) -> nn.Conv2d:
    """A convolution that keeps the size."""
    return nn.Conv2d(inputs, outputs, side, 1, side // 2 * dilation, dilation, bias=bias)


def check_positive(**options: int) -> None:
    for name, value in options.items():
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} must be a whole number above 0")


def check_switches(**options: bool) -> None:
    """Any text would count as true, "no" too."""
    for name, value in options.items():
        if value not in (True, False):
            raise ValueError(f"{name} must be true or false")
