"""What a model must pass on this machine before it is given a user's image."""

import warnings

from toolkit import cache, runtimes
from toolkit.errors import ToolkitWarning, UnavailableError, first_line
from toolkit.models import Model, is_shipped
from toolkit.validation import parity
from toolkit.validation.limits import Request, limits


def check_request(model: Model, request: Request, runtime: str, device: str) -> None:
    """Refuse a precision that cannot be had."""
    if model.kind == "module":
        request.check_runs(runtime, device)
        request.budget(model.spec)
        return
    if model.kind == "baseline":
        if request.reduces and request.precision != "auto":
            raise UnavailableError(f"{model.name} has no reduced precision.\nDrop --precision.")
        return
    request.check_exported(model.spec, model.name)
    if request.precision == "int16":
        request.check_runs(runtime, device)
    for refused in model.spec.precisions.intersection(runtimes.RUNTIMES[runtime].refuses):
        raise UnavailableError(
            f"{model.name} has {refused} layers, which {runtime} cannot load.\n"
            "Use another --runtime, or export it in another precision."
        )
    try:
        runtimes.check_computes(runtime, device, model.spec.precisions)
    except UnavailableError as error:
        note = f"{first_line(error)}, so it computes those layers of {model.name} in fp32."
        warnings.warn(note, ToolkitWarning, stacklevel=4)


def check_weights(model: Model) -> None:
    """Refuse a bad checkpoint at once. One that has loaded before is spared importing torch."""
    name = cache.key(model.fingerprint, "loads", code=("networks",))
    unknown = model.kind == "module" and model.fingerprint and not is_shipped(model)
    if unknown and cache.get(name) is None:
        cache.put(name, model.module.spec.weights_sha256.encode())


def check_probe(model: Model, run: parity.Run, runtime: str, device: str) -> None:
    """Run an engine's stored probe every time, and that of a reduced ONNX file once per machine."""
    spec = model.spec
    if spec.engine is not None:
        # Also after a verified build: the plan may now meet another GPU or driver.
        parity.check_probe(model.name, run, spec.engine.probe, spec)
    elif spec.reduction is not None and (probe := spec.reduction.probe) is not None:
        machine = runtimes.backend(runtime).check(device)
        passed = cache.key(
            model.fingerprint, probe, limits(spec), runtime, machine, code=("runtimes",)
        )
        if model.fingerprint is None or cache.get(passed) is None:
            parity.check_probe(model.name, run, probe, spec)
            cache.put(passed, b"")
