"""Parameters and operations, counted from the module on one image."""

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from toolkit.bench.results import Counts
from toolkit.networks.loading.own import duplicate
from toolkit.networks.swin import WindowAttention


def count(network: nn.Module, shape: tuple[int, ...]) -> Counts:
    """Count `network` on an input of `shape`, without doing the arithmetic."""
    network = duplicate(network).eval()
    paper_flops = 0

    def add(module: nn.Module, _: object, output: Tensor) -> None:
        nonlocal paper_flops
        per_output = 1
        if isinstance(module, nn.Conv2d):
            per_output = module.weight[0].numel() + (module.bias is not None)
        paper_flops += output.numel() * per_output

    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.ReLU | nn.GELU):
            module.register_forward_hook(add)
    counter = FlopCounterMode(display=False)
    # The counter does not see into PyTorch's fused attention, which asking for gradients avoids.
    with sdpa_kernel(SDPBackend.MATH), FakeTensorMode(allow_non_fake_inputs=True), counter:
        network.requires_grad_()(torch.zeros(shape, requires_grad=True).clone())
    flops = counter.get_total_flops()
    parameters = sum(parameter.numel() for parameter in network.parameters())
    tables = sum(
        m.position_table.numel() for m in network.modules() if isinstance(m, WindowAttention)
    )
    return Counts(parameters, flops // 2, flops, parameters - tables, paper_flops)
