"""Runs the passes on a copy of a network: substitutions, precisions, rewrites, then fusion."""

import torch
from msgspec.structs import replace
from torch import nn

from toolkit.compiler.passes import general, waveletdfds
from toolkit.compiler.passes.quantization import QConfig, assign
from toolkit.compiler.passes.substitution import substituted
from toolkit.errors import ToolkitError
from toolkit.networks.contract import Contract
from toolkit.networks.loading.own import duplicate
from toolkit.networks.waveletdfds import WaveletDFDSNet
from toolkit.runtimes.torch import true_fp32
from toolkit.spec import UNSIGNED, Shape


def rewrite(
    model: Contract,
    shape: Shape | None,
    *,
    for_cpu: bool,
    for_gpu: bool = False,
    eager: bool = False,
    qconfig: QConfig | None = None,
) -> Contract:
    """Fix `model` at `shape`, if given, with `folded(model)`'s layers as in `qconfig`.

    Without `for_cpu` or `for_gpu`, only rewrites that suit every device apply. Without `qconfig`,
    all are exact. The parts that the Spec's reduction calls `fused` get their kernels. `eager` says
    that PyTorch itself will run it.
    """
    spec, padded = model.spec, None
    if shape is not None:
        spec = replace(spec, size=shape[2:], batch=shape[0])
        padded = (*shape[:2], model.padded(shape[2]), model.padded(shape[3]))
    try:
        copy = folded(Contract(model.network, spec))
    except ToolkitError:
        if qconfig:
            raise
        return Contract(model.network, spec).eval()  # It cannot be copied, and needs no rewrite.
    network: nn.Module = copy.network
    fused, wrapper = spec.reduction.fused if spec.reduction else (), Contract
    # Only the native compiler reads the marks, and it takes a graph in fp32.
    marked = not (for_gpu or eager or qconfig)
    with torch.no_grad(), true_fp32("cpu"):
        assign(network, qconfig or {})
        if isinstance(network, WaveletDFDSNet) and _is_known(network):
            size = padded and (padded[0], *padded[2:])
            applied = waveletdfds.rewrite(network, size, marked=marked, fused=fused)
        else:
            network, added = general.rewrite(
                copy, padded, for_cpu=for_cpu, for_gpu=for_gpu, marked=marked, fused=fused
            )
            applied = (*copy.spec.rewrites, *added)
        if fused:
            from toolkit.compiler.passes.fusion.graph import fuse
            from toolkit.compiler.passes.fusion.layers import KernelContract

            network = fuse(network.eval(), fused, spec.precision, eager=eager)
            applied, wrapper = (*applied, "fused kernels"), KernelContract if eager else Contract
    if any(arithmetic.unsigned for arithmetic in (qconfig or {}).values()):
        applied = (*applied, UNSIGNED)
    return wrapper(network, replace(spec, rewrites=applied)).eval()


def folded(model: Contract) -> Contract:
    """A copy whose layers, and their inputs, are those that they have after every rewrite."""
    if not _is_known(model.network):
        network, applied = substituted(model)
        return Contract(duplicate(network), replace(model.spec, rewrites=applied)).eval()
    network = duplicate(model.network)
    with torch.no_grad(), true_fp32("cpu"):
        waveletdfds.fold(network)
    return Contract(network, model.spec).eval()


def _is_known(network: nn.Module) -> bool:
    # Not isinstance: a subclass may compute something else.
    return type(network) is WaveletDFDSNet
