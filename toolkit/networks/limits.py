"""Refuses arguments that would build a network too large for memory."""

from typing import Any

import torch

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
