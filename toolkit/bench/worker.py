"""Times one case in a process of its own: `python -m toolkit.bench.worker JOB.json`."""

import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from toolkit import parity, runtimes
from toolkit.denoiser import Denoiser
from toolkit.errors import ToolkitError
from toolkit.models import Kind, Model, Range, resolve
from toolkit.spec import Shape, Spec

WARM_UP_RUNS = 2


class Job(Struct, frozen=True, kw_only=True):
    """`program` is the graph or plan to load. Without one, the model is resolved here."""

    model: str
    weights: str | None
    range: Range | None
    spec: Spec
    shape: Shape
    runs: int
    program: str | None = None
    runtime: str = "torch"
    device: str = "cpu"
    plain: bool = False
    precision: str = "fp32"


class Timing(Struct, frozen=True):
    latencies_ms: list[float]
    peak_mib: float | None


def main(job_file: Path) -> None:
    """Time the first batch of `input.npy`, beside the job, and run them all.

    Write `timing.json` and `output.npy` there.
    """
    job = msgspec.json.decode(job_file.read_bytes(), type=Job)
    inputs = np.load(job_file.with_name("input.npy"), mmap_mode="r")
    batch = np.array(inputs[0])
    run = _start(job)
    for _ in range(WARM_UP_RUNS):
        run(batch)
    with suppress(OSError):  # Linux forgets the peak so far, which loading may have set.
        Path("/proc/self/clear_refs").write_text("5")
    latencies_ms = []
    for _ in range(job.runs):
        start = time.perf_counter()
        output = run(batch)
        latencies_ms.append((time.perf_counter() - start) * 1000 / len(batch))
    timing = Timing(latencies_ms, _peak_mib())
    np.save(job_file.with_name("output.npy"), [output, *(run(np.array(x)) for x in inputs[1:])])
    job_file.with_name("timing.json").write_bytes(msgspec.json.encode(timing))


def _start(job: Job) -> parity.Run:
    if job.program is None:
        model = resolve(job.model, job.weights, job.range, allow_untrained=True)
        if not job.plain:
            return Denoiser(model, job.runtime, job.device)
        return runtimes.backend("torch").start(model.module, job.spec, job.shape, job.device).run
    program = Path(job.program).read_bytes()
    if job.plain and job.precision == "bf16":
        from toolkit.runtimes.openvino import WholeGraph

        return WholeGraph(program, job.shape, "bf16").run
    if job.plain:
        return runtimes.backend(job.runtime).start(program, job.spec, job.shape, job.device).run
    # Through Denoiser, so that its checks and copies count against us.
    kind: Kind = "engine" if job.runtime == "tensorrt" else "onnx"
    return Denoiser(Model(job.model, kind, job.spec, None, program), job.runtime, job.device)


def _peak_mib() -> float | None:
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else None


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except ToolkitError as error:
        sys.exit(str(error).splitlines()[0])
