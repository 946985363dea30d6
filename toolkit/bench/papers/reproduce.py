"""Runs the papers' tables. What a stopped run had finished waits in the cache."""

import datetime
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from toolkit import cache, runtimes
from toolkit.api import doctor
from toolkit.bench import catalogue
from toolkit.bench.benchmark import benchmark
from toolkit.bench.catalogue import Row, Suite
from toolkit.bench.papers.trials import Trials, with_means
from toolkit.bench.results import ModelResult, Published, Score, SuiteResult, Suites, save
from toolkit.errors import Progress, ToolkitError, silent
from toolkit.files import PathLike, staged
from toolkit.images.scan import discreet
from toolkit.validation.limits import reduced_requests


def run_suites(
    names: str | Sequence[str],
    *,
    runs: int = 10,
    processes: int = 1,
    device: str | None = None,
    runtime: str | None = None,
    precision: str | Sequence[str] = (),
    max_error: float | Sequence[float] | None = None,
    data: PathLike | None = None,
    work: PathLike = "runs",
    changes: dict[str, Any] | None = None,
    lpips: bool = False,
    json: PathLike | None = None,
    progress: Progress = silent,
) -> Suites:
    """Time the speed suites as `benchmark` does, and train and score the quality suites.

    Those read `data`, keep their runs in `work`, and apply `changes` to every recipe. After a stop,
    the same call goes on where it was.
    """
    suites, changes = catalogue.choose(names), changes or {}
    scored = [suite for suite in suites if suite.datasets]
    runtimes.choose("module", runtime, device)
    if not scored and (data is not None or changes or lpips):
        raise ToolkitError(
            "--data, --set and --lpips are for the quality suites.\nDrop them, or name one."
        )
    if reduced_requests(precision, max_error) and scored == suites:
        raise ToolkitError("The quality suites score in fp32.\nDrop --precision.")
    timing: dict[str, Any] = {"runs": runs, "processes": processes, "runtime": runtime}
    timing |= {"device": device, "precision": precision, "max_error": max_error}
    with ExitStack() as stack:
        stack.enter_context(discreet())
        draft = None if json is None else stack.enter_context(staged(Path(json)))
        trials = Trials(data, Path(work), changes, device, runtime, lpips)
        # Faults of the layout or the recipes show before hours are spent.
        plans = {suite.name: trials.plan(suite) for suite in scored}
        total = sum(len(plans.get(suite.name, suite.rows)) for suite in suites)
        here = doctor.describe()
        steps = _Steps((here, timing, lpips), total, progress)
        results = []
        for suite in suites:
            scores, timed = [], []
            for trial in plans.get(suite.name, ()):
                title = f"{suite.name}, {trial.row.label}"
                scores += steps.take(title, trial.key, partial(trials.run, trial), list[Score])
            for row in () if suite.datasets else suite.rows:
                key = row.network, row.arguments, row.res, row.range
                work_on = partial(_time, row, timing)
                found = steps.take(f"{suite.name}, {row.label}", key, work_on, ModelResult)
                timed.append(replace(found, model=row.label, published=_published(suite, row)))
            results.append(
                SuiteResult(
                    name=suite.name,
                    title=suite.title,
                    source=suite.source,
                    note=suite.note,
                    models=timed,
                    scores=with_means(suite, scores),
                )
            )
        result = Suites(
            date=datetime.date.today().isoformat(),
            runs=runs,
            processes=processes,
            changes=changes,
            resumed=steps.resumed,
            environment=here,
            suites=results,
        )
        if draft is not None:
            save(result, draft)
    if not result.failed:
        steps.forget()
    return result


class _Steps:
    """Does each piece of work once, though several tables have it or the run was stopped."""

    def __init__(self, settings: object, total: int, progress: Progress) -> None:
        self.settings, self.total, self.progress = settings, total, progress
        self.done = self.resumed = 0
        self.known: dict[str, bytes] = {}

    def take[T: (ModelResult, list[Score])](
        self, title: str, key: object, work: Callable[[Progress], T], kind: type[T]
    ) -> T:
        def report(what: str, done: int, total: int | None) -> None:
            self.progress(f"Row {self.done + 1} of {self.total} ({title}): {what}", done, total)

        name = cache.key("suite", self.settings, key, code=(".",))
        if name not in self.known and (kept := cache.get(name)) is not None:
            self.known[name] = kept
            self.resumed += 1
        if name not in self.known:
            found = work(report)
            self.known[name] = msgspec.json.encode(found)
            if _is_whole(found):
                cache.put(name, self.known[name])
        self.done += 1
        return msgspec.json.decode(self.known[name], type=kind)

    def forget(self) -> None:
        """The next run has to measure anew."""
        for name in self.known:
            cache.drop(name)


def _is_whole(found: ModelResult | list[Score]) -> bool:
    """Anything else is tried again by the next run."""
    if isinstance(found, ModelResult):
        return not found.failed
    return all(score.status == "ok" for score in found)


def _time(row: Row, timing: dict[str, Any], progress: Progress) -> ModelResult:
    assert row.network is not None
    own: dict[str, Any] = {"res": row.res, "arguments": row.arguments, "range": row.range}
    return benchmark(row.network, progress=progress, **timing, **own).models[0]


def _published(suite: Suite, row: Row) -> Published:
    return Published(arguments=row.arguments, hardware=suite.hardware, **row.published)
