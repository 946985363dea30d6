"""Prepares one model's cases, runs each in fresh processes, and sums them up."""

import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from toolkit import parity, runtimes
from toolkit.bench.results import Case
from toolkit.bench.worker import Job, Timing
from toolkit.environment import check_runtime
from toolkit.errors import ToolkitError, first_line
from toolkit.export.engine import build_plan
from toolkit.export.graph import trace
from toolkit.export.programs import make_program
from toolkit.images.phantom import phantom
from toolkit.models import Model
from toolkit.networks.contract import Contract
from toolkit.progress import Progress
from toolkit.runtimes.openvino import has_bf16
from toolkit.runtimes.torch import Eager
from toolkit.spec import Spec


def list_cases(model: Model) -> list[Case]:
    """Plain and ours for each runtime and device. An exported file has no plain form."""
    cases = []
    for device in runtimes.DEVICES:
        for runtime, entry in reversed(runtimes.RUNTIMES.items()):
            if device not in entry.devices or model.kind not in entry.kinds:
                continue
            ours = Case(runtime=runtime, device=device, variant="ours")
            check = check_runtime(runtime, device)
            if not check.ok:
                ours = replace(ours, status="not run", reason=check.detail.splitlines()[0])
            if model.kind == "module":
                cases.append(plain := replace(ours, variant="plain"))
                # What OpenVINO does on such a CPU unless it is told not to.
                if runtime == "openvino" and has_bf16():
                    cases.append(replace(plain, precision="bf16"))
            cases.append(ours)
    return cases


class Runner:
    """Runs cases of `model` in `folder`. `template` holds what all their jobs share."""

    def __init__(self, model: Model, template: Job, folder: Path) -> None:
        self.model, self.template, self.folder = model, template, folder
        batch = phantom(template.shape, seed=7)
        np.save(folder / "input.npy", batch)
        self.expected = Eager(model.module).run(batch) if model.kind == "module" else None
        self.programs: dict[str, tuple[str, Spec]] = {}

    def run(self, cases: list[Case], processes: int, progress: Progress) -> list[Case]:
        results = {case: case for case in cases}
        timings: dict[Case, list[Timing]] = {case: [] for case in cases if case.status == "ok"}
        # Round by round, so that a slow spell of the machine falls on every case alike.
        queue = list(timings) * processes
        for done, case in enumerate(queue):
            progress(f"{self.model.name}: {case.variant} on {case.runtime}", done, len(queue))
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
        form = "plan" if case.runtime == "tensorrt" else "onnx"
        name = f"{case.variant}-{case.device}.{form}"
        if name not in self.programs:
            if case.variant == "ours":
                program, spec = make_program(model, shape, case.runtime, case.device)
            else:
                spec = replace(model.spec, batch=shape[0], size=shape[2:])
                program = trace(Contract(model.module.network, spec).eval()).SerializeToString()
                program = build_plan(program, spec) if form == "plan" else program
            (self.folder / name).write_bytes(program)
            self.programs[name] = str(self.folder / name), spec
        return self.programs[name]

    def _summarise(self, case: Case, timings: list[Timing]) -> Case:
        latencies = [latency for timing in timings for latency in timing.latencies_ms]
        median, p95 = np.percentile(latencies, [50, 95]).tolist()
        peak = max((timing.peak_mib for timing in timings if timing.peak_mib), default=None)
        case = replace(case, median_ms=median, p95_ms=p95, peak_mib=peak)
        if self.expected is None:
            return case
        error = parity.deviation("phantom", np.load(self.folder / "output.npy"), self.expected)
        if not np.isfinite(error.max):
            raise ToolkitError("Its output holds NaN or infinite values")
        if case.variant == "ours" and error.max > parity.FP32_TOLERANCE_HU:
            raise ToolkitError(f"Its output is {error.max:.3g} HU from PyTorch's")
        return replace(case, error_rms_hu=error.rms, error_max_hu=error.max)


def _with_speedups(cases: list[Case]) -> list[Case]:
    def speedup(case: Case) -> float | None:
        baselines = [
            other.median_ms
            for other in cases
            if (other.variant, other.precision, other.device) == ("plain", "fp32", case.device)
            and other.median_ms
        ]
        return min(baselines) / case.median_ms if baselines and case.median_ms else None

    return [replace(case, speedup=speedup(case)) for case in cases]
