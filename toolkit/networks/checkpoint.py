"""Saving and strictly loading weights. Loading never runs pickled code."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from toolkit.errors import ToolkitError, first_line
from toolkit.spec import METADATA_KEY, Spec

WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
WRAPPER_MODULES = ("module.", "_orig_mod.")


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


def load_into(network: nn.Module, path: Path, sha256: str = "") -> None:
    """Give `network` every tensor in `path`; `sha256`, if known, is what they must hash to."""
    tensors = _read(path)
    wanted = network.state_dict()
    for prefix in WRAPPER_MODULES * 2:
        if tensors.keys() != wanted.keys() and all(name.startswith(prefix) for name in tensors):
            tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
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
            "Use a complete checkpoint of this network."
        )
    if sha256 and weights_sha256(tensors) != sha256:
        raise ToolkitError(
            f"{path} is corrupt: its weights do not match the hash in its header.\n"
            "Copy the checkpoint again."
        )
    network.load_state_dict(tensors)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        # torch's own text advises weights_only=False, which we do not offer.
        cause = "" if "weights_only" in str(error) else f" ({first_line(error)})"
        raise ToolkitError(
            f"{path} is corrupt, or holds more than tensors{cause}.\n"
            "Copy it again, or save it with torch.save(model.state_dict(), path)."
        ) from error
    if isinstance(content, dict):
        content = next((content[key] for key in WRAPPER_KEYS if key in content), content)
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise ToolkitError(
            f"{path} holds no state dict, at its top or under {', '.join(WRAPPER_KEYS)}.\n"
            "Save it with torch.save(model.state_dict(), path)."
        )
    return content


def _some(names: list[str], limit: int = 6) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
