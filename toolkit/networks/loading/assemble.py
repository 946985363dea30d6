"""Puts a network, its weights and its scaling together."""

from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from toolkit.errors import ToolkitError
from toolkit.networks import BASELINES, NETWORKS, build
from toolkit.networks.baselines.classical import Classical
from toolkit.networks.contract import Contract, describe
from toolkit.networks.loading import checkpoint, layouts, own
from toolkit.networks.loading.layouts import NOISY_RANGE, TWELVE_BITS, UNIT_RANGE, Layout
from toolkit.networks.loading.options import Options, Range, flags, given
from toolkit.spec import MAX_SIDE, PADDING_BELOW_HU, Spec, is_range

MAX_CHANNELS = 64
# A range that holds these HU is a window on the body. Another may be a mean and a deviation.
SOFT_TISSUE_HU = (-100, 100)
# A range that starts between these HU is meant to hold air, and so all the noise in it.
AIR_HU = (-1100, -1000)
# Keeps a class that is called `dncnn` apart from our network of that name.
IN_MEMORY = "module:"
# The thresholds of BM3D and K-SVD are made for a picture, which in CT is a soft-tissue window.
BASELINE = Layout("", (), range=(0, 400), clamp=TWELVE_BITS)
UNITLESS_BASELINE = Layout("", (), range=UNIT_RANGE, clamp=NOISY_RANGE)
# Only timed, never trusted, so any CT range will do.
UNTRAINED = Layout("", (), range=TWELVE_BITS)


def from_checkpoint(path: Path, spec: Spec) -> Contract:
    with torch.random.fork_rng(devices=[]):
        network = build(spec.network, spec.arguments)
    checkpoint.load_into(network, checkpoint.read(path).tensors, path, spec.weights_sha256)
    return Contract(network, spec).eval()


def from_parts(name: str, options: Options, *, allow_untrained: bool) -> Contract:
    """`name` is a network, a baseline or `file.py:Class`."""
    arguments, layout, key = options.get("arguments") or {}, None, options.get("weights_key")
    with torch.random.fork_rng(devices=[]):
        if (weights := options.get("weights")) is not None:
            stored = _read(name, Path(weights), key)
            tensors = stored.tensors
            if layout := layouts.recognise(Path(name).name, stored, options.get("layout")):
                implied, tensors = layout.convert(tensors)
                name, arguments = layout.becomes or name, implied | arguments
        torch.manual_seed(0)
        network = _build(name, arguments)
    if weights is not None:
        checkpoint.load_into(network, tensors, Path(weights), key=key)
    elif name in BASELINES:
        layout = UNITLESS_BASELINE if _pair(options.get("range")) == UNIT_RANGE else BASELINE
    elif allow_untrained:
        layout = UNTRAINED
    elif network.state_dict():
        raise ToolkitError(f"{name} has no trained weights of its own.\nAdd --weights FILE.")
    return _wrapped(network, Path(name).name, arguments, layout, options)


def from_module(module: object, options: Options) -> Contract:
    network = own.adopt(module)
    name = type(network).__name__
    if extra := [option for option in given(options) if option in ("arguments", "layout")]:
        raise ToolkitError(f"This {name} is already built.\nDrop {flags(extra)}.")
    if (weights := options.get("weights")) is not None:
        path, key = Path(weights), options.get("weights_key")
        checkpoint.load_into(network, checkpoint.read(path, key).tensors, path, key=key)
    return _wrapped(network, IN_MEMORY + name, {}, None, options)


def _read(name: str, path: Path, key: str | None) -> checkpoint.Stored:
    if name == "mapnn" and path.name.endswith(checkpoint.TENSORFLOW_SUFFIX):
        return checkpoint.read_tensorflow(path, build(name, {}))
    return checkpoint.read(path, key)


def _build(name: str, arguments: dict[str, Any]) -> nn.Module:
    table = NETWORKS | BASELINES
    return build(name, arguments, table) if name in table else own.instantiate(name, arguments)


def _wrapped(
    network: nn.Module,
    name: str,
    arguments: dict[str, Any],
    layout: Layout | None,
    options: Options,
) -> Contract:
    normalize, clamp = _scaling(name, layout or Layout("", ()), options)
    if isinstance(network, Classical):
        network.scale = normalize[1] - normalize[0]
    for option, most in (("multiple", MAX_SIDE // 4), ("channels", MAX_CHANNELS)):
        value = options.get(option)
        if value is not None and not (isinstance(value, int) and 1 <= value <= most):
            raise ToolkitError(f"--{option} {value} is out of range.\nUse 1 to {most}.")
    spec = describe(
        network,
        name,
        multiple=options.get("multiple"),
        channels=options.get("channels"),
        **({"version": 2, "unit": None} if normalize == UNIT_RANGE else {}),
        arguments=msgspec.to_builtins(arguments, str_keys=True, enc_hook=_name_of),
        layout=(layout and layout.name) or None,
        predicts_noise=bool(options.get("predicts_noise")),
        range=clamp,
        normalize=normalize,
        weights_sha256=checkpoint.weights_sha256(network.state_dict()),
    )
    if name not in NETWORKS | BASELINES and spec.size is None:
        known = options.get("multiple") is not None or spec.multiple > 1
        spec = own.sides_taken(network.eval(), spec, multiple_known=known)
    return Contract(network, spec).eval()


def _scaling(name: str, layout: Layout, options: Options) -> tuple[Range, Range]:
    """What the network sees as 0 and 1, and all that it sees."""
    normalize = _pair(options.get("range")) or layout.range
    if normalize is None:
        raise ToolkitError(
            f"The scaling that {name} was trained with is unknown.\n"
            "Add --range LO HI: the HU that it saw as 0 and 1, such as --range -1024 3072."
        )
    same_unit = (normalize == UNIT_RANGE) == (layout.range == UNIT_RANGE)
    clamp = _pair(options.get("clamp")) or (same_unit and layout.clamp) or normalize
    for option, (low, high) in (("range", normalize), ("clamp", clamp)):
        if not is_range(low, high):
            raise ToolkitError(
                f"The range {low:g} {high:g} is empty.\nGive --{option} LO HI with LO < HI."
            )
    if options.get("clamp") is not None or normalize == UNIT_RANGE:
        return normalize, clamp
    low, high = clamp
    if low > SOFT_TISSUE_HU[0] or high < SOFT_TISSUE_HU[1]:
        raise ToolkitError(
            f"--range {low:g} {high:g} leaves out most of a scan, and can mean two things.\n"
            "If the network saw all values, scaled by that range, add --clamp -1400 3071. If they "
            f"were clipped to it, add --clamp {low:g} {high:g}: the rest then stays noisy."
        )
    return normalize, (float(PADDING_BELOW_HU) if AIR_HU[0] <= low <= AIR_HU[1] else low, high)


def _pair(values: Range | None) -> Range | None:
    return None if values is None else (float(values[0]), float(values[1]))


def _name_of(value: object) -> str:
    return str(getattr(value, "__name__", type(value).__name__))
