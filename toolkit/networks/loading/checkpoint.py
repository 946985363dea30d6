"""Saving and strictly loading weights. Loading never runs pickled code."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from toolkit.errors import ToolkitError, first_line
from toolkit.networks.loading import unpickling, weight_sets
from toolkit.networks.loading.weight_sets import Tensors
from toolkit.spec import METADATA_KEY, Spec

TENSORFLOW_SUFFIX = ".data-00000-of-00001"


@dataclass(frozen=True)
class Stored:
    """A file's tensors, and what else it holds beside them."""

    tensors: Tensors
    beside: dict[str, Any] = field(default_factory=dict)


def weights_sha256(tensors: Mapping[str, Tensor]) -> str:
    """Hash names, shapes and float32 values, so that the file's format does not matter."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()


def save(network: nn.Module, spec: Spec, path: Path) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    spec = replace(spec, weights_sha256=weights_sha256(tensors))
    path.write_bytes(safetensors.torch.save(tensors, {METADATA_KEY: spec.to_json()}))


def read(path: Path, key: str | None = None) -> Stored:
    """`key` chooses among several sets of weights."""
    try:
        if path.suffix.lower() == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = unpickling.load(path)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        # torch's own text advises weights_only=False, which we do not offer.
        cause = "" if "weights_only" in str(error) else f" ({first_line(error)})"
        raise ToolkitError(
            f"{path} is corrupt, or holds more than tensors and plain data{cause}.\n"
            "Copy it again, or save it with torch.save(model.state_dict(), path)."
        ) from error
    tensors = weight_sets.unwrapped(weight_sets.pick(content, path, key))
    if key is not None and key not in content and not any(n.startswith(key) for n in tensors):
        raise ToolkitError(
            f"{path} has no weights under {key!r}.\nCheck --weights-key, or drop it."
        )
    return Stored(tensors, content)


def read_tensorflow(path: Path, network: nn.Module) -> Stored:
    """Read MAP-NN's data file, which is its kernels in alphabetical order and nothing else."""
    shapes = {
        f"generator_model/{name.replace('.weight', '/kernel')}": tensor.permute(2, 3, 1, 0).shape
        for name, tensor in sorted(network.state_dict().items())
    }
    sizes = [math.prod(shape) for shape in shapes.values()]
    if (found := path.stat().st_size) != 4 * sum(sizes):
        raise ToolkitError(
            f"{path} has {found:,} bytes, but MAP-NN's kernels take {4 * sum(sizes):,}.\n"
            "Give a checkpoint of the generator alone, or save its kernels as safetensors."
        )
    parts = zip(shapes, torch.from_numpy(np.fromfile(path, "<f4")).split(sizes), strict=True)
    return Stored({name: values.reshape(shapes[name]) for name, values in parts})


def load_into(
    network: nn.Module, tensors: Tensors, path: Path, sha256: str = "", key: str | None = None
) -> None:
    """Give `network` all its tensors; `sha256`, if known, is what they must hash to."""
    wanted = network.state_dict()
    tensors = weight_sets.fitted(tensors, wanted, path, key)
    # BatchNorm's counter is missing from old files.
    tensors = {n: t for n, t in wanted.items() if n.endswith(weight_sets.BATCHES)} | tensors
    faults = {
        "missing": [name for name in wanted if name not in tensors],
        "unexpected": [name for name in tensors if name not in wanted],
        "wrong shape": [
            f"{name} is {list(tensor.shape)}, not {list(wanted[name].shape)}"
            for name, tensor in tensors.items()
            if name in wanted and tensor.shape != wanted[name].shape
        ],
    }
    if any(faults.values()):
        listed = "".join(f"\n  {kind}: {_some(names)}" for kind, names in faults.items() if names)
        raise ToolkitError(
            f"{path} does not fit {type(network).__name__}:{listed}\n"
            "Use a complete checkpoint of this network, and give its options with --arg."
        )
    if sha256 and weights_sha256(tensors) != sha256:
        raise ToolkitError(
            f"{path} is corrupt: its weights do not match the hash in its header.\n"
            "Copy the checkpoint again."
        )
    network.load_state_dict(tensors)


def _some(names: list[str], limit: int = 6) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
