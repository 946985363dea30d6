"""A training run as data: the TOML files in train/."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from toolkit.errors import ToolkitError
from toolkit.files import PathLike
from toolkit.simulation.noises import Noise
from toolkit.spec import PADDING_BELOW_HU, is_range

Count = Annotated[int, Meta(gt=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Decay = Annotated[float, Meta(ge=0, lt=1)]
Dose = Annotated[float, Meta(ge=0.01, le=1)]
Sigma = Annotated[float, Meta(ge=0, le=255)]

FOLDER = Path(__file__).with_name("recipes")
HU_RANGE, HU_NORMALIZE = (PADDING_BELOW_HU, 3071), (0, 400)
UNITLESS_RANGE = (-2, 3)
MOST_BATCH_PIXELS = 2**26


class Recipe(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys are explained in docs/training.md."""

    network: str
    arguments: dict[str, Any] = {}
    init: str | None = None
    unit: Literal["HU", "none"] = "HU"
    range: tuple[float, float] = HU_RANGE
    normalize: tuple[float, float] = HU_NORMALIZE

    include: tuple[str, ...] = ()
    shares: tuple[Annotated[float, Meta(gt=0, le=1e6)], ...] = ()
    exclude: tuple[str, ...] = ()
    validation: tuple[str, ...] = ()
    crop: Count | None = None

    simulated_share: Share | None = None
    dose: tuple[Dose, Dose] = (0.1, 0.5)
    noise: Annotated[tuple[Noise, ...], Meta(min_length=1)] = ("gaussian",)
    sigma: tuple[Sigma, Sigma] = (0, 75)
    drawn_share: Share = 0.0
    smoothed_share: Share = 0.0
    zoom: tuple[Annotated[float, Meta(ge=0.25)], Annotated[float, Meta(le=4)]] = (1, 1)
    teacher: str | None = None
    teacher_share: Share = 1.0

    batch: Count = 8
    patch: Count = 64
    patches_per_slice: Count = 64
    body_share: Share = 0.85
    gain_share: Share = 0.0
    gain: tuple[float, float] = (0.5, 1.2)
    shift_share: Share = 0.0
    shift_hu: tuple[float, float] = (0, 2000)

    steps: Count
    loss: Literal["l1", "mse"] = "l1"
    ssim_weight: Annotated[float, Meta(ge=0)] = 0.05
    ssim_on: Literal["wavelet", "image"] = "wavelet"
    mean_weight: Annotated[float, Meta(ge=0)] = 0.0
    optimizer: Literal["adam", "muon"] = "adam"
    learning_rate: Annotated[float, Meta(gt=0)] = 1e-3
    betas: tuple[Decay, Decay] = (0.9, 0.99)
    weight_decay: Annotated[float, Meta(ge=0)] = 0.0
    schedule: Literal["cosine", "steps", "plateau"] = "cosine"
    milestones: tuple[Count, ...] = ()
    cut: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    patience: Count = 5
    clip: Annotated[float, Meta(ge=0)] = 1.0
    average: Decay = 0.0
    autocast: Literal["bf16", "none"] = "none"
    check_every: Count = 500
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0

    def __post_init__(self) -> None:
        for key in ("range", "normalize"):
            if not is_range(*getattr(self, key)):
                raise ValueError(f"`{key}` needs finite [LO, HI] with LO below HI")
        for key in ("dose", "sigma", "zoom", "gain", "shift_hu"):
            low, high = getattr(self, key)
            if not is_range(low, high + 1) or low > high:
                raise ValueError(f"`{key}` needs finite [LO, HI] with LO not above HI")
        if self.batch * self.patch**2 > MOST_BATCH_PIXELS:
            raise ValueError(
                f"`batch` patches of `patch` a side exceed {MOST_BATCH_PIXELS:,} pixels"
            )
        ct_only = self.drawn_share or self.smoothed_share or self.shift_share
        if self.unit == "none" and ct_only:
            raise ValueError("`drawn_share`, `smoothed_share` and `shift_share` are for CT")
        if self.shares and len(self.shares) != len(self.include):
            raise ValueError("`shares` needs one number for each entry of `include`")
        if both := set(self.validation) & set(self.exclude):
            raise ValueError(f"{', '.join(sorted(both))} is in both `validation` and `exclude`")


def read_recipe(recipe: PathLike, changes: dict[str, Any] | None = None) -> Recipe:
    """`recipe` is a file, or else the name of one of ours. `changes` replace its keys."""
    ours = {f.relative_to(FOLDER).with_suffix("").as_posix(): f for f in FOLDER.rglob("*.toml")}
    path = Path(recipe) if Path(recipe).is_file() else ours.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise ToolkitError(
            f"There is no recipe {path}.\nGive a TOML file, or one of: {', '.join(sorted(ours))}."
        )
    name = f"{recipe} with --set" if changes else recipe
    try:
        table = tomllib.loads(path.read_text("utf-8-sig")) | (changes or {})
        for key in table.keys() - set(Recipe.__struct_fields__):
            (nearest,) = difflib.get_close_matches(key, Recipe.__struct_fields__, 1, 0)
            raise ToolkitError(f"{name} has the unknown field `{key}`.\nDid you mean `{nearest}`?")
        if table.get("unit") == "none":
            table = {"range": UNITLESS_RANGE, "normalize": (0, 1), "body_share": 0} | table
        return msgspec.convert(table, Recipe)
    except UnicodeDecodeError as error:
        raise ToolkitError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise ToolkitError(
            f"{name} is not a valid recipe: {error}.\nSee docs/training.md for its keys."
        ) from error
