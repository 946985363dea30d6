"""The baselines, whose libraries work on NumPy arrays."""

from typing import TYPE_CHECKING

import numpy as np

from toolkit.runtimes import Runtime
from toolkit.spec import Precision, Shape, Spec

if TYPE_CHECKING:
    from torch import nn


def check(device: str) -> str:
    return np.__version__


def precisions(device: str) -> set[Precision]:
    return set()


def start(program: "nn.Module", spec: Spec, shape: Shape, device: str, workers: int = 1) -> Runtime:
    # Their scaling and padding are those of every model, which are written in PyTorch.
    from toolkit.runtimes.torch import Eager

    return Eager(program)
