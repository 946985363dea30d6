"""Time, memory and error of a model on each runtime, ours beside plain."""

import datetime
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from toolkit import DEFAULT_MODEL, environment, networks
from toolkit.bench.accuracy import Accuracy
from toolkit.bench.cases import Runner, list_cases
from toolkit.bench.counting import Counts, count
from toolkit.bench.published import published_for
from toolkit.bench.results import Benchmark, ModelResult
from toolkit.bench.worker import Job
from toolkit.budget import Request, reduced_requests
from toolkit.errors import ToolkitError
from toolkit.files import PathLike, staged
from toolkit.models import Model, Range, as_list, resolve
from toolkit.networks.contract import Contract
from toolkit.progress import Progress, silent
from toolkit.spec import Size, as_size


def benchmark(
    models: PathLike | Sequence[PathLike] = DEFAULT_MODEL,
    *,
    res: int | Size | None = None,
    runs: int = 10,
    processes: int = 1,
    precision: str | Sequence[str] = (),
    max_error: float | Sequence[float] | None = None,
    data: PathLike | None = None,
    json: PathLike | None = None,
    weights: PathLike | None = None,
    range: Range | None = None,
    progress: Progress = silent,
) -> Benchmark:
    """Time each case `runs` times in each of `processes` fresh processes, after a warm-up.

    `res` defaults to an artifact's own size, or 512. `json` names a new file for the result.
    Each `precision` adds a case at each `max_error`. Errors are measured on `data`, if given.
    """
    requests = reduced_requests(precision, max_error)
    if min(runs, processes) < 1:
        raise ToolkitError("Nothing would be timed.\nSet runs and processes to at least 1.")
    with ExitStack() as stack:
        draft = None if json is None else stack.enter_context(staged(Path(json)))
        jobs = []
        for name in as_list(models):
            model = resolve(name, weights, range, allow_untrained=True)
            size = as_size(res) or model.spec.usual_shape[2:]
            model.spec.check_size(*size, model.name)
            for request in requests if model.kind != "module" else ():
                request.check_exported(model.spec, model.name)
            template = Job(
                model=str(name),
                weights=None if weights is None else str(weights),
                range=range,
                spec=model.spec,
                shape=(model.spec.batch or 1, model.spec.channels, *size),
                runs=runs,
            )
            jobs.append((model, template))
        result = Benchmark(
            date=datetime.date.today().isoformat(),
            runs=runs,
            processes=processes,
            errors_on="phantom" if data is None else "data",
            environment=environment.describe(),
            models=[
                _measure(model, template, requests, data, processes, progress)
                for model, template in jobs
            ],
        )
        if draft is not None:
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    return result


def _measure(
    model: Model,
    template: Job,
    requests: list[Request],
    data: PathLike | None,
    processes: int,
    progress: Progress,
) -> ModelResult:
    size = template.shape[2:]
    progress(f"{model.name}: running the reference", 0, None)
    accuracy = Accuracy(model, template.shape, data)
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(model, template, accuracy, Path(folder), progress)
        cases = runner.run(list_cases(model, requests), processes)
    published = published_for(model.spec, size)
    sha256 = model.spec.weights_sha256
    return ModelResult(
        model.name, sha256, size, model.spec.unit, _count(model, size), published, cases
    )


def _count(model: Model, size: Size) -> Counts | None:
    spec = model.spec
    if model.kind == "module":
        module = model.module
    elif spec.network in networks.NETWORKS:
        module = Contract(networks.build(spec.network, spec.arguments), spec)
    else:
        return None
    return count(module, (1, spec.channels, *size))
