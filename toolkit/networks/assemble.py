"""Puts a network, its weights and its scaling together."""

import importlib.util
import sys
from pathlib import Path

import torch
from torch import nn

from toolkit.errors import ToolkitError, first_line
from toolkit.networks import NETWORKS, build, checkpoint
from toolkit.networks.contract import Contract, describe
from toolkit.spec import Spec, is_range

# Only timed, never trusted, so any CT range will do.
UNTRAINED_RANGE = (-1024.0, 3072.0)


def from_checkpoint(path: Path, spec: Spec) -> Contract:
    with torch.random.fork_rng(devices=[]):
        network = build(spec.network, spec.arguments)
    checkpoint.load_into(network, path, spec.weights_sha256)
    return Contract(network, spec).eval()


def from_parts(
    name: str,
    weights: Path | None,
    value_range: tuple[float, float] | None,
    *,
    allow_untrained: bool,
) -> Contract:
    """`name` is a network or `file.py:Class`; `value_range` holds what it sees as 0 and 1."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = build(name, {}) if name in NETWORKS else _instantiate(name)
    if weights is not None:
        checkpoint.load_into(network, weights)
    elif allow_untrained:
        value_range = value_range or UNTRAINED_RANGE
    elif network.state_dict():
        raise ToolkitError(f"{name} has no trained weights of its own.\nAdd --weights FILE.")
    if value_range is None:
        raise ToolkitError(
            f"The scaling that {name} was trained with is unknown.\n"
            "Add --range LO HI: the HU that it saw as 0 and 1, such as --range -1024 3072."
        )
    low, high = map(float, value_range)
    if not is_range(low, high):
        raise ToolkitError(
            f"The range {low:g} {high:g} is empty.\nGive --range LO HI with LO < HI."
        )
    spec = describe(
        network,
        Path(name).name,
        **({"version": 2, "unit": None} if (low, high) == (0, 1) else {}),
        range=(low, high),
        normalize=(low, high),
        weights_sha256=checkpoint.weights_sha256(network.state_dict()),
    )
    return Contract(network, spec).eval()


def _instantiate(name: str) -> nn.Module:
    file, _, class_name = name.rpartition(":")
    path = Path(file).resolve()
    if not path.is_file():
        raise ToolkitError(f"There is no file {file}.\nCheck the path.")
    origin = importlib.util.spec_from_file_location(f"_toolkit_user_{path.stem}", path)
    assert origin is not None
    source = sys.modules[origin.name] = importlib.util.module_from_spec(origin)
    sys.path.insert(0, str(path.parent))  # For the files beside it.
    try:
        # Not through the loader, whose bytecode cache can miss an edit within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(source))
        network = getattr(source, class_name)()
    except Exception as error:  # The user's own code may raise anything.
        raise ToolkitError(
            f"Cannot build {name}: {type(error).__name__}: {first_line(error)}.\n"
            "Name an nn.Module class, or a function that returns one, that takes no arguments."
        ) from error
    finally:
        sys.path.remove(str(path.parent))
    if not isinstance(network, nn.Module):
        raise ToolkitError(f"{name} gives a {type(network).__name__}.\nName an nn.Module class.")
    return network
