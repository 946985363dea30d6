"""Eager PyTorch. Its CUDA path has never run on a GPU."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from toolkit.errors import ToolkitError, UnavailableError, first_line
from toolkit.runtimes import Batch, Runtime
from toolkit.spec import Precision, Shape, Spec


def check(device: str) -> str:
    if device == "cpu":
        return str(torch.__version__)
    if not torch.cuda.is_available():
        raise UnavailableError(
            f"torch {torch.__version__} sees no CUDA GPU.\n"
            "Use --device cpu, or install NVIDIA's driver and a CUDA build of torch."
        )
    return f"{torch.__version__} on {torch.cuda.get_device_name()}"


def precisions(device: str) -> set[Precision]:
    return set()


def start(program: nn.Module, spec: Spec, shape: Shape, device: str, lanes: int = 1) -> Runtime:
    return Eager(program, device)


class Eager:
    def __init__(self, module: nn.Module, device: str = "cpu") -> None:
        self._module = module if device == "cpu" else copy.deepcopy(module).to(device)
        self._device = device

    def run(self, batch: Batch) -> Batch:
        with torch.inference_mode(), true_fp32(self._device):
            try:
                result: Batch = self._module(torch.tensor(batch, device=self._device)).cpu().numpy()
            except Exception as error:  # The user's own code may raise anything.
                raise ToolkitError(
                    f"The model fails on a batch of {batch.shape}: {first_line(error)}.\n"
                    "It must map (N, C, H, W) to the same shape. If its sides must be multiples "
                    "of a number, set that as its attribute `multiple`."
                ) from error
        return result


@contextmanager
def true_fp32(device: str) -> Iterator[None]:
    """Turn off the caller's autocast and reduced products, and TF32, which is on by default."""
    backends: Any = torch.backends
    switches = {
        "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv),
        "cuda": (backends.cuda.matmul, backends.cudnn.conv),
    }[device]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(device, enabled=False):
            yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
