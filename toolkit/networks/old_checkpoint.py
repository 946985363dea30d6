"""The format of PyTorch before 1.6, which torch 2.16 loads only by running the file's code.

It is five pickles (a mark, a version, the system, the content, the storages' keys), then each
storage's length and bytes. Many published checkpoints have it.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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


def is_old(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MARK)) == MARK


def load(path: Path, stand_in: Callable[[str], type | None]) -> Any:
    """Builds tensors and what has a `stand_in`, and refuses all else."""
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
            if (found := known.get(whole) or stand_in(whole)) is None:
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
