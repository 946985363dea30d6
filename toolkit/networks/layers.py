"""What several networks are made of."""

from typing import Any

import torch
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


MOST_ARGUMENT, MOST_PARAMETERS = 4096, 2**29
# With no argument above this, a network is small enough to build without counting first.
SMALL_ARGUMENT = 128


def check_size(make: Any, arguments: dict[str, Any]) -> None:
    values = [v if isinstance(v, list | tuple) else [v] for v in arguments.values()]
    largest = max((abs(n) for each in values for n in each if isinstance(n, int)), default=0)
    if largest > MOST_ARGUMENT:
        raise ValueError(f"the limit of a number is {MOST_ARGUMENT}")
    if largest > SMALL_ARGUMENT:
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in make(**arguments).parameters())
        if count > MOST_PARAMETERS:
            raise ValueError(f"it has {count:,} parameters, and the limit is {MOST_PARAMETERS:,}")
