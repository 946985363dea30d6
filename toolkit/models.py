"""What MODEL means in every command. torch is imported only where a module is needed."""

import functools
import hashlib
import os
import shlex
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit import artifacts
from toolkit.errors import ToolkitError
from toolkit.files import PathLike
from toolkit.networks import BASELINES, NETWORKS
from toolkit.networks.loading.options import Options, flags, given
from toolkit.spec import Kind, Spec

if TYPE_CHECKING:
    from torch import nn

    from toolkit.networks.contract import Contract

WEIGHTS = Path(__file__).parent / "weights"
SHIPPED: dict[str, str] = tomllib.loads((WEIGHTS / "shipped.toml").read_text("utf-8"))

BASELINE_OPTIONS = ("range", "clamp", "arguments", "channels")

type Source = PathLike | nn.Module


@dataclass(frozen=True)
class Model:
    """A resolved MODEL: a PyTorch module, a baseline, or the `content` of an ONNX file or engine.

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


def resolve(
    model: Source, options: Options | None = None, *, allow_untrained: bool = False
) -> Model:
    """Find what `model` names, or take the module that it is."""
    options = options or {}
    if not _describes_itself(model):
        return _from_parts(model, options, allow_untrained)
    text, path = str(model), file_of(model, options)
    assert path is not None
    suffix = path.suffix.lower()
    if suffix not in (".safetensors", ".onnx", ".engine"):
        raise ToolkitError(
            f"{text!r} is not a model.\nGive a shipped model ({', '.join(SHIPPED)}), a "
            f".safetensors, .onnx or .engine file, {' or '.join(BASELINES)}, a network "
            f"({', '.join(NETWORKS)}) with --weights FILE, or file.py:Class with --weights FILE."
        )
    if named := given(options):
        raise ToolkitError(f"{text} has its own weights and range.\nDrop {flags(named)}.")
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


def anchored(model: Source | None, options: Options) -> tuple[Source | None, Options]:
    """The same, for a process in another working directory."""
    if isinstance(model, str | os.PathLike) and str(model) not in SHIPPED | NETWORKS | BASELINES:
        model = str(Path(model).absolute())
    if (weights := options.get("weights")) is not None:
        options = options | {"weights": Path(weights).absolute()}
    return model, options


def own_code(model: Source | None) -> str:
    """What tells two versions of a user's network apart, as far as that can be seen."""
    if not isinstance(model, str | os.PathLike):
        return repr(model)
    file = str(model).rpartition(":")[0]
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file.endswith(".py") else ""


def share_options(
    models: "Source | Sequence[Source]", options: Options
) -> list[tuple[Source, Options]]:
    """Give `options` to the networks among `models`, or else to the baselines, or else to all."""
    sources = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
    ranks = [0 if _describes_itself(m) else 1 if str(m) in BASELINES else 2 for m in sources]
    pairs = zip(sources, ranks, strict=True)
    return [(model, options if rank == max(ranks) else {}) for model, rank in pairs]


def shipped_twin(spec: Spec) -> str | None:
    """The shipped model with the same weights."""
    same = (each for each in list_models() if each.spec.weights_sha256 == spec.weights_sha256)
    return next((each.name for each in same), None)


def is_shipped(model: Model) -> bool:
    return (
        model.kind == "module" and model.name in SHIPPED and model.spec == _shipped_spec(model.name)
    )


def shipped_graph(model: Model) -> Model | None:
    """A shipped model as it was exported and verified for any size, which needs no torch."""
    if not is_shipped(model):
        return None
    content = artifacts.with_weights(path := WEIGHTS / f"{model.name}.onnx")
    spec = artifacts.onnx_spec(content, path)
    current = spec.weights_sha256 == model.spec.weights_sha256
    return Model(model.name, "onnx", spec, None, content) if current else None


def _shipped_spec(name: str) -> Spec | None:
    return artifacts.checkpoint_spec(WEIGHTS / f"{name}.safetensors")


def file_of(model: Source, options: Options) -> Path | None:
    """The file that holds its weights."""
    if not _describes_itself(model):
        return None if (weights := options.get("weights")) is None else Path(weights)
    return WEIGHTS / f"{model}.safetensors" if str(model) in SHIPPED else Path(str(model))


def rebuild_step(spec: Spec, name: str) -> str:
    """How to make the engine `name` again. Only a shipped model can be named."""
    words = ["toolkit", "export", shipped_twin(spec) or "MODEL", "-o", name]
    words += ["--res", "x".join(map(str, spec.size))] if spec.size else []
    words += ["--batch", str(spec.batch)] if spec.batch not in (None, 1) else []
    if (reduction := spec.reduction) is not None:
        precision = "auto" if reduction.trials else spec.precision
        words += ["--precision", precision, "--max-error", f"{reduction.budget.rms:g}"]
    words += ["--lean"] if spec.lean else []
    return f"To rebuild it here, move it and its .json away, then run: {shlex.join(words)}"


def _from_checkpoint(name: str, path: Path, spec: Spec) -> Model:
    def build() -> "Contract":
        from toolkit.networks.loading.assemble import from_checkpoint

        return from_checkpoint(path, spec)

    return Model(name, "module", spec, hashlib.sha256(path.read_bytes()).hexdigest(), build=build)


def _describes_itself(model: Source) -> bool:
    if not isinstance(model, str | os.PathLike):
        return False
    text = str(model)
    return text not in NETWORKS | BASELINES and not text.rpartition(":")[0].endswith(".py")


def _from_parts(model: Source, options: Options, allow_untrained: bool) -> Model:
    name = str(model) if isinstance(model, str | os.PathLike) else None
    named = given(options)
    if name in BASELINES and (extra := [o for o in named if o not in BASELINE_OPTIONS]):
        raise ToolkitError(f"{name} is not a network.\nDrop {flags(extra)}.")
    if name in NETWORKS and "channels" in named:
        raise ToolkitError(f"{name} states its channels.\nUse --arg channels=N, if it has that.")
    if name in NETWORKS and "predicts_noise" in named:
        raise ToolkitError(f"{name} subtracts its noise itself.\nDrop --predicts-noise.")
    if (weights := options.get("weights")) is not None:
        path = _existing(Path(weights))
        ours = path.suffix.lower() == ".safetensors" and artifacts.checkpoint_spec(path)
        if ours and ours.network == name:
            if extra := [option for option in named if option != "weights"]:
                raise ToolkitError(f"{path} has its own range and options.\nDrop {flags(extra)}.")
            return _from_checkpoint(path.name, path, ours)
    elif extra := [option for option in named if option in ("layout", "weights_key")]:
        raise ToolkitError(f"{flags(extra[:1])} describes a checkpoint.\nAdd --weights FILE.")

    from toolkit.networks.loading import assemble

    if name is None:
        module = assemble.from_module(model, options)
    else:
        module = assemble.from_parts(name, options, allow_untrained=allow_untrained)
    return Model(
        module.spec.network.removeprefix(assemble.IN_MEMORY),
        "baseline" if name in BASELINES else "module",
        module.spec,
        module.spec.to_json() if name in NETWORKS else None,
        build=lambda: module,
    )


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ToolkitError(f"There is no file {path}.\nCheck the path.")
    return path
