"""The baselines, whose libraries work on NumPy arrays."""

from typing import Any

import numpy as np

from toolkit.runtimes import Runtime
from toolkit.spec import Precision, Shape, Spec


def check(device: str) -> str:
    return np.__version__


def precisions(device: str) -> set[Precision]:
    return set()


def start(program: Any, spec: Spec, shape: Shape, device: str, lanes: int = 1) -> Runtime:
    # Their scaling and padding are those of every model, which are written in PyTorch.
    from toolkit.runtimes.torch import Eager

    return Eager(program)
