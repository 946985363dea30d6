"""Ways to run a module or a graph on test inputs."""

import statistics
import time
from collections.abc import Sequence
from typing import cast

import numpy as np

from toolkit import runtimes
from toolkit.compiler.tensorrt.engine import build_plan
from toolkit.errors import ToolkitError
from toolkit.models import Model
from toolkit.runtimes import Batch, Program, Runtime
from toolkit.spec import HALVES, Shape, Spec
from toolkit.validation import parity

SIMULATION = "simulation"
FEWEST_ROUNDS, MOST_ROUNDS, TIMING_SECONDS = 5, 200, 2.0


def reference_of(model: Model) -> parity.Reference:
    """The original module on the CPU, or an ONNX file, which was verified against it."""
    if model.kind == "onnx":
        return parity.Reference(next(iter(cpu_runners(model.content, model.spec).values())), "onnx")

    from toolkit.networks.loading.own import duplicate
    from toolkit.runtimes.torch import Eager

    def in_float64(batch: Batch) -> Batch | None:
        try:
            return Eager(duplicate(model.module).double()).run(batch.astype(np.float64))
        except ToolkitError:  # Its code insists on float32.
            return None

    return parity.Reference(Eager(model.module).run, "pytorch", in_float64)


def cpu_runners(graph: bytes, spec: Spec) -> dict[str, parity.Run]:
    """A simulation of fp16 or bf16, then each installed runtime that has the graph's arithmetic."""
    runners = {}
    if spec.precisions.intersection(HALVES):
        from toolkit.compiler.onnx.emulation import simulated

        runners[SIMULATION] = graph_runner(simulated(graph), spec, runtimes.PORTABLE)
    for runtime in (name for name, entry in runtimes.RUNTIMES.items() if entry.loads == "onnx"):
        try:
            runtimes.choose("onnx", runtime, "cpu")
            runtimes.check_computes(runtime, "cpu", spec.precisions)
        except ToolkitError:
            continue
        runners[runtime] = graph_runner(graph, spec, runtime)
    return runners


def graph_runner(graph: bytes, spec: Spec, runtime: str, device: str = "cpu") -> parity.Run:
    """Run an ONNX graph on batches of whatever shape."""
    program = build_plan(graph, spec) if runtimes.RUNTIMES[runtime].loads == "engine" else graph
    return program_runner(program, spec, runtime, device)


def program_runner(program: Program, spec: Spec, runtime: str, device: str) -> parity.Run:
    """Run what `runtime` loads on batches of whatever shape."""
    start = runtimes.backend(runtime).start
    latest: dict[tuple[int, ...], Runtime] = {}

    def run(batch: Batch) -> Batch:
        if batch.shape not in latest:
            latest.clear()
            latest[batch.shape] = start(program, spec, cast(Shape, batch.shape), device)
        return latest[batch.shape].run(batch)

    return run


def median_times(
    runs: Sequence[parity.Run], batch: Batch, fewest: int = FEWEST_ROUNDS
) -> list[float]:
    """Milliseconds per image. The runs take turns, so a slow spell falls on all alike."""
    begun = time.perf_counter()
    times: list[list[float]] = [[] for _ in runs]
    for rounds in range(MOST_ROUNDS):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run(batch)
            taken.append(time.perf_counter() - start)
        if rounds >= fewest and time.perf_counter() - begun > TIMING_SECONDS:
            break
    # The first round may have loaded the graph.
    return [statistics.median(taken[1:]) * 1000 / len(batch) for taken in times]
