"""Writes an ONNX file or an engine. It gets its name only after it has passed verification."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import onnx
from msgspec.structs import replace

from toolkit import DEFAULT_MODEL, artifacts, runtimes
from toolkit.api import verify
from toolkit.compiler.backends import Target
from toolkit.compiler.pipeline import make_program
from toolkit.compiler.runners import reference_of
from toolkit.compiler.tensorrt import engine
from toolkit.errors import Progress, ToolkitError, UnavailableError, first_line, silent
from toolkit.files import PathLike, refuse_existing, staged
from toolkit.models import Model, Source, resolve
from toolkit.networks import BASELINES
from toolkit.networks.loading.options import Options
from toolkit.runtimes import nvidia
from toolkit.spec import MAX_SIDE, Engine, Size, Spec, as_size
from toolkit.validation import parity
from toolkit.validation.inputs import Slices, read_slices
from toolkit.validation.limits import Request

# 64 slices of 512x512.
MAX_BATCH_PIXELS = 2**24


@dataclass(frozen=True)
class Exported:
    path: Path
    spec: Spec


def export_model(
    model: Source = DEFAULT_MODEL,
    output: PathLike | None = None,
    *,
    res: int | Size | None = None,
    batch: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    data: PathLike | None = None,
    lean: bool = False,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> Exported:
    """Export `model` to `output`, an `.onnx` or `.engine` file; by default `<model>.onnx`.

    `res` fixes the size, and the batch at 1 unless given, which allows the exact rewrites. With
    `device="cpu"` those that suit only a CPU apply too. `precision` is fp32 unless given, and
    `max_error` is as for `load`. `data` adds slices to verify on, and others to calibrate a reduced
    precision on. A `lean` engine also runs on TensorRT's lean runtime.
    """
    request = Request(precision, max_error)
    runtimes.check_device(device)
    if precision == "int16":
        raise ToolkitError(
            "int16 is the arithmetic of native code, and no file holds it.\n"
            "Export in fp32, and run that file with --precision int16."
        )
    if isinstance(model, str) and model in BASELINES:
        raise ToolkitError(
            f"{model} cannot be exported: it searches each image for similar patches or sparse "
            "codes, in loops that depend on the pixels, and a graph is a fixed list of operators.\n"
            "Run it with toolkit denoise, eval or bench, or export a network."
        )
    source = resolve(model, options)
    path = Path(output or Path(source.name.rpartition(":")[2]).stem + ".onnx")
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".engine"):
        raise ToolkitError(f"The format of {path} is unknown.\nEnd its name in .onnx or .engine.")
    if source.kind == "engine" or (source.kind == "onnx" and suffix == ".onnx"):
        raise ToolkitError(
            f"{source.name} cannot be exported to {suffix}.\nStart from its checkpoint."
        )
    if source.kind == "onnx":
        request.check_exported(source.spec, source.name)
    if device == "cpu" and (suffix == ".engine" or res is None):
        raise ToolkitError(
            "--device cpu tunes an ONNX file for one size.\nAdd --res and write .onnx, or drop it."
        )
    for_engine = suffix == ".engine"
    if lean and not (for_engine and nvidia.library().__name__ == "tensorrt"):
        raise ToolkitError(
            "--lean is for engines of the full TensorRT.\n"
            "Write an .engine with the tensorrt extra, or drop it."
        )
    spec = replace(_narrow(source, res, batch, for_engine=for_engine), lean=lean)
    with ExitStack() as stack:
        draft = stack.enter_context(staged(path))
        if for_engine:
            sidecar = stack.enter_context(staged(artifacts.sidecar(path)))
            engine.target_gpu()  # Without TensorRT, fail before the slow work.
        slices = read_slices(data, spec, calibrating=request.reduces and source.kind == "module")
        target = _target(source, request, spec, device, for_engine=for_engine)
        progress("Tracing" if target.program_kind == "onnx" else "Building the engine", 0, None)
        content, spec = make_program(source, spec, target, request, slices, progress)
        if target.program_kind == "onnx":
            content, spec = _verified_onnx(source, content, spec, path.name, slices, progress)
            if for_engine:
                progress("Building the engine", 0, None)
                content = engine.build_plan(content, spec)
        if for_engine:
            spec = _describe_engine(source, content, spec, path.name, slices, progress)
            sidecar.write_text(spec.to_json(), "utf-8")
        draft.write_bytes(content)
        refuse_existing(path)
    return Exported(path, spec)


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
    height, width = size or spec.usual_shape[2:]
    most = MAX_BATCH_PIXELS // max(height * width, 64 * 64)
    if batch is not None and not 1 <= batch <= most:
        raise ToolkitError(f"A batch of {batch} is out of range.\nUse 1 to {most} at this size.")
    batch = batch or spec.batch or (1 if size or for_engine else None)
    max_side = min(engine.DYNAMIC_MAX_SIDE if for_engine and not size else MAX_SIDE, spec.max_side)
    narrowed = replace(spec, size=size, batch=batch, max_side=max_side)
    # Only its probe still ties such a file to the PyTorch module.
    if spec.precision != "fp32" and narrowed.usual_shape != spec.usual_shape:
        raise ToolkitError(
            f"{source.name} is in {spec.precision}, and keeps the sizes that it was verified at.\n"
            "Give --res and --batch when you export it from its checkpoint."
        )
    return narrowed


def _target(
    source: Model, request: Request, spec: Spec, device: str | None, *, for_engine: bool
) -> Target:
    """`auto` is timed where the file will run, which is this CPU unless a GPU is named.

    An engine that cannot run here is built from a graph that has been verified on the CPU.
    """
    if for_engine and (source.kind == "onnx" or engine.target_gpu() is not None):
        if source.kind == "module":
            request.check_runs(runtimes.FOR_ENGINES, "cuda")
        return Target(runtimes.FOR_ENGINES, "cuda", for_cpu=False)
    auto = request.precision == "auto"
    if for_engine or device == "cuda":
        if not auto:
            return Target(None, "cuda", for_cpu=False)
        try:
            runtime, _ = runtimes.choose("engine" if for_engine else "onnx", None, "cuda")
        except UnavailableError as error:
            raise UnavailableError(
                f"--precision auto times its candidates on the GPU. {first_line(error)}.\n"
                "Export on the machine that will run it, or use --precision fp16."
            ) from error
        request.check_runs(runtime, "cuda")
        return Target(runtime, "cuda", for_cpu=False, as_graph=True)
    if device is None and not auto:
        return Target(None, None, for_cpu=False)
    runtime, _ = runtimes.choose("module", runtimes.PORTABLE, "cpu")
    request.check_runs(runtime, "cpu")
    return Target(runtime, "cpu", for_cpu=spec.size is not None)


def _verified_onnx(
    source: Model, graph: bytes, spec: Spec, name: str, slices: Slices, progress: Progress
) -> tuple[bytes, Spec]:
    if spec.reduction is not None and spec.precision != "fp32":
        probe = parity.make_probe(reference_of(source).run, spec)
        spec = replace(spec, reduction=replace(spec.reduction, probe=probe))
    proto = onnx.load_from_string(graph)
    content, spec = artifacts.pack_onnx(proto, spec)
    passed = verify.check(Model(name, "onnx", spec, None, content), source, slices, progress)
    return artifacts.pack_onnx(proto, replace(spec, verification=passed))


def _describe_engine(
    source: Model, plan: bytes, spec: Spec, name: str, slices: Slices, progress: Progress
) -> Spec:
    """The sidecar of `plan`, which is verified if there is a GPU."""
    if spec.reduction is None or (probe := spec.reduction.probe) is None:
        probe = parity.make_probe(reference_of(source).run, spec)
    else:
        spec = replace(spec, reduction=replace(spec.reduction, probe=None))
    gpu, trt = engine.target_gpu(), nvidia.library()
    record = Engine(
        library="tensorrt" if trt.__name__ == "tensorrt" else "tensorrt_rtx",
        version=trt.__version__,
        gpu=gpu.name if gpu else None,
        capability=gpu.capability if gpu else None,
        plan_sha256=hashlib.sha256(plan).hexdigest(),
        status="not run",
        probe=probe,
    )
    # What was measured on the graph says nothing about the plan.
    spec = replace(spec, engine=record, verification=None)
    if gpu is not None:
        passed = verify.check(Model(name, "engine", spec, None, plan), source, slices, progress)
        spec = replace(spec, engine=replace(record, status="verified"), verification=passed)
    return spec
