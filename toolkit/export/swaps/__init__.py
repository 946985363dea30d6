"""Swaps parts of any network for exact forms that export, or that run faster, at every size.

A part is recognised by what it looks like, and swapped only if it computes the same.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import nn

from toolkit.export.swaps import (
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
from toolkit.export.swaps.calls import Call, agree, record, trial_input
from toolkit.networks.contract import Contract
from toolkit.networks.own import duplicate
from toolkit.runtimes.torch import true_fp32

Swap = Callable[[nn.Module, Call], nn.Module | None]
"""Given a module, which it leaves as it is, and a call of it: what may take its place.

It may also fail on a module that is not of its kind.
"""
Swapped = tuple[nn.Module, tuple[str, ...]]

SWAPS: dict[str, Swap] = {
    "wavelets as convolutions": wavelets.swap,
    "hand-written LayerNorm as the standard one": norms.layer_norm,
    "InstanceNorm and GroupNorm summed by rows": statistics.swap,
    "Swin blocks with folded norms": swin.swap,
    "MultiheadAttention as linear layers": multihead.swap,
    "fold and unfold as gathers, and low-rank attention": ctformer.swap,
    "dynamic convolutions with folded BatchNorm": dran.swap,
    "quadratic layers at width 16": qae.swap,
    "edge filters merged into each block": convs.edges,
    "merges without concatenation": convs.split_merges,
    "transposed convolutions as plain ones": convs.untransposed,
    "folded BatchNorm": norms.batch_norm,
}

# None stands for the network itself, which a value must not keep alive.
_done: WeakKeyDictionary[nn.Module, Swapped | None] = WeakKeyDictionary()


def swapped(model: Contract) -> Swapped:
    """The network with its swaps, which the caller must not change, and their names."""
    if model.network not in _done:
        with torch.no_grad(), true_fp32("cpu"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            _done[model.network] = _swap_all(model)
    return _done[model.network] or (model.network, ())


def _swap_all(model: Contract) -> Swapped | None:
    if (image := trial_input(model)) is None:
        return None
    network, applied = model.network, []
    calls = record(network, image)
    for name, swap in SWAPS.items():
        if found := dict(_candidates(network, "", calls, swap)):
            trial = _with(duplicate(network), found)
            # A parent may reach into a part, and so depend on more than its output.
            if agree(model.network, trial, Call((image,), {})):
                network, calls = trial, record(trial, image)
                applied.append(name)
    return (network, tuple(applied)) if applied else None


def _candidates(
    module: nn.Module, path: str, calls: dict[str, list[Call]], swap: Swap
) -> list[tuple[str, nn.Module]]:
    """The outermost parts that `swap` takes."""
    own = calls.get(path, [])
    try:
        candidate = swap(module, own[0]) if own else None
    except (AttributeError, RuntimeError, TypeError, ValueError):  # It has other parts.
        candidate = None
    if candidate is not None and all(agree(module, candidate.eval(), c.at_random()) for c in own):
        return [(path, candidate)]
    return [
        found
        for name, child in module.named_children()
        for found in _candidates(child, f"{path}.{name}".lstrip("."), calls, swap)
    ]


def _with(network: nn.Module, parts: dict[str, nn.Module]) -> nn.Module:
    if "" in parts:
        return parts[""]
    for path, part in parts.items():
        network.set_submodule(path, part)
    return network
