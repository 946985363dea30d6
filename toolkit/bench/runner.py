"""Prepares one model's cases, runs each in fresh processes, and sums them up."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from toolkit.bench.accuracy import Accuracy
from toolkit.bench.cases import with_speedups
from toolkit.bench.job import Job, Timing, prepare
from toolkit.bench.results import Case, Status
from toolkit.errors import Progress, ToolkitError, first_line
from toolkit.models import Model
from toolkit.runtimes import NATIVE, RUNTIMES
from toolkit.spec import Spec


class Runner:
    """Runs cases of `model`. `template` holds what all their jobs share, their folder included.

    With a `deadline` on the monotonic clock, no case may take more than half of the time left.
    """

    def __init__(
        self,
        model: Model,
        template: Job,
        accuracy: Accuracy,
        deadline: float | None,
        progress: Progress,
    ) -> None:
        self.model, self.template, self.accuracy = model, template, accuracy
        self.folder, self.deadline, self.progress = Path(template.folder), deadline, progress
        np.save(self.folder / "input.npy", accuracy.inputs)
        self.programs: dict[object, tuple[str | None, Spec | str]] = {}
        self.stop: float | None = None

    def run(self, cases: list[Case], processes: int) -> list[Case]:
        results = {case: case for case in cases}
        # If time runs out, it does so on the cases that are least likely to be the fastest.
        ranked = sorted(cases, key=lambda case: (case.max_error is None, case.precision == "fp32"))
        timings: dict[Case, list[Timing]] = {case: [] for case in ranked if case.status == "ok"}
        # Round by round, so that a slow spell of the machine falls on every case alike.
        queue = list(timings) * processes
        for done, case in enumerate(queue):
            self.progress(f"{self.model.name}: {case.path} on {case.runtime}", done, len(queue))
            if results[case].status != "ok":
                continue
            if self.deadline is not None:
                self.stop = (time.monotonic() + self.deadline) / 2
            try:
                if isinstance(job := self._prepared(case), str):
                    # With int16 declined, the default is fp32. With that too, nothing of ours ran.
                    alone = {c.runtime for c in cases if c.variant == "ours"} == {NATIVE}
                    status: Status = "failed" if alone and case.precision == "fp32" else "not run"
                    results[case] = replace(case, status=status, reason=job)
                    continue
                timings[case].append(self._in_process("time", job, Timing))
                results[case] = self._summarise(case, job.spec, timings[case])
            except ToolkitError as error:
                results[case] = replace(case, status="failed", reason=first_line(error))
        return with_speedups(list(results.values()))

    def _prepared(self, case: Case) -> Job | str:
        """The job, or why there is none."""
        job = replace(
            self.template,
            runtime=case.runtime,
            device=case.device,
            plain=case.variant == "plain",
            compiled=case.compiled,
            precision=case.precision,
            max_error=case.max_error,
        )
        as_given = RUNTIMES[job.runtime].loads == "module" or self.model.kind != "module"
        native = job.runtime == NATIVE
        as_given &= not native
        if as_given and (job.plain or (self.model.kind != "module" and job.device == "cpu")):
            return job
        # The CPU's runtimes share their graphs. Plain bf16 is a setting, on the fp32 graph.
        owner = job.runtime if as_given or native or job.device == "cuda" else None
        key = (owner, job.device, job.plain, job.precision == "fp16", job.request)
        if key not in self.programs:
            file = None if as_given else str(self.folder / f"program-{len(self.programs)}")
            job = replace(job, program=file)
            # A fault on a GPU spoils its whole process, and only a process can be stopped.
            if job.device == "cuda" or self.deadline is not None:
                self.programs[key] = file, self._in_process("prepare", job, Spec | str)
            else:
                self.programs[key] = file, prepare(job, self.model, self.progress)
        file, spec = self.programs[key]
        return spec if isinstance(spec, str) else replace(job, program=file, spec=spec)

    def _in_process(self, task: str, job: Job, result: Any) -> Any:
        job_file = self.folder / "job.json"
        job_file.write_bytes(msgspec.json.encode(job))
        command = [sys.executable, "-P", "-m", "toolkit.bench.worker", task, str(job_file)]
        seconds = None if self.stop is None else max(self.stop - time.monotonic(), 0)
        try:
            finished = subprocess.run(
                command,
                capture_output=True,
                text=True,
                check=False,
                timeout=seconds,
                env=_environment(),
            )
        except subprocess.TimeoutExpired as error:
            raise ToolkitError("It was stopped at its share of --time-limit") from error
        if finished.returncode:
            last_words = finished.stderr.strip().rpartition("\n")[2]
            raise ToolkitError(last_words or f"Its process ended with {finished.returncode}")
        return msgspec.json.decode((self.folder / "result.json").read_bytes(), type=result)

    def _summarise(self, case: Case, spec: Spec, timings: list[Timing]) -> Case:
        latencies = [latency for timing in timings for latency in timing.latencies_ms]
        median, p95 = np.percentile(latencies, [50, 95]).tolist()
        on_device = [latency for timing in timings for latency in timing.device_ms]
        case = replace(
            case,
            median_ms=median,
            p95_ms=p95,
            device_ms=float(np.median(on_device)) if on_device else None,
            peak_mib=_largest(timing.peak_mib for timing in timings),
            device_mib=_largest(timing.device_mib for timing in timings),
            context_mib=_largest(timing.context_mib for timing in timings),
            reduction=spec.reduction and replace(spec.reduction, probe=None),
        )
        return self.accuracy.judge(case, spec, np.load(self.folder / "output.npy"))


def _environment() -> dict[str, str]:
    """A worker must import this toolkit, which may be a checkout that is not installed."""
    root = Path(__file__).parents[2]
    if not (root / "pyproject.toml").exists():
        return dict(os.environ)
    paths = filter(None, [str(root), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def _largest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
