"""One case of a benchmark, as its own process gets it and reports on it."""

import dataclasses
import pickle
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from toolkit.compiler.backends import Target
from toolkit.compiler.pipeline import make_for_shape
from toolkit.compiler.tensorrt.engine import build_plan
from toolkit.errors import NotCovered, Progress, VerificationError, first_line
from toolkit.inference.denoiser import Denoiser
from toolkit.models import Model, resolve
from toolkit.runtimes import NATIVE
from toolkit.spec import Shape, Spec
from toolkit.validation.limits import Request


class Job(Struct, frozen=True, kw_only=True):
    """`program` is the file of the graph or plan to load. Without one, the model itself runs.

    `options` are pickled, since a constructor may tell a tuple from a list.
    """

    model: str
    options: bytes
    spec: Spec
    shape: Shape
    runs: int
    folder: str
    program: str | None = None
    runtime: str = ""
    device: str = "cpu"
    plain: bool = False
    compiled: bool = False
    precision: str = "fp32"
    max_error: float | None = None

    @property
    def request(self) -> Request:
        stated = self.max_error or self.runtime == NATIVE
        return Request(self.precision, self.max_error) if stated else Request()

    def resolve(self) -> Model:
        model = resolve(self.model, pickle.loads(self.options), allow_untrained=True)
        # What is tuned for the user's own code may be cached for the length of one benchmark.
        return dataclasses.replace(model, fingerprint=model.fingerprint or self.folder)


class Timing(Struct, frozen=True):
    """Times are per image."""

    latencies_ms: list[float]
    peak_mib: float | None
    device_ms: list[float] = []
    device_mib: float | None = None
    context_mib: float | None = None


def prepare(job: Job, model: Model, progress: Progress) -> Spec | str:
    """Do the slow work, so that the timed process holds only what running needs.

    Return the Spec of what will run, or why native code declines, which is no failure.
    """
    try:
        return _prepare(job, model, progress)
    except (NotCovered, VerificationError) as error:
        if isinstance(error, NotCovered) or (job.precision, job.max_error) == ("int16", None):
            return first_line(error)
        raise


def _prepare(job: Job, model: Model, progress: Progress) -> Spec:
    if job.program is None:
        denoiser = Denoiser(model, job.runtime, job.device, progress, job.request)
        return denoiser.prepare(*job.shape[2:])
    target = Target.at(job.runtime, job.device)
    if job.plain:
        from toolkit.bench import plain
        from toolkit.compiler.onnx.tracing import trace

        spec = replace(model.spec, batch=job.shape[0], size=job.shape[2:])
        program = trace(plain.module(model.module, spec, job.precision)).SerializeToString()
        program = build_plan(program, spec) if target.program_kind == "engine" else program
    else:
        program, spec = make_for_shape(model, job.shape, target, job.request, progress)
    Path(job.program).write_bytes(program)
    return spec
