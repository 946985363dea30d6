"""Compares two sets of results, and tells regressions from noise."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from toolkit.bench.markup import Cell, Column, Table
from toolkit.bench.results import Benchmark, Case, ModelResult, Results, Score
from toolkit.errors import ToolkitError

# Between two processes, a time differs by more than its runs within one do.
LEAST_TIME_NOISE = 0.15
# Eager PyTorch on a CPU spends a varying share of its time on fresh memory.
EAGER_TIME_NOISE = 0.6
MEMORY_NOISE, LEAST_MIB = 0.15, 48
PSNR_NOISE_DB = 0.1
REGRESSION = "regression"


@dataclass(frozen=True)
class Change:
    """`noise` is how far `new` may lie from `old` by chance, in the same `unit`."""

    subject: str
    unit: str
    old: float
    new: float | None
    noise: float | None
    verdict: str


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    notes: list[str]

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.verdict == REGRESSION]

    def table(self) -> Table:
        """Only what lies beyond the noise."""
        rows: list[dict[Column, Cell]] = [
            {Column("What"): c.subject, Column("Unit"): c.unit, Column("Verdict"): c.verdict}
            | {Column(k.title(), "{:,.2f}"): getattr(c, k) for k in ("old", "new", "noise")}
            for c in self.changes
            if c.verdict != "same"
        ]
        summary = (
            f"Of {len(self.changes)} figures, {len(self.changes) - len(rows)} are within the "
            f"noise. Regressions: {len(self.regressions)}."
        )
        return Table("Against the old results", rows, [*self.notes, summary])


def compare_results(old: Results, new: Results) -> Comparison:
    """Our time, memory and PSNR in each case that both have. Plain ones show any drift."""
    changes: list[Change] = []
    notes = []
    old_models, old_scores, models, scores = _models(old), _scores(old), _models(new), _scores(new)
    for name, model in old_models.items():
        if name in models:
            changes += _of_model(name, model, models[name])
    for name, score in old_scores.items():
        if score.here is not None and name in scores and scores[name].status != "not run":
            now = scores[name].here
            after = None if now is None else now.psnr_db
            changes.append(_change(name, "dB", score.here.psnr_db, after, PSNR_NOISE_DB, worse=-1))
    if not changes:
        raise ToolkitError(
            "The old results have no case of ours in common with the new ones.\n"
            "Compare runs of the same models or suites, at the same size."
        )
    if unmatched := (old_models.keys() | old_scores.keys()) - models.keys() - scores.keys():
        notes.append(
            f"Models or rows of the old results that were not run again: {len(unmatched)}."
        )
    if old.environment != new.environment:
        notes.append("The hardware or the libraries differ, which may explain a change.")
    if getattr(old, "changes", None) != getattr(new, "changes", None):
        notes.append("The recipes were changed in other ways, which may explain a change.")
    return Comparison(changes, notes)


def _of_model(name: str, old: ModelResult, new: ModelResult) -> Iterator[Change]:
    now = {(case.runtime, case.device, case.path): case for case in new.cases}
    pairs = [
        (case, later)
        for case in old.cases
        if case.median_ms and (later := now.get((case.runtime, case.device, case.path)))
    ]
    for before, after in (pair for pair in pairs if pair[0].variant == "ours"):
        subject = f"{name}, {before.path} on {before.runtime} {before.device}"
        assert before.median_ms is not None
        if after.median_ms is None:
            verdict = REGRESSION if after.status == "failed" else "not run"
            yield Change(f"{subject}: {after.reason}", "ms", before.median_ms, None, None, verdict)
            continue
        controls = [
            b.median_ms / a.median_ms
            for a, b in pairs
            if (a.variant, a.device) == ("plain", before.device) and a.median_ms and b.median_ms
        ]
        drift = max(statistics.median(controls or [1]), 1)
        eager = (before.runtime, before.device) == ("torch", "cpu")
        share = max(
            EAGER_TIME_NOISE if eager else LEAST_TIME_NOISE, _spread(before) + _spread(after)
        )
        for unit, field in (("ms", "median_ms"), ("device ms", "device_ms")):
            if (was := getattr(before, field)) and (is_now := getattr(after, field)):
                change = _change(subject, unit, was, is_now, share * was)
                if change.verdict == REGRESSION and is_now <= was * drift * (1 + share):
                    change = Change(subject, unit, was, is_now, share * was, "slower, as plain is")
                yield change
        for unit, field in (("MiB", "peak_mib"), ("device MiB", "device_mib")):
            if (was := getattr(before, field)) and (is_now := getattr(after, field)):
                yield _change(subject, unit, was, is_now, max(LEAST_MIB, MEMORY_NOISE * was))
        if before.psnr_db is not None and after.psnr_db is not None:
            yield _change(subject, "dB", before.psnr_db, after.psnr_db, PSNR_NOISE_DB, worse=-1)


def _change(
    subject: str, unit: str, old: float, new: float | None, noise: float, worse: int = 1
) -> Change:
    """`worse` is the sign of a change for the worse. Without `new`, it failed."""
    verdict = "same"
    if new is None or (new - old) * worse > noise:
        verdict = REGRESSION
    elif abs(new - old) > noise:
        verdict = "better"
    return Change(subject, unit, old, new, noise, verdict)


def _spread(case: Case) -> float:
    assert case.p95_ms is not None and case.median_ms is not None
    return case.p95_ms / case.median_ms - 1


def _models(results: Results) -> dict[str, ModelResult]:
    if isinstance(results, Benchmark):
        return {f"{m.model} at {m.size[0]}x{m.size[1]}": m for m in results.models}
    return {f"{suite.name}, {m.model}": m for suite in results.suites for m in suite.models}


def _scores(results: Results) -> dict[str, Score]:
    return {
        f"{suite.name}, {s.label} on {s.dataset}{f', sigma {s.sigma:g}' if s.sigma else ''}": s
        for suite in ([] if isinstance(results, Benchmark) else results.suites)
        for s in suite.scores
    }
