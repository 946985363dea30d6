"""Saving and strictly loading weights. Loading never runs pickled code."""

import argparse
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
from toolkit.networks import old_checkpoint
from toolkit.spec import METADATA_KEY, Spec

Tensors = dict[str, Tensor]

# BasicSR saves both `params_ema` and `params`, and tests with the first.
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "stateDictEG", "params_ema", "params")
WRAPPER_MODULES = ("module.", "_orig_mod.")
TENSORFLOW_SUFFIX = ".data-00000-of-00001"
# Training scripts save such metrics as the best PSNR beside the weights. NumPy 1 named them apart.
_SCALAR = np.float64().__reduce__()[0]
HARMLESS: list[Any] = [
    argparse.Namespace,
    _SCALAR,
    (_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8")),
]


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


def _named(harmless: Any) -> tuple[str, Any]:
    if isinstance(harmless, tuple):
        return harmless[1], harmless[0]
    return f"{harmless.__module__}.{harmless.__name__}", harmless


def read(path: Path) -> Stored:
    try:
        if path.suffix.lower() == ".safetensors":
            return Stored(_unwrapped(safetensors.torch.load_file(path)))
        if old_checkpoint.is_old(path):
            content = old_checkpoint.load(path, dict(map(_named, HARMLESS)))
        else:
            with torch.serialization.safe_globals(HARMLESS):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        # torch's own text advises weights_only=False, which we do not offer.
        cause = "" if "weights_only" in str(error) else f" ({first_line(error)})"
        raise ToolkitError(
            f"{path} is corrupt, or holds more than tensors{cause}.\n"
            "Copy it again, or save it with torch.save(model.state_dict(), path)."
        ) from error
    beside = content if isinstance(content, dict) else {}
    content = next((beside[k] for k in WRAPPER_KEYS if isinstance(beside.get(k), dict)), content)
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in content.items()
    ):
        raise ToolkitError(
            f"{path} holds no state dict, at its top or under {', '.join(WRAPPER_KEYS)}.\n"
            "Save it with torch.save(model.state_dict(), path)."
        )
    return Stored(_unwrapped(content), beside)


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


def load_into(network: nn.Module, tensors: Tensors, path: Path, sha256: str = "") -> None:
    """Give `network` every one of `tensors`; `sha256`, if known, is what they must hash to."""
    wanted = network.state_dict()
    # The network may have a part called `module`, or have been one part of a Lightning module.
    for prefix in WRAPPER_MODULES:
        if wanted.keys() == {prefix + name for name in tensors}:
            tensors = {prefix + name: tensor for name, tensor in tensors.items()}
    if len(heads := {name.partition(".")[0] for name in tensors}) == 1:
        inner = {name.removeprefix(f"{min(heads)}."): tensor for name, tensor in tensors.items()}
        tensors = inner if inner.keys() == wanted.keys() else tensors
    # BatchNorm's counter is missing from old files, and has no effect on the output.
    tensors = {n: t for n, t in wanted.items() if n.endswith(".num_batches_tracked")} | tensors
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


def _unwrapped(tensors: Tensors) -> Tensors:
    for prefix in WRAPPER_MODULES * 2:
        if all(name.startswith(prefix) for name in tensors):
            tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    # A part can be compiled by itself.
    return {name.replace("._orig_mod.", "."): tensor for name, tensor in tensors.items()}


def _some(names: list[str], limit: int = 6) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
