"""Makes what a runtime loads, in the precision asked for. A choice of precisions is cached."""

import hashlib
from importlib import metadata
from typing import Any

from msgspec.structs import replace

from toolkit import cache, runtimes
from toolkit.compiler.backends import Target, build
from toolkit.errors import Progress
from toolkit.kernels.triton import support
from toolkit.models import Model
from toolkit.runtimes.threads import thread_count
from toolkit.spec import Shape, Spec
from toolkit.validation.inputs import Slices
from toolkit.validation.limits import Request

MAKERS = ("torch", "onnx", "onnxscript", "pywavelets")
# The parts of this package that decide a program, and whether it passes.
CODE = (
    "compiler",
    "kernels",
    "networks",
    "runtimes",
    "validation",
    "simulation/scenes.py",
    "spec.py",
)


def make_for_shape(
    model: Model, shape: Shape, target: Target, request: Request, progress: Progress
) -> tuple[Any, Spec]:
    spec = replace(model.spec, batch=shape[0], size=shape[2:])
    return make_program(model, spec, target, request, Slices(), progress)


def make_program(
    model: Model, spec: Spec, target: Target, request: Request, slices: Slices, progress: Progress
) -> tuple[Any, Spec]:
    """Return a program with the sizes in `spec`, and its Spec.

    Native code comes verified, and the caller verifies any other program.
    """
    if target.program_kind == "native":
        from toolkit.compiler.precision.native import compile_verified

        return compile_verified(model, spec, request)
    # On a GPU, PyTorch has the kernels to try in fp32 too.
    may_fuse = (target.program_kind, target.device) == ("module", "cuda")
    if model.kind != "module" or not (request.reduces or may_fuse):
        return build(model, spec, target)
    data = [hashlib.sha256(image.tobytes()).digest() for image in slices.verify + slices.calibrate]
    name = entry_name(model, target, request, "tuned", spec.size, spec.batch, spec.max_side, data)
    if (entry := recall(name, model, target)) is not None:
        return entry

    from toolkit.compiler.precision.autotuning import Autotuner

    program, spec = Autotuner(model, spec, request, target, slices, progress).run()
    remember(name, program, spec)
    return program, spec


def entry_name(model: Model, target: Target, request: Request, *details: object) -> str | None:
    """Name what is made from `model` in the cache, unless it is the user's own code."""
    if model.fingerprint is None:
        return None
    versions = [metadata.version(package) for package in MAKERS if model.kind == "module"]
    if target.device == "cuda":
        versions.append(support.triton_version() or "")
    # Without a runtime of its own, a graph is verified on the CPU.
    runtime, device = (
        (target.runtime, target.device) if target.runtime else (runtimes.PORTABLE, None)
    )
    machine = runtimes.backend(runtime).check(device or "cpu")
    wish = (request.precision, request.budget(model.spec)) if request.reduces else None
    if target.program_kind == "native":
        # Its schedule is for so many threads, and its default is not fp32.
        details += (thread_count(), request.precision)
    return cache.key(model.fingerprint, target, wish, machine, versions, details, code=CODE)


def recall(name: str | None, model: Model, target: Target) -> tuple[Any, Spec] | None:
    entry = None if name is None else cache.get(name)
    if entry is None:
        return None
    header, _, program = entry.partition(b"\0")
    spec = Spec.from_json(header, "the cache")
    return build(model, spec, target) if target.program_kind == "module" else (program, spec)


def remember(name: str | None, program: Any, spec: Spec) -> None:
    """A module is quick to make again from its Spec, so only that is kept."""
    if name is not None:
        content = program if isinstance(program, bytes) else b""
        cache.put(name, spec.to_json().encode() + b"\0" + content)
