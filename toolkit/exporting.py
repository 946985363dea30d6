"""Writes an ONNX file or an engine. It gets its name only after it has passed verification."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from toolkit import DEFAULT_MODEL, artifacts, parity, runtimes, verification
from toolkit.errors import ToolkitError
from toolkit.export import engine
from toolkit.export.specialise import reference_of
from toolkit.files import PathLike, refuse_existing, staged
from toolkit.images.phantom import phantom
from toolkit.models import Model, Range, resolve
from toolkit.progress import Progress, silent
from toolkit.runtimes import Batch, nvidia
from toolkit.spec import Engine, Size, Spec, as_size, check_precision

# 64 slices of 512x512.
MAX_BATCH_PIXELS = 2**24


@dataclass(frozen=True)
class Exported:
    path: Path
    spec: Spec


def export_model(
    model: PathLike = DEFAULT_MODEL,
    output: PathLike | None = None,
    *,
    res: int | Size | None = None,
    batch: int | None = None,
    device: str | None = None,
    precision: str = "fp32",
    data: PathLike | None = None,
    weights: PathLike | None = None,
    range: Range | None = None,
    progress: Progress = silent,
) -> Exported:
    """Export `model` to `output`, an `.onnx` or `.engine` file; by default `<model>.onnx`.

    `res` fixes the size, and the batch at 1 unless given, which allows the exact rewrites. With
    `device="cpu"` those that suit only a CPU apply too. `data` adds slices to verify on.
    """
    check_precision(precision)
    runtimes.check_device(device)
    source = resolve(model, weights, range)
    path = Path(output or Path(source.name.rpartition(":")[2]).stem + ".onnx")
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".engine"):
        raise ToolkitError(f"The format of {path} is unknown.\nEnd its name in .onnx or .engine.")
    if source.kind == "engine" or (source.kind == "onnx" and suffix == ".onnx"):
        raise ToolkitError(
            f"{source.name} cannot be exported to {suffix}.\nStart from its checkpoint."
        )
    if device == "cpu" and (suffix == ".engine" or res is None):
        raise ToolkitError(
            "--device cpu tunes an ONNX file for one size.\nAdd --res and write .onnx, or drop it."
        )
    spec = _narrow(source, res, batch, for_engine=suffix == ".engine")
    with staged(path) as draft:
        cases = verification.cases_for(spec, data)
        if suffix == ".onnx":
            written = _to_onnx(source, spec, path.name, device == "cpu", cases, progress)
            draft.write_bytes(written.content)
        else:
            with staged(artifacts.sidecar(path)) as sidecar:
                written = _to_engine(source, spec, path.name, cases, progress)
                draft.write_bytes(written.content)
                sidecar.write_text(written.spec.to_json(), "utf-8")
                refuse_existing(path)
    return Exported(path, written.spec)


def _narrow(source: Model, res: int | Size | None, batch: int | None, *, for_engine: bool) -> Spec:
    spec = source.spec
    size = as_size(res) or spec.size
    if size is not None:
        spec.check_size(*size, source.name)
    if batch is not None and spec.batch not in (None, batch):
        raise ToolkitError(
            f"{source.name} was built for batches of {spec.batch}, not {batch}.\n"
            f"Export it again from its checkpoint with --batch {batch}."
        )
    height, width = size or (engine.USUAL_SIDE, engine.USUAL_SIDE)
    most = MAX_BATCH_PIXELS // max(height * width, 64 * 64)
    if batch is not None and not 1 <= batch <= most:
        raise ToolkitError(f"A batch of {batch} is out of range.\nUse 1 to {most} at this size.")
    batch = batch or spec.batch or (1 if size or for_engine else None)
    max_side = engine.DYNAMIC_MAX_SIDE if for_engine and size is None else spec.max_side
    return replace(spec, size=size, batch=batch, max_side=max_side)


def _to_onnx(
    source: Model, spec: Spec, name: str, for_cpu: bool, cases: dict[str, Batch], progress: Progress
) -> Model:
    from toolkit.export.graph import trace
    from toolkit.export.rewrites import rewrite
    from toolkit.networks.contract import Contract

    progress("Tracing", 0, None)
    module = Contract(source.module.network, spec).eval()
    if spec.size is not None:
        module = rewrite(module, (spec.batch or 1, spec.channels, *spec.size), for_cpu=for_cpu)
    proto = trace(module)
    content, spec = artifacts.pack_onnx(proto, module.spec)
    passed = verification.check(Model(name, "onnx", spec, None, content), source, cases, progress)
    content, spec = artifacts.pack_onnx(proto, replace(spec, verification=passed))
    return Model(name, "onnx", spec, None, content)


def _to_engine(
    source: Model, spec: Spec, name: str, cases: dict[str, Batch], progress: Progress
) -> Model:
    gpu = engine.target_gpu()
    graph = source
    if source.kind == "module":
        graph = _to_onnx(source, spec, name, False, cases, progress)
        spec = graph.spec
    progress("Building the engine", 0, None)
    plan = engine.build_plan(graph.content, spec)
    trt = nvidia.library()
    _, usual, _ = engine.profile_shapes(spec)
    record = Engine(
        library="tensorrt" if trt.__name__ == "tensorrt" else "tensorrt_rtx",
        version=trt.__version__,
        gpu=gpu.name if gpu else None,
        capability=gpu.capability if gpu else None,
        plan_sha256=hashlib.sha256(plan).hexdigest(),
        status="not run",
        probe=parity.make_probe(
            reference_of(source)[0], usual, phantom((1, 1, *parity.PROBE_TILE))
        ),
    )
    # What was measured on the graph says nothing about the plan.
    spec = replace(spec, engine=record, verification=None)
    if gpu is not None:
        passed = verification.check(
            Model(name, "engine", spec, None, plan), source, cases, progress
        )
        spec = replace(spec, engine=replace(record, status="verified"), verification=passed)
    return Model(name, "engine", spec, None, plan)
