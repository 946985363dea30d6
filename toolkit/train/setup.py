"""What a recipe starts from: its patients, its first weights and its teacher."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from toolkit import networks
from toolkit.datasets.discovery import find_cases
from toolkit.datasets.patients import Case
from toolkit.errors import ToolkitError
from toolkit.files import PathLike
from toolkit.inference.denoiser import load
from toolkit.models import resolve
from toolkit.networks.contract import Contract, describe
from toolkit.train.examples import Teacher
from toolkit.train.recipe import Recipe


def split(data: PathLike | Sequence[PathLike], recipe: Recipe) -> tuple[list[Case], list[Case]]:
    """The cases to train on and to validate on, which share no patient."""
    unit = "HU" if recipe.unit == "HU" else None
    cases = find_cases(data, unit, recipe.include, recipe.exclude)
    if unknown := [name for name in recipe.validation if not any(c.is_(name) for c in cases)]:
        raise ToolkitError(
            f"The data has no {', '.join(unknown)} to validate on.\n"
            "Name a patient's file or folder in `validation`."
        )
    validation = [case for case in cases if any(map(case.is_, recipe.validation))]
    training = [case for case in cases if case not in validation]
    if not training:
        raise ToolkitError("All the data is for validation.\nLeave a patient to train on.")
    check_apart(training, validation, "validation", "Name both in `validation`, or `exclude` one.")
    return training, validation


def check_apart(training: list[Case], others: list[Case], purpose: str, step: str) -> None:
    held_out = {mark: case for case in others for mark in case.marks}
    for case in training:
        for mark in case.marks & held_out.keys():
            raise ToolkitError(
                f"{case.name} is for training and {held_out[mark].name} for {purpose}, but they "
                f"are one patient.\n{step}"
            )


def starting_model(recipe: Recipe) -> Contract:
    network = networks.build(recipe.network, recipe.arguments)
    spec = describe(
        network,
        recipe.network,
        arguments=recipe.arguments,
        range=recipe.range,
        normalize=recipe.normalize,
        **({} if recipe.unit == "HU" else {"version": 2, "unit": None}),
    )
    side = recipe.patch
    if spec.size not in (None, (side, side)) or side % spec.multiple or side < spec.min_side:
        sides = f"a multiple of {spec.multiple}, at least {spec.min_side}"
        raise ToolkitError(
            f"{recipe.network} cannot train on patches of {side}.\n"
            f"Set `patch` to {spec.size[0] if spec.size else sides}."
        )
    if recipe.init is not None:
        start = resolve(recipe.init).module
        for key in ("network", "arguments", "unit", "normalize"):
            if (theirs := getattr(start.spec, key)) != getattr(spec, key):
                raise ToolkitError(
                    f"{recipe.init} has another `{key}` than the recipe.\nSet it to {theirs}."
                )
        network.load_state_dict(start.network.state_dict())
    return Contract(network, spec)


@contextmanager
def teacher(recipe: Recipe, device: str | None) -> Iterator[Teacher | None]:
    if recipe.teacher is None:
        yield None
        return
    with load(recipe.teacher, device=device) as denoise:
        if (denoise.spec.unit or "none") != recipe.unit:
            raise ToolkitError(
                f"The teacher {recipe.teacher} has another `unit` than the recipe.\n"
                "Choose one for the same kind of image."
            )
        yield denoise
