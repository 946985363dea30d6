"""What MODEL means in every command. torch is imported only where a module is needed."""

import functools
import hashlib
import os
import shlex
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from toolkit import artifacts
from toolkit.errors import ToolkitError
from toolkit.files import PathLike
from toolkit.networks import NETWORKS
from toolkit.spec import Spec

if TYPE_CHECKING:
    from toolkit.networks.contract import Contract

WEIGHTS = Path(__file__).parent / "weights"
SHIPPED: dict[str, str] = tomllib.loads((WEIGHTS / "shipped.toml").read_text("utf-8"))

Kind = Literal["module", "onnx", "engine"]
Range = tuple[float, float]


@dataclass(frozen=True)
class Model:
    """A resolved MODEL: a PyTorch module, or the `content` of an ONNX file or engine.

    `fingerprint` covers all that decides the output. It is None for the user's own code, which can
    import anything, so that nothing made from it is cached.
    """

    name: str
    kind: Kind
    spec: Spec
    fingerprint: str | None
    content: bytes = field(default=b"", repr=False)
    build: Callable[[], "Contract"] | None = None

    @functools.cached_property
    def module(self) -> "Contract":
        """The original, unrewritten module inside its contract."""
        if self.build is None:
            raise ToolkitError(
                f"{self.name} is an exported file, but this needs the PyTorch model.\n"
                "Give the checkpoint or shipped model that it came from."
            )
        return self.build()


@dataclass(frozen=True)
class ShippedModel:
    name: str
    summary: str
    spec: Spec
    card: Path


def list_models() -> list[ShippedModel]:
    """The trained models that come with the package."""
    return [
        ShippedModel(name, summary, resolve(name).spec, WEIGHTS / f"{name}.md")
        for name, summary in SHIPPED.items()
    ]


def as_list(models: PathLike | Sequence[PathLike]) -> list[PathLike]:
    return [models] if isinstance(models, str | os.PathLike) else list(models)


def resolve(
    model: PathLike,
    weights: PathLike | None = None,
    value_range: Range | None = None,
    *,
    allow_untrained: bool = False,
) -> Model:
    """Find what `model` names. `weights` and `value_range` go with a network or `file.py:Class`."""
    text = str(model)
    if text in NETWORKS or text.rpartition(":")[0].endswith(".py"):
        return _with_weights(text, weights, value_range, allow_untrained)
    path = WEIGHTS / f"{text}.safetensors" if text in SHIPPED else Path(text)
    suffix = path.suffix.lower()
    if suffix not in (".safetensors", ".onnx", ".engine"):
        raise ToolkitError(
            f"{text!r} is not a model.\nGive a shipped model ({', '.join(SHIPPED)}), a "
            f".safetensors, .onnx or .engine file, a network ({', '.join(NETWORKS)}) with "
            "--weights FILE, or file.py:Class with --weights FILE."
        )
    if weights is not None or value_range is not None:
        raise ToolkitError(f"{text} has its own weights and range.\nDrop --weights and --range.")
    name = text if text in SHIPPED else path.name
    if suffix == ".safetensors":
        if (spec := artifacts.checkpoint_spec(_existing(path))) is None:
            raise ToolkitError(
                f"{path} holds no toolkit Spec, so its network and units are unknown.\n"
                f"Name them: NETWORK --weights {path} --range LO HI"
            )
        return _from_checkpoint(name, path, spec)
    content = _existing(path).read_bytes()
    if suffix == ".onnx":
        spec = artifacts.onnx_spec(content, path)
        return Model(name, "onnx", spec, spec.graph_sha256, content)
    return Model(name, "engine", artifacts.engine_spec(content, path, rebuild_step), None, content)


def rebuild_step(spec: Spec, name: str) -> str:
    """How to make the engine `name` again. Only a shipped model can be named."""
    same = (
        model.name for model in list_models() if model.spec.weights_sha256 == spec.weights_sha256
    )
    words = ["toolkit", "export", next(same, "MODEL"), "-o", name]
    words += ["--res", "x".join(map(str, spec.size))] if spec.size else []
    words += ["--batch", str(spec.batch)] if spec.batch not in (None, 1) else []
    if (reduction := spec.reduction) is not None:
        precision = "auto" if reduction.trials else spec.precision
        words += ["--precision", precision, "--max-error", f"{reduction.budget.rms:g}"]
    return f"To rebuild it here, move it and its .json away, then run: {shlex.join(words)}"


def _from_checkpoint(name: str, path: Path, spec: Spec) -> Model:
    def build() -> "Contract":
        from toolkit.networks.assemble import from_checkpoint

        return from_checkpoint(path, spec)

    return Model(name, "module", spec, hashlib.sha256(path.read_bytes()).hexdigest(), build=build)


def _with_weights(
    name: str, weights: PathLike | None, value_range: Range | None, allow_untrained: bool
) -> Model:
    path = None if weights is None else _existing(Path(weights))
    ours = path and path.suffix.lower() == ".safetensors" and artifacts.checkpoint_spec(path)
    if path and ours and ours.network == name:
        if value_range is not None:
            raise ToolkitError(f"{path} has its own range.\nDrop --range.")
        return _from_checkpoint(path.name, path, ours)

    from toolkit.networks.assemble import from_parts

    module = from_parts(name, path, value_range, allow_untrained=allow_untrained)
    fingerprint = module.spec.to_json() if name in NETWORKS else None
    return Model(module.spec.network, "module", module.spec, fingerprint, build=lambda: module)


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ToolkitError(f"There is no file {path}.\nCheck the path.")
    return path
