"""Prepares one model's cases, runs each in fresh processes, and sums them up."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from toolkit import runtimes
from toolkit.bench.accuracy import Accuracy
from toolkit.bench.results import Case
from toolkit.bench.worker import Job, Timing
from toolkit.budget import Request
from toolkit.errors import ToolkitError, first_line
from toolkit.export.engine import build_plan
from toolkit.export.graph import trace
from toolkit.export.programs import make_program
from toolkit.export.target import Target
from toolkit.models import Model
from toolkit.networks.contract import Contract
from toolkit.progress import Progress
from toolkit.runtimes import openvino
from toolkit.spec import HALVES, Spec


def list_cases(model: Model, requests: Sequence[Request]) -> list[Case]:
    """Plain and ours for each runtime and device, and `requests` on each device's best runtime.

    An exported file has only its own form.
    """
    cases = []
    for device in runtimes.DEVICES:
        for runtime, entry in reversed(runtimes.RUNTIMES.items()):
            if device not in entry.devices or model.kind not in entry.kinds:
                continue
            ours = _case(model, runtime, device, Request())
            if model.kind == "module":
                cases.append(plain := replace(ours, variant="plain"))
                # What OpenVINO does on such a CPU unless it is told not to.
                if runtime == "openvino" and "bf16" in openvino.precisions(device):
                    cases.append(replace(plain, precision="bf16"))
            cases.append(ours)
        working = [case.runtime for case in cases if (case.device, case.status) == (device, "ok")]
        if working and model.kind == "module":
            cases += [_case(model, working[-1], device, request) for request in requests]
    return cases


def _case(model: Model, runtime: str, device: str, request: Request) -> Case:
    case = Case(
        runtime=runtime,
        device=device,
        variant="ours",
        precision=request.precision or model.spec.precision,
        max_error=request.budget(model.spec).rms if request.reduces else None,
    )
    try:
        runtimes.backend(runtime).check(device)
        request.check_runs(runtime, device)
        runtimes.check_computes(runtime, device, model.spec.precisions)
    except ToolkitError as error:
        return replace(case, status="not run", reason=str(error).splitlines()[0])
    return case


class Runner:
    """Runs cases of `model` in `folder`. `template` holds what all their jobs share."""

    def __init__(
        self, model: Model, template: Job, accuracy: Accuracy, folder: Path, progress: Progress
    ) -> None:
        self.model, self.template, self.accuracy = model, template, accuracy
        self.folder, self.progress = folder, progress
        np.save(folder / "input.npy", accuracy.inputs)
        self.programs: dict[object, tuple[str, Spec]] = {}

    def run(self, cases: list[Case], processes: int) -> list[Case]:
        results = {case: case for case in cases}
        timings: dict[Case, list[Timing]] = {case: [] for case in cases if case.status == "ok"}
        # Round by round, so that a slow spell of the machine falls on every case alike.
        queue = list(timings) * processes
        for done, case in enumerate(queue):
            task = f"{self.model.name}: {case.variant} {case.precision} on {case.runtime}"
            self.progress(task, done, len(queue))
            if results[case].status == "failed":
                continue
            try:
                timings[case].append(self._time(case))
                results[case] = self._summarise(case, timings[case])
            except ToolkitError as error:
                results[case] = replace(case, status="failed", reason=first_line(error))
        return _with_speedups(list(results.values()))

    def _time(self, case: Case) -> Timing:
        program, spec = self._program(case)
        job = replace(
            self.template,
            program=program,
            spec=spec,
            runtime=case.runtime,
            device=case.device,
            plain=case.variant == "plain",
            precision=case.precision,
        )
        job_file = self.folder / "job.json"
        job_file.write_bytes(msgspec.json.encode(job))
        command = [sys.executable, "-P", "-m", "toolkit.bench.worker", str(job_file)]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        if finished.returncode:
            last_words = finished.stderr.strip().rpartition("\n")[2]
            raise ToolkitError(last_words or f"Its process ended with {finished.returncode}")
        return msgspec.json.decode((self.folder / "timing.json").read_bytes(), type=Timing)

    def _program(self, case: Case) -> tuple[str | None, Spec]:
        """Export here, so that the timed process holds only what running needs."""
        model, shape = self.model, self.template.shape
        if case.runtime == "torch" or model.kind != "module":
            return None, model.spec
        request = Request(case.precision, case.max_error) if case.max_error else Request()
        is_plan = case.runtime == "tensorrt"
        key = (case.variant, case.device, is_plan, request)
        if key not in self.programs:
            if case.variant == "ours":
                target = Target.at(shape, case.runtime, case.device)
                program, spec = make_program(model, shape, target, request, self.progress)
            else:
                spec = replace(model.spec, batch=shape[0], size=shape[2:])
                program = trace(Contract(model.module.network, spec).eval()).SerializeToString()
                program = build_plan(program, spec) if is_plan else program
            path = self.folder / f"program-{len(self.programs)}"
            path.write_bytes(program)
            self.programs[key] = str(path), spec
        return self.programs[key]

    def _summarise(self, case: Case, timings: list[Timing]) -> Case:
        latencies = [latency for timing in timings for latency in timing.latencies_ms]
        median, p95 = np.percentile(latencies, [50, 95]).tolist()
        peak = max((timing.peak_mib for timing in timings if timing.peak_mib), default=None)
        _, spec = self._program(case)
        reduction = spec.reduction and replace(spec.reduction, probe=None)
        case = replace(case, median_ms=median, p95_ms=p95, peak_mib=peak, reduction=reduction)
        return self.accuracy.judge(case, spec, np.load(self.folder / "output.npy"))


def _with_speedups(cases: list[Case]) -> list[Case]:
    def speedup(case: Case, *precisions: str) -> float | None:
        baselines = [
            other.median_ms
            for other in cases
            if (other.variant, other.device) == ("plain", case.device)
            and other.precision in precisions
            and other.median_ms
        ]
        return min(baselines) / case.median_ms if baselines and case.median_ms else None

    return [
        replace(case, speedup=speedup(case, "fp32"), speedup_any=speedup(case, "fp32", *HALVES))
        for case in cases
    ]
