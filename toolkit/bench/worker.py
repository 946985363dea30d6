"""Works on one case in a process of its own: `python -m toolkit.bench.worker TASK JOB.json`."""

import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from toolkit import runtimes
from toolkit.bench import device
from toolkit.bench.job import Job, Timing, prepare
from toolkit.errors import ToolkitError, silent
from toolkit.gpu.pipeline import Pipeline
from toolkit.inference.denoiser import Denoiser
from toolkit.models import Model
from toolkit.runtimes import Runtime

WARM_UP_RUNS = 2
# An idle GPU runs at a fraction of its clock.
GPU_WARM_UP_SECONDS = 0.3


def main(task: str, job_file: Path) -> None:
    """Write what `task`, "prepare" or "time", gives to `result.json` beside the job."""
    job = msgspec.json.decode(job_file.read_bytes(), type=Job)
    result = prepare(job, job.resolve(), silent) if task == "prepare" else _time(job)
    job_file.with_name("result.json").write_bytes(msgspec.json.encode(result))


def _time(job: Job) -> Timing:
    """Time the first batch of the folder's `input.npy`, and run them all into `output.npy`."""
    inputs = np.load(Path(job.folder, "input.npy"), mmap_mode="r")
    batch = np.array(inputs[0])
    memory = device.Memory() if job.device == "cuda" else None
    runner = _start(job)
    run = runner if isinstance(runner, Denoiser) else runner.run
    for _ in range(WARM_UP_RUNS):
        run(batch)
    warm = time.perf_counter() + GPU_WARM_UP_SECONDS
    while memory is not None and time.perf_counter() < warm:
        run(batch)
        memory.sample()
    with suppress(OSError):  # Linux forgets the peak so far, which loading may have set.
        Path("/proc/self/clear_refs").write_text("5")
    latencies_ms = []
    for _ in range(job.runs):
        start = time.perf_counter()
        output = run(batch)
        latencies_ms.append((time.perf_counter() - start) * 1000 / len(batch))
    timing = Timing(latencies_ms, _peak_mib())
    if memory is not None:
        assert isinstance(runner, Denoiser | Pipeline)
        device_ms = device.time_on_device(runner, batch, job.runs, memory.sample)
        timing = Timing(
            latencies_ms, timing.peak_mib, device_ms, memory.peak_mib, memory.context_mib
        )
    np.save(Path(job.folder, "output.npy"), [output, *(run(np.array(x)) for x in inputs[1:])])
    return timing


def _start(job: Job) -> Denoiser | Runtime:
    """Ours goes through Denoiser, so that its checks and copies count against us."""
    if job.program is None:
        model = job.resolve()
        if not job.plain:
            return Denoiser(model, job.runtime, job.device, request=job.request)

        from toolkit.bench import plain

        module = plain.module(model.module, model.spec, job.precision)
        return plain.start(module, job.shape, job.device, compiled=job.compiled)
    program = Path(job.program).read_bytes()
    if job.plain and job.precision == "bf16":
        from toolkit.runtimes.openvino import WholeGraph

        return WholeGraph(program, job.shape, "bf16")
    if job.plain:
        return runtimes.backend(job.runtime).start(program, job.spec, job.shape, job.device)
    kind = runtimes.RUNTIMES[job.runtime].loads
    return Denoiser(Model(job.model, kind, job.spec, None, program), job.runtime, job.device)


def _peak_mib() -> float | None:
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else None


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]))
    except ToolkitError as error:
        sys.exit(str(error).splitlines()[0])
