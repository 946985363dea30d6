"""The user's own network: built from a file, or copied from memory."""

import copy
import importlib.util
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from toolkit.errors import ToolkitError, first_line
from toolkit.spec import Spec

TRIAL_SIDE = 64


def instantiate(name: str, arguments: dict[str, Any]) -> nn.Module:
    """Run the file of `file.py:Class`, and call the class."""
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
        network = getattr(source, class_name)(**arguments)
    except Exception as error:  # The user's own code may raise anything.
        raise ToolkitError(
            f"Cannot build {name}: {type(error).__name__}: {first_line(error)}.\n"
            "Name an nn.Module class, or a function that returns one, and give each of its "
            "arguments as --arg NAME=VALUE."
        ) from error
    finally:
        sys.path.remove(str(path.parent))
    if not isinstance(network, nn.Module):
        raise ToolkitError(f"{name} gives a {type(network).__name__}.\nName an nn.Module class.")
    return _bare(network)


def adopt(network: object) -> nn.Module:
    """A copy in fp32 on the CPU, so that the caller's module is neither changed nor followed."""
    if not isinstance(network, nn.Module):
        raise ToolkitError(
            f"A {type(network).__name__} is not a model.\nGive a name, a path or an nn.Module."
        )
    return duplicate(_bare(network)).cpu().float()


def sides_taken(network: nn.Module, spec: Spec, *, multiple_known: bool) -> Spec:
    """Find by trying what its sides must be multiples of, and how small they can be.

    If nothing works, `spec` stays as it is, and the first real image reports why.
    """

    def takes(height: int, width: int) -> bool:
        image = torch.zeros(1, spec.channels, height, width)
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                return bool(duplicate(network)(image).shape == image.shape)
        except Exception:  # As above.
            return False

    for multiple in [spec.multiple] if multiple_known else [2**n for n in range(8)]:
        odd = max(TRIAL_SIDE // multiple, 2) | 1
        if takes(odd * multiple, (odd + 2) * multiple):
            sides = range(-(-spec.min_side // multiple) * multiple, odd * multiple + 1, multiple)
            smallest = next((side for side in sides if takes(side, side)), None)
            min_side = spec.min_side if smallest in (None, sides.start) else smallest
            return replace(spec, multiple=multiple, min_side=max(min_side or 0, multiple))
    return spec


def duplicate[M: nn.Module](network: M) -> M:
    # `weight_norm` and the like leave tensors with a history, which deepcopy refuses.
    derived = {
        id(value): value.detach().clone()
        for module in network.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(network, derived)
    except Exception as error:  # As above.
        raise ToolkitError(
            f"{type(network).__name__} cannot be copied: {first_line(error)}.\n"
            "Make copy.deepcopy work on it, or give it as file.py:Class in fp32."
        ) from error


def _bare(network: nn.Module) -> nn.Module:
    """Take it out of torch.compile and the data-parallel wrappers."""
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _bare(network.module)
    return _bare(inner) if (inner := network._modules.get("_orig_mod")) is not None else network
