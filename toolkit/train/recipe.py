"""A training run as data: the TOML files in train/."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from toolkit.errors import ToolkitError
from toolkit.spec import is_range

Count = Annotated[int, Meta(gt=0)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Recipe(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys are explained in docs/training.md."""

    network: str
    arguments: dict[str, Any] = {}
    range: tuple[float, float] = (-1024, 3071)
    normalize: tuple[float, float] = (0, 400)
    exclude: tuple[str, ...] = ()
    steps: Count
    batch: Count = 8
    patch: Count = 64
    learning_rate: Annotated[float, Meta(gt=0)] = 1e-3
    ssim_weight: Annotated[float, Meta(ge=0)] = 0.05
    body_share: Share = 0.85
    gain_share: Share = 0.0
    gain: tuple[float, float] = (0.5, 1.2)
    shift_share: Share = 0.0
    shift_hu: tuple[float, float] = (0, 2000)
    autocast: Literal["bf16", "none"] = "none"
    seed: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        for key in ("range", "normalize"):
            if not is_range(*getattr(self, key)):
                raise ValueError(f"`{key}` needs finite [LO, HI] with LO below HI")


def read_recipe(path: Path) -> Recipe:
    if not path.is_file():
        raise ToolkitError(f"There is no recipe file {path}.\nStart from train/ct-dfds.toml.")
    try:
        return msgspec.toml.decode(path.read_text("utf-8-sig"), type=Recipe)
    except UnicodeDecodeError as error:
        raise ToolkitError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from error
    except msgspec.DecodeError as error:
        raise ToolkitError(
            f"{path} is not a valid recipe: {error}.\n"
            f"Its keys can be: {', '.join(Recipe.__struct_fields__)}."
        ) from error
