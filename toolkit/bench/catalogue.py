"""The papers' tables as data: the TOML files in benchmarks/suites."""

import inspect
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from toolkit import networks
from toolkit.bench.results import Published
from toolkit.errors import ToolkitError
from toolkit.networks.loading.options import Range
from toolkit.spec import USUAL_SIDE, Size, Spec

FOLDER = Path(__file__).with_name("suites")


class Dataset(Struct, frozen=True, forbid_unknown_fields=True):
    """A folder under `--data`. With a `window` it is CT, simulated at `dose` if it has no pairs."""

    name: str
    window: Range | None = None
    crop: int | None = None
    dose: float = 0.25


class Row(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `network` as it is, a `recipe` to train, or with neither the noisy input.

    `published` holds a timed row's figures, and `scores` a scored row's by dataset and sigma.
    """

    label: str
    network: str | None = None
    recipe: str | None = None
    arguments: dict[str, Any] = {}
    res: int = USUAL_SIDE
    range: Range | None = None
    published: dict[str, float] = {}
    scores: dict[str, list[tuple[float, float, float]]] = {}


class Suite(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One with `datasets` is trained and scored, and any other is timed.

    `third` is the measure after PSNR and SSIM. A `joint` suite trains one model on all datasets,
    after training it on the folders in `pretrain`.
    """

    name: str
    title: str
    source: str
    rows: list[Row]
    note: str = ""
    hardware: str = ""
    datasets: list[Dataset] = []
    sigmas: list[float] = []
    third: Literal["rmse", "lpips"] = "rmse"
    joint: bool = False
    pretrain: list[str] = []


def all_suites() -> list[Suite]:
    return [
        msgspec.convert({"name": file.stem} | tomllib.loads(file.read_text("utf-8")), Suite)
        for file in sorted(FOLDER.glob("*.toml"), key=lambda f: (f.stem.startswith("dwr"), f.stem))
    ]


def choose(names: str | Sequence[str]) -> list[Suite]:
    """Each name is a suite's, `speed` for all that are timed, or `quality` for the others."""
    suites = all_suites()
    groups = {suite.name: [suite] for suite in suites}
    groups["speed"] = [suite for suite in suites if not suite.datasets]
    groups["quality"] = [suite for suite in suites if suite.datasets]
    chosen: dict[str, Suite] = {}
    for name in [names] if isinstance(names, str) else names or [""]:
        if name not in groups:
            raise ToolkitError(f"There is no suite {name!r}.\nChoose from: {', '.join(groups)}.")
        chosen |= {suite.name: suite for suite in groups[name]}
    return list(chosen.values())


def published_for(spec: Spec, size: Size) -> Published | None:
    """All that the papers give for this very network and size. A later table is more exact."""
    figures: dict[str, Any] = {}
    for suite in choose("speed"):
        for row in suite.rows:
            if (row.network, (row.res, row.res)) != (spec.network, size):
                continue
            parameters = inspect.signature(networks.constructor(spec.network)).parameters
            defaults = {name: parameter.default for name, parameter in parameters.items()}
            if defaults | row.arguments == defaults | spec.arguments:
                figures |= row.published | {"arguments": row.arguments, "hardware": suite.hardware}
    return Published(**figures) if figures else None
