"""What a user runs without us: the unrewritten module, or its ordinary export."""

import torch
from torch import Tensor, nn

from toolkit.networks.contract import Contract
from toolkit.networks.loading.own import duplicate
from toolkit.runtimes import Runtime
from toolkit.runtimes.torch import Eager, on_gpu
from toolkit.spec import Shape, Spec


def module(model: Contract, spec: Spec, precision: str) -> Contract:
    network = _Halved(model.network) if precision == "fp16" else model.network
    return Contract(network, spec).eval()


def start(model: Contract, shape: Shape, device: str, *, compiled: bool) -> Runtime:
    """On a GPU it gets PyTorch's usual advice, which changes settings of the whole process."""
    if device == "cpu":
        return Eager(model)
    torch.backends.cudnn.benchmark = True
    if isinstance(model.network, _Halved):
        model.network.to(memory_format=torch.channels_last)
    return on_gpu(model, shape, graphed=False, compiled=compiled)


class _Halved(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = duplicate(network).half()

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.network(x.half()).float()
        return out
