"""Verifies an artifact against the model that it should equal."""

from typing import Unpack

from toolkit.compiler import pipeline
from toolkit.compiler.backends import Target, build
from toolkit.compiler.runners import cpu_runners, reference_of
from toolkit.errors import Progress, ToolkitError, silent
from toolkit.files import PathLike
from toolkit.inference.denoiser import Denoiser
from toolkit.models import Model, Source, resolve, shipped_graph
from toolkit.networks.loading.options import Options
from toolkit.runtimes import PORTABLE
from toolkit.spec import Verification
from toolkit.validation import parity
from toolkit.validation.inputs import Slices, read_slices, verification_cases
from toolkit.validation.limits import Request


def verify(
    artifact: PathLike,
    against: Source,
    *,
    data: PathLike | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> Verification:
    """Compare an ONNX file or engine with the model `against`, or raise VerificationError.

    `data` adds the user's own slices, DICOM or `.npz` pairs, to the built-in ones.
    """
    exported, original = resolve(artifact), resolve(against, options)
    if exported.kind not in ("onnx", "engine"):
        raise ToolkitError(f"{artifact} is not an artifact.\nGive an .onnx or .engine file.")
    check_comparable(exported, original)
    return check(exported, original, read_slices(data, exported.spec), progress)


def check_comparable(exported: Model, original: Model) -> None:
    if (exported.spec.channels, exported.spec.unit) != (original.spec.channels, original.spec.unit):
        raise ToolkitError(
            f"{exported.name} and {original.name} differ in channels or unit.\n"
            "Give the model that it was exported from."
        )
    if original.spec.precision != "fp32":
        raise ToolkitError(
            f"{original.name} is in {original.spec.precision}, and has errors of its own.\n"
            "Verify against the checkpoint, or an ONNX file in fp32."
        )


def any_size(model: Model, progress: Progress) -> Model:
    """`model` as one verified graph for every size. It is slower than one made for a size."""
    if (shipped := shipped_graph(model)) is not None:
        return shipped
    target = Target(None, None, for_cpu=False)
    name = pipeline.entry_name(model, target, Request(), "any size")
    if (entry := pipeline.recall(name, model, target)) is None:
        progress(f"Optimising and verifying {model.name} for any size", 0, None)
        graph, spec = entry = build(model, model.spec, target)
        check(Model(model.name, "onnx", spec, None, graph), model, Slices(), progress)
        pipeline.remember(name, graph, spec)
    return Model(model.name, "onnx", entry[1], None, entry[0])


def check(exported: Model, original: Model, slices: Slices, progress: Progress) -> Verification:
    """An engine runs on its GPU, and an ONNX graph on every CPU runtime that is installed."""
    spec = exported.spec
    runs: dict[str, parity.Run]
    if exported.kind == "engine":
        denoiser = Denoiser(exported)
        runs = {denoiser.runtime: denoiser}
    else:
        runs = cpu_runners(exported.content, spec)
    progress(f"Verifying on {' and '.join(runs)}", 0, None)
    cases = verification_cases(spec, slices, reduced=spec.precision != "fp32")
    return parity.compare(exported.name, runs, reference(original), cases, spec)


def reference(original: Model) -> parity.Reference:
    if original.kind == "onnx" and original.spec.precision == "fp32":
        # It checks the size and fills up a fixed batch.
        return parity.Reference(Denoiser(original, PORTABLE), "onnx")
    return reference_of(original)
