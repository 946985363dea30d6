"""Exact rewrites of a network for one input size. The original is never changed."""

import torch
from msgspec.structs import replace

from toolkit.export.rewrites import waveletdfds
from toolkit.networks.contract import Contract
from toolkit.networks.waveletdfds import WaveletDFDSNet
from toolkit.runtimes.torch import true_fp32
from toolkit.spec import Shape


def rewrite(model: Contract, shape: Shape, *, for_cpu: bool) -> Contract:
    """Fix `model` at `shape`. Without `for_cpu`, only rewrites that suit every device apply."""
    batch, _, height, width = shape
    network = model.network
    applied: tuple[str, ...] = ()
    # Not isinstance: a subclass may compute something else.
    if type(network) is WaveletDFDSNet:
        padded = (batch, model.padded(height), model.padded(width))
        with torch.no_grad(), true_fp32("cpu"):
            network, applied = waveletdfds.rewrite(network, padded, for_cpu=for_cpu)
    spec = replace(model.spec, size=(height, width), batch=batch, rewrites=applied)
    return Contract(network, spec).eval()
