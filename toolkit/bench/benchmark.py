"""Time, memory and error of a model on each runtime, ours beside plain."""

import datetime
import math
import os
import pickle
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from toolkit import DEFAULT_MODEL, networks, runtimes
from toolkit.api import doctor
from toolkit.bench.accuracy import Accuracy
from toolkit.bench.cases import list_cases
from toolkit.bench.catalogue import published_for
from toolkit.bench.counting import count
from toolkit.bench.job import Job
from toolkit.bench.results import Benchmark, Case, Counts, ModelResult, save
from toolkit.bench.runner import Runner
from toolkit.errors import Progress, ToolkitError, silent
from toolkit.files import PathLike, staged
from toolkit.models import Model, resolve, share_options
from toolkit.networks.contract import Contract
from toolkit.networks.loading.options import Options
from toolkit.spec import Size, as_size
from toolkit.validation.limits import reduced_requests


def benchmark(
    models: PathLike | Sequence[PathLike] = DEFAULT_MODEL,
    *,
    res: int | Size | None = None,
    runs: int = 10,
    processes: int = 1,
    device: str | None = None,
    runtime: str | None = None,
    time_limit: float | None = None,
    precision: str | Sequence[str] = (),
    max_error: float | Sequence[float] | None = None,
    data: PathLike | None = None,
    json: PathLike | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> Benchmark:
    """Time each case `runs` times in each of `processes` fresh processes, after a warm-up.

    `res` defaults to an artifact's own size, or 512. `json` names a new file for the result.
    Each `precision` adds a case at each `max_error`. Errors are measured on `data`, if given.
    `device` and `runtime` keep only their cases, and must work. Cases are stopped to keep
    `time_limit` seconds.
    """
    if time_limit is not None and not 0 < time_limit < math.inf:
        raise ToolkitError(f"A time limit of {time_limit:g} s allows nothing.\nGive more than 0.")
    deadline = None if time_limit is None else time.monotonic() + time_limit
    requests = reduced_requests(precision, max_error)
    if min(runs, processes) < 1:
        raise ToolkitError("Nothing would be timed.\nSet runs and processes to at least 1.")
    with ExitStack() as stack:
        draft = None if json is None else stack.enter_context(staged(Path(json)))
        jobs = []
        for name, own in share_options(models, options):
            if not isinstance(name, str | os.PathLike):
                raise ToolkitError(
                    "Each case runs in a fresh process, which cannot see a module in memory.\n"
                    "Give it as file.py:Class, with its weights in a file."
                )
            model = resolve(name, own, allow_untrained=True)
            size = as_size(res) or model.spec.usual_shape[2:]
            model.spec.check_size(*size, model.name)
            for request in requests if model.kind in ("onnx", "engine") else ():
                request.check_exported(model.spec, model.name)
            if device or runtime:
                runtimes.choose(model.kind, runtime, device)
            cases = list_cases(model, requests, [device] if device else runtimes.DEVICES, runtime)
            template = Job(
                model=str(name),
                options=pickle.dumps(own),
                spec=model.spec,
                shape=(model.spec.batch or 1, model.spec.channels, *size),
                runs=runs,
                folder=stack.enter_context(tempfile.TemporaryDirectory()),
            )
            jobs.append((model, template, cases))
        result = Benchmark(
            date=datetime.date.today().isoformat(),
            runs=runs,
            processes=processes,
            errors_on="phantom" if data is None else "data",
            environment=doctor.describe(),
            models=[
                _measure(model, template, cases, data, processes, deadline, progress)
                for model, template, cases in jobs
            ],
        )
        if draft is not None:
            save(result, draft)
    return result


def _measure(
    model: Model,
    template: Job,
    cases: list[Case],
    data: PathLike | None,
    processes: int,
    deadline: float | None,
    progress: Progress,
) -> ModelResult:
    size = template.shape[2:]
    progress(f"{model.name}: running the reference", 0, None)
    accuracy = Accuracy(model, template.shape, data)
    cases = Runner(model, template, accuracy, deadline, progress).run(cases, processes)
    return ModelResult(
        model=model.name,
        weights_sha256=model.spec.weights_sha256,
        size=size,
        unit=model.spec.unit,
        counts=_count(model, size),
        published=published_for(model.spec, size),
        cases=cases,
        network=model.spec.network,
    )


def _count(model: Model, size: Size) -> Counts | None:
    spec = model.spec
    if model.kind == "module":
        module = model.module
    elif spec.network in networks.NETWORKS:
        module = Contract(networks.build(spec.network, spec.arguments), spec)
    else:
        return None
    try:
        return count(module, (1, spec.channels, *size))
    except Exception:  # The user's own code may need real pixels, and raise anything without.
        return None
