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
from torch import Tensor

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
MARK = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."
STORED = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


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
    if _is_old(path):
        return _load_old(path)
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


def _is_old(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MARK)) == MARK


def _load_old(path: Path) -> Any:
    """The format of PyTorch before 1.6, which torch 2.16 loads only by running the file's code.

    It is five pickles (a mark, a version, the system, the content, the storages' keys), then each
    storage's length and bytes. Many published checkpoints have it.
    """
    storages: dict[str, Tensor] = {}
    known = {
        **{f"torch.{name}Storage": dtype for name, dtype in STORED.items()},
        "collections.OrderedDict": OrderedDict,
        "_codecs.encode": lambda text, _: text.encode("latin1"),
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "torch._utils._rebuild_tensor_v2": lambda storage, offset, size, stride, *_: (
            Tensor.as_strided(storage, size, stride, offset)
        ),
    }

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            whole = f"{module}.{name}"
            if (found := known.get(whole) or _stand_in(whole)) is None:
                raise pickle.UnpicklingError(f"it needs {whole}")
            return found

        def persistent_load(self, pid: Any) -> Any:
            if pid[0] == "module":  # A module's class comes with its source.
                return pid[1]
            _, dtype, key, _, count, view = pid
            if view is not None or count * dtype.itemsize > path.stat().st_size:
                raise ValueError("a storage is a view, or larger than the file")
            return storages.setdefault(key, torch.empty(count, dtype=dtype))

    with path.open("rb") as file:
        _, _, system, content, keys = (Unpickler(file).load() for _ in range(5))
        if not system["little_endian"] or sorted(keys) != sorted(storages):
            raise ValueError("it is big-endian, or lacks a storage")
        for storage in map(storages.__getitem__, keys):
            count = int.from_bytes(file.read(8), "little")
            target = storage.view(torch.uint8).numpy().data
            if count != len(storage) or file.readinto(target) != storage.nbytes:
                raise ValueError("it ends early, or a storage has the wrong length")
    return content
