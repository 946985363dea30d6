"""What a user tells us about a network that does not describe itself."""

from typing import Any, TypedDict

from toolkit.files import PathLike

Range = tuple[float, float]


class Options(TypedDict, total=False):
    """The keyword arguments that go with MODEL. docs/networks.md explains them."""

    weights: PathLike | None
    weights_key: str | None
    layout: str | None
    range: Range | None
    clamp: Range | None
    arguments: dict[str, Any] | None
    multiple: int | None
    channels: int | None
    predicts_noise: bool | None


def given(options: Options) -> list[str]:
    """The names of those that are set."""
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    unset = (type(None), bool, dict)
    return [name for name, value in options.items() if not isinstance(value, unset) or value]


def flags(names: list[str]) -> str:
    """As the command line spells them."""
    spelt = ("arg" if name == "arguments" else name.replace("_", "-") for name in names)
    return " and ".join(f"--{name}" for name in spelt)
