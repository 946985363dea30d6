"""Trains and scores the rows of a quality suite."""

import functools
import hashlib
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from toolkit.api.evaluate import evaluate
from toolkit.bench.catalogue import Dataset, Row, Suite
from toolkit.bench.results import ALL, Figures, Score
from toolkit.datasets.discovery import find_cases
from toolkit.datasets.patients import Case, fingerprint
from toolkit.errors import Progress, ToolkitError, UnavailableError, first_line
from toolkit.files import PathLike
from toolkit.models import resolve
from toolkit.networks.loading import checkpoint
from toolkit.quality.perceptual import Lpips
from toolkit.train import run, setup
from toolkit.train.loop import train_model
from toolkit.train.recipe import Recipe, read_recipe

LAYOUT = "See docs/suites.md for the layout."


@dataclass(frozen=True)
class Stage:
    recipe: Recipe
    folder: Path


@dataclass(frozen=True)
class Trial:
    """A row on one dataset: its runs in order, and its test cases, if the data has that dataset."""

    suite: Suite
    row: Row
    dataset: Dataset
    stages: Sequence[Stage] = ()
    test: Sequence[Case] = ()
    test_sha256: str = ""

    @property
    def key(self) -> object:
        return self.suite.sigmas, self.row, self.dataset, self.stages, self.test_sha256


class Trials:
    """`data` holds DATASET/train, DATASET/test and perhaps DATASET/validation."""

    def __init__(
        self,
        data: PathLike | None,
        work: Path,
        changes: dict[str, Any],
        device: str | None,
        runtime: str | None,
        lpips: bool,
    ) -> None:
        self.data = None if data is None else Path(data)
        self.work, self.changes, self.device = work, changes, device
        self.runtime, self.lpips = runtime, lpips
        if lpips:
            Lpips()  # It may be missing, which must not show only after training.
        self._found: dict[tuple[str, str | None], list[Case]] = {}
        # It reads a slice of every case, and many rows share their cases.
        self._digest = functools.cache(fingerprint)

    def plan(self, suite: Suite) -> list[Trial]:
        """All but the noisy input, which is scored along with each."""
        present = [each for each in suite.datasets if self._has(f"{each.name}/test")]
        if not present:
            first = suite.datasets[0].name
            folders = ", ".join(each.name for each in suite.datasets)
            raise ToolkitError(
                f"{suite.name} needs --data: a folder that holds {first}/train and "
                f"{first}/test. Its datasets are: {folders}.\n{LAYOUT}"
            )
        rows, trials = [row for row in suite.rows if row.network or row.recipe], []
        for dataset in suite.datasets:
            if dataset not in present:
                trials += [Trial(suite, row, dataset) for row in rows]
                continue
            test = self._cases(f"{dataset.name}/test", dataset.window is not None)
            if len({case.paired for case in test}) > 1:
                raise ToolkitError(
                    f"{dataset.name}/test mixes pairs with scans that have no partner.\n"
                    "Give one kind, so that the scores mean one thing."
                )
            names = [each.name for each in (present if suite.joint else [dataset])]
            for row in rows:
                stages = self._stages(suite, row, dataset, names, test) if row.recipe else []
                trials.append(Trial(suite, row, dataset, stages, test, self._digest(tuple(test))))
        return trials

    def train(self, trial: Trial, progress: Progress) -> Path | None:
        """A run that has ended is not repeated."""
        model = None
        for stage in trial.stages:
            assert self.data is not None
            earlier, model = model, stage.folder / run.CHECKPOINT
            if model.is_file():
                continue
            recipe = stage.recipe
            if earlier is not None:
                recipe = replace(recipe, init=str(_rescaled(earlier, stage)))
            train_model(recipe, self.data, stage.folder, device=self.device, progress=progress)
        return model

    def run(self, trial: Trial, progress: Progress) -> list[Score]:
        """The input's score and the row's, at each sigma."""
        blank = Score(label=trial.row.label, dataset=trial.dataset.name)
        if not trial.test:
            reason = f"The data has no {trial.dataset.name}/test"
            return [replace(blank, status="not run", reason=reason)]
        try:
            model = self.train(trial, progress) or str(trial.row.network)
            sigmas: Sequence[float | None] = trial.suite.sigmas or [None]
            return [each for s in sigmas for each in self._score(trial, model, s, progress)]
        except ToolkitError as error:
            absent = isinstance(error, UnavailableError) and trial.row.network is not None
            reason = first_line(error).replace(str(self.data), "DATA")
            return [replace(blank, status="not run" if absent else "failed", reason=reason)]

    def _score(
        self, trial: Trial, model: PathLike, sigma: float | None, progress: Progress
    ) -> list[Score]:
        assert self.data is not None
        dataset, trained = trial.dataset, bool(trial.stages)
        dose = dataset.dose if dataset.window and not trial.test[0].paired else None
        rows = evaluate(
            model,
            self.data / dataset.name / "test",
            window=dataset.window,
            crop=dataset.crop,
            dose=dose,
            sigma=sigma,
            lpips=self.lpips,
            runtime=self.runtime if trained else None,
            device=self.device if trained else None,
            progress=progress,
        )
        for row in (row for row in rows if row.scores.psnr_db == math.inf):
            raise ToolkitError(
                f"A slice of {row.patient} has an infinite PSNR: remove those that show nothing "
                "inside the window"
            )
        scores = []
        labels, half = (trial.suite.rows[0].label, trial.row.label), len(rows) // 2
        for label, own in zip(labels, (rows[:half], rows[half:]), strict=True):
            slices, width = [each.slices for each in own], own[0].window[1] - own[0].window[0]
            figures = [
                Figures(e.scores.psnr_db, e.scores.ssim, e.scores.rmse_hu / width, e.lpips)
                for e in own
            ]
            times = [each.latency_ms for each in own if each.latency_ms is not None]
            scores.append(
                Score(
                    label=label,
                    dataset=dataset.name,
                    sigma=sigma,
                    slices=sum(slices),
                    simulated_dose=dose,
                    here=_mean(figures, slices),
                    latency_ms=statistics.median(times) if times else None,
                )
            )
        return scores

    def _stages(
        self, suite: Suite, row: Row, dataset: Dataset, names: list[str], test: list[Case]
    ) -> list[Stage]:
        own: dict[str, Any] = {}
        if dataset.window is not None:
            own = {"unit": "HU", "range": dataset.window, "normalize": dataset.window}
            own |= {"crop": dataset.crop, "dose": (dataset.dose,) * 2, "body_share": 0}
        before = [name for name in suite.pretrain if self._has(f"{name}/train")]
        if suite.pretrain and not before:
            raise ToolkitError(
                f"{suite.name} fine-tunes a model of Gaussian noise, so it also needs train inside "
                f"one or more of {', '.join(suite.pretrain)}.\n{LAYOUT}"
            )
        stages = [self._stage(row, before, {}, test, "")] if before else []
        start = stages[0].folder.name if stages else ""
        return [*stages, self._stage(row, names, own, test, start)]

    def _stage(
        self, row: Row, names: list[str], own: dict[str, Any], test: list[Case], start: str
    ) -> Stage:
        validation = [f"{name}/validation" for name in names if self._has(f"{name}/validation")]
        places = [f"{name}/train" for name in names] + validation
        keys = own | {"include": places, "validation": validation} | self.changes
        recipe = read_recipe(str(row.recipe), keys)
        recipe = replace(recipe, arguments=recipe.arguments | row.arguments)
        setup.starting_model(recipe)
        cases = [case for place in places for case in self._cases(place, recipe.unit == "HU")]
        setup.check_apart(cases, test, "the test", "Keep each patient on one side.")
        digest = hashlib.sha256(msgspec.json.encode([recipe, self._digest(tuple(cases)), start]))
        return Stage(recipe, self.work / f"{recipe.network}-{digest.hexdigest()[:12]}")

    def _has(self, place: str) -> bool:
        return self.data is not None and (self.data / place).is_dir()

    def _cases(self, place: str, in_hu: bool) -> list[Case]:
        assert self.data is not None
        key = place, "HU" if in_hu else None
        if key not in self._found:
            self._found[key] = find_cases(self.data, key[1], [place])
        return self._found[key]


def with_means(suite: Suite, scores: list[Score]) -> list[Score]:
    """In the table's order with the published figures, and the means that the paper takes."""
    found = {(score.dataset, score.sigma, score.label): score for score in scores}
    names = [dataset.name for dataset in suite.datasets]
    sigmas: Sequence[float | None] = suite.sigmas or [None]
    table = {}
    for name in names:
        for i, sigma in enumerate(sigmas):
            for row in suite.rows:
                score = found.get((name, sigma, row.label)) or found.get((name, None, row.label))
                score = score or Score(label=row.label, dataset=name, status="not run")
                published = None
                if name in row.scores:
                    psnr_db, ssim, third = row.scores[name][i]
                    published = Figures(psnr_db, ssim, **{suite.third: third})
                table[name, sigma, row.label] = replace(score, sigma=sigma, published=published)
        for row in suite.rows if suite.sigmas else ():
            parts = [table[name, sigma, row.label] for sigma in sigmas]
            table[name, None, row.label] = replace(_combined(parts), sigma=None)
    for _, sigma, label in [key for key in table if key[0] == names[0]] if suite.joint else ():
        parts = [table[name, sigma, label] for name in names]
        slices = sum(part.slices for part in parts)
        table[ALL, sigma, label] = replace(_combined(parts), dataset=ALL, slices=slices)
    return list(table.values())


def _combined(parts: list[Score]) -> Score:
    """Each part counts once. Without all of them there is no mean."""
    here, published = _mean([p.here for p in parts]), _mean([p.published for p in parts])
    times = [part.latency_ms for part in parts if part.latency_ms is not None]
    return replace(
        next((part for part in parts if part.here is None), parts[0]),
        here=here,
        published=published,
        latency_ms=statistics.median(times) if here and times else None,
    )


def _mean(figures: Sequence[Figures | None], weights: list[int] | None = None) -> Figures | None:
    known = [msgspec.structs.astuple(each) for each in figures if each is not None]
    if len(known) < len(figures):
        return None
    columns = zip(*known, strict=True)
    means: list[Any] = [None if None in c else statistics.fmean(c, weights) for c in columns]
    return Figures(*means)


def _rescaled(model: Path, stage: Stage) -> Path:
    """The same weights, declared to see the stage's window as 0 to 1."""
    network = resolve(model).module.network
    spec = setup.starting_model(stage.recipe).spec
    path = stage.folder.with_name(f"{stage.folder.name}-start.safetensors")
    checkpoint.save(network, spec, path)
    return path
