"""Faster forms of a network, in the precisions that it is given. The original is never changed."""

import copy

import torch
from msgspec.structs import replace
from torch import nn

from toolkit.errors import ToolkitError, first_line
from toolkit.export.rewrites import waveletdfds
from toolkit.export.rewrites.products import Mix, assign
from toolkit.networks.contract import Contract
from toolkit.networks.waveletdfds import WaveletDFDSNet
from toolkit.runtimes.torch import true_fp32
from toolkit.spec import UNSIGNED, Shape


def rewrite(
    model: Contract, shape: Shape | None, *, for_cpu: bool, mix: Mix | None = None
) -> Contract:
    """Fix `model` at `shape`, if there is one, with the layers of `folded(model)` as in `mix`.

    Without `for_cpu`, only rewrites that suit every device apply. Without `mix`, all are exact.
    The parts that the Spec's reduction calls `fused` get their kernels.
    """
    spec, network = model.spec, model.network
    fused = spec.reduction.fused if spec.reduction else ()
    if shape is not None:
        spec = replace(spec, size=shape[2:], batch=shape[0])
    if mix or (shape is not None and _is_known(network)):
        network = folded(model).network
        with torch.no_grad(), true_fp32("cpu"):
            assign(network, mix or {})
            if isinstance(network, WaveletDFDSNet) and _is_known(network):
                padded = shape and (shape[0], model.padded(shape[2]), model.padded(shape[3]))
                network, applied = waveletdfds.rewrite(
                    network, padded, for_cpu=for_cpu, fused=fused
                )
                spec = replace(spec, rewrites=applied)
    if any(arithmetic.unsigned for arithmetic in (mix or {}).values()):
        spec = replace(spec, rewrites=(*spec.rewrites, UNSIGNED))
    return Contract(network, spec).eval()


def folded(model: Contract) -> Contract:
    """A copy with the same layers, whose inputs are those that they have after every rewrite."""
    try:
        network = copy.deepcopy(model.network)
    except Exception as error:  # The user's own code may raise anything.
        raise ToolkitError(
            f"{model.spec.network} cannot be copied: {first_line(error)}.\n"
            "Make copy.deepcopy work on it, or use fp32."
        ) from error
    if _is_known(network):
        with torch.no_grad(), true_fp32("cpu"):
            waveletdfds.fold(network)
    return Contract(network, model.spec).eval()


def work_left(model: Contract, *, for_cpu: bool) -> dict[str, float]:
    """The share of a layer's work that the rewrites leave, where it is not all."""
    return waveletdfds.WORK_LEFT if for_cpu and _is_known(model.network) else {}


def _is_known(network: nn.Module) -> bool:
    # Not isinstance: a subclass may compute something else.
    return type(network) is WaveletDFDSNet
