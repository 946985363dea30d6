"""How a Spec is stored with a checkpoint, an ONNX file or an engine. None of this needs torch."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import onnx
import safetensors
from google.protobuf.message import DecodeError
from msgspec import Struct
from msgspec.structs import replace

from toolkit import __version__
from toolkit.errors import ToolkitError, first_line
from toolkit.spec import METADATA_KEY, Spec

SWIN_KEY = "toolkit.swin"
SWIN_WEIGHTS = (
    "q",
    "q_bias",
    "k",
    "v",
    "position",
    "proj",
    "proj_bias",
    "fc1",
    "fc1_bias",
    "fc2",
    "fc2_bias",
)


class SwinMark(Struct, frozen=True):
    """In the metadata of an Identity node, under SWIN_KEY: its input is the result of Swin blocks.

    `inputs` names the map that they take, and then each block's SWIN_WEIGHTS, with the norms folded
    in. A matrix is (inputs, outputs).
    """

    inputs: list[str]
    window: int
    shifts: list[int]
    eps: list[float]


def checkpoint_spec(path: Path) -> Spec | None:
    """Return the Spec in a safetensors header, or None if someone else wrote the file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
    except safetensors.SafetensorError as error:
        raise ToolkitError(
            f"{path} is corrupt ({first_line(error)}).\nCopy the checkpoint again."
        ) from error
    return None if text is None else Spec.from_json(text, path)


def pack_onnx(model: onnx.ModelProto, spec: Spec) -> tuple[bytes, Spec]:
    """Serialise `model` with `spec`, which gains the graph's hash."""
    spec = replace(spec, graph_sha256=graph_sha256(model))
    model.producer_name, model.producer_version = "denoise-toolkit", __version__
    onnx.helper.set_model_props(model, {METADATA_KEY: spec.to_json()})
    return model.SerializeToString(), spec


def onnx_spec(content: bytes, origin: object) -> Spec:
    """Return the Spec of an ONNX file whose graph is still the one that was verified."""
    again = "Export it again from its checkpoint: toolkit export MODEL -o FILE.onnx"
    try:
        model = onnx.load_from_string(content)
    except DecodeError as error:
        raise ToolkitError(f"{origin} is corrupt, or not an ONNX file.\n{again}") from error
    text = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    if text is None:
        raise ToolkitError(f"{origin} holds no toolkit Spec, so its units are unknown.\n{again}")
    spec = Spec.from_json(text, origin)
    if spec.graph_sha256 != graph_sha256(model):
        raise ToolkitError(f"{origin} has been changed or damaged since it was verified.\n{again}")
    return spec


def with_weights(path: Path) -> bytes:
    """A shipped graph, with the tensors put back that it shares with the checkpoint beside it."""
    model = onnx.load_from_string(path.read_bytes())
    checkpoint = path.with_suffix(".safetensors").read_bytes()
    # onnx's own loader refuses the hard links that some installers make.
    for tensor in model.graph.initializer:
        if place := {entry.key: entry.value for entry in tensor.external_data}:
            start = int(place["offset"])
            tensor.raw_data = checkpoint[start : start + int(place["length"])]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model.SerializeToString()


def sidecar(engine: Path) -> Path:
    return engine.with_name(engine.name + ".json")


def engine_spec(plan: bytes, path: Path, rebuild: Callable[[Spec, str], str]) -> Spec:
    """Return the Spec beside an engine, if it describes this very plan.

    `rebuild` tells the user how to make a Spec's engine again.
    """
    step = "Copy the engine and its .json file together, or build it again."
    if not sidecar(path).is_file():
        raise ToolkitError(f"{sidecar(path)} is missing.\n{step}")
    spec = Spec.from_json(sidecar(path).read_bytes(), sidecar(path))
    if spec.engine is None:
        raise ToolkitError(f"{sidecar(path)} describes no engine.\n{step}")
    if (found := hashlib.sha256(plan).hexdigest()) != spec.engine.plan_sha256:
        raise ToolkitError(
            f"{path} does not match the hash in {sidecar(path).name}: its SHA-256 is {found}, not "
            f"{spec.engine.plan_sha256}.\nCopy the two files together. {rebuild(spec, path.name)}"
        )
    return spec


def graph_sha256(model: onnx.ModelProto) -> str:
    return hashlib.sha256(model.graph.SerializeToString(deterministic=True)).hexdigest()
