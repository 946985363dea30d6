"""Passes that replace parts of any network with exact forms that export or run faster, at any size.

A part is recognised by what it looks like, and replaced only if it computes the same.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import nn

from toolkit.compiler.passes.analysis import Call, agree, record, trial_input
from toolkit.compiler.passes.substitution import (
    convs,
    ctformer,
    dran,
    multihead,
    norms,
    qae,
    statistics,
    swin,
    wavelets,
)
from toolkit.networks.contract import Contract
from toolkit.networks.loading.own import duplicate
from toolkit.runtimes.torch import true_fp32

Pass = Callable[[nn.Module, Call], nn.Module | None]
"""Given a module, which it leaves as it is, and a call of it: what may take its place.

It may also fail on a module that is not of its kind.
"""
Substituted = tuple[nn.Module, tuple[str, ...]]

PASSES: dict[str, Pass] = {
    "wavelets as convolutions": wavelets.substitute,
    "hand-written LayerNorm as the standard one": norms.layer_norm,
    "InstanceNorm and GroupNorm summed by rows": statistics.substitute,
    "Swin blocks with folded norms": swin.substitute,
    "MultiheadAttention as linear layers": multihead.substitute,
    "fold and unfold as gathers, and low-rank attention": ctformer.substitute,
    "dynamic convolutions with folded BatchNorm": dran.substitute,
    "quadratic layers at width 16": qae.substitute,
    "edge filters merged into each block": convs.edges,
    "merges without concatenation": convs.split_merges,
    "transposed convolutions as plain ones": convs.untransposed,
    "folded BatchNorm": norms.batch_norm,
}

# None stands for the network itself, which a value must not keep alive.
_done: WeakKeyDictionary[nn.Module, Substituted | None] = WeakKeyDictionary()


def substituted(model: Contract) -> Substituted:
    """The network with its substitutions, which the caller must not change, and their names."""
    if model.network not in _done:
        with torch.no_grad(), true_fp32("cpu"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            _done[model.network] = _run_passes(model)
    return _done[model.network] or (model.network, ())


def _run_passes(model: Contract) -> Substituted | None:
    if (image := trial_input(model)) is None:
        return None
    network, applied = model.network, []
    calls = record(network, image)
    for name, substitute in PASSES.items():
        if found := dict(_candidates(network, "", calls, substitute)):
            trial = _with(duplicate(network), found)
            # A parent may reach into a part, and so depend on more than its output.
            if agree(model.network, trial, Call((image,), {})):
                network, calls = trial, record(trial, image)
                applied.append(name)
    return (network, tuple(applied)) if applied else None


def _candidates(
    module: nn.Module, path: str, calls: dict[str, list[Call]], substitute: Pass
) -> list[tuple[str, nn.Module]]:
    """The outermost parts that `substitute` takes."""
    own = calls.get(path, [])
    try:
        candidate = substitute(module, own[0]) if own else None
    except (AttributeError, RuntimeError, TypeError, ValueError):  # It has other parts.
        candidate = None
    if candidate is not None and all(agree(module, candidate.eval(), c.at_random()) for c in own):
        return [(path, candidate)]
    return [
        found
        for name, child in module.named_children()
        for found in _candidates(child, f"{path}.{name}".lstrip("."), calls, substitute)
    ]


def _with(network: nn.Module, parts: dict[str, nn.Module]) -> nn.Module:
    if "" in parts:
        return parts[""]
    for path, part in parts.items():
        network.set_submodule(path, part)
    return network
