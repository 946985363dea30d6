"""Reads a PyTorch checkpoint without running any of its code.

Training scripts save much beside the weights: paths, arrays, settings, a loss. Each such object
becomes an inert stand-in, so its class is never imported.
"""

import argparse
import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from toolkit.networks import old_checkpoint

# Classes, and the functions that pickle itself uses to rebuild data. Another function is a call.
DATA = re.compile(
    r"(?!(os|posix|nt|sys|subprocess|commands|builtins|__builtin__)\.)[\w.]+\._?[A-Z]\w*"
    r"|(numpy|collections|datetime|torch\.(nn|optim|_C))\.[\w.]+"
    r"|(builtins|__builtin__)\.(dict|list|tuple|(frozen)?set|int|long|float|bool|str|slice|x?range)"
    r"|functools\.partial|torch\.(device|b?float\d+)"
)
# Such data is rebuilt from a tuple, which a mapping cannot take.
NO_MAPPINGS = ("numpy.", "torch.", "functools.")
PLAIN = {"argparse.Namespace": argparse.Namespace, "builtins.set": set, "__builtin__.set": set}


class StandIn:
    """It takes any arguments, and keeps only its `state`."""

    state: Any = None

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None: ...


class _MappingStandIn:
    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def load(path: Path) -> Any:
    if old_checkpoint.is_old(path):
        return old_checkpoint.load(path, _stand_in)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins = {name: found for name in names if (found := _stand_in(name))}
    try:
        return _load_with(path, stand_ins)
    except pickle.UnpicklingError as error:
        # torch fills only real mappings, and a class's name does not say that it is one.
        if "SETITEM" not in str(error):
            raise
    unknown = (name for name in stand_ins if not name.startswith(NO_MAPPINGS) and name not in PLAIN)
    return _load_with(path, stand_ins | dict.fromkeys(unknown, _MappingStandIn))


def _load_with(path: Path, stand_ins: dict[str, type]) -> Any:
    allowed: list[Any] = [(found, name) for name, found in stand_ins.items()]
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", weights_only=True)


def _stand_in(name: str) -> type | None:
    return PLAIN.get(name) or (StandIn if DATA.fullmatch(name) else None)
