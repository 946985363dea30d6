"""The options that go with MODEL: what its network is, and where it runs."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from toolkit.cli import options

PANEL = "For a network or file.py:Class"


def _option(kind: Any, text: str, *names: str, **details: Any) -> Any:
    return Annotated[kind | None, options.option(PANEL, text, *names, **details)]


RUNTIME_OPTIONS = {"runtime": options.Runtime, "device": options.Device}
RUNTIME_OPTIONS |= {"precision": options.Precision, "max_error": options.MaxError}
OPTIONS = {
    "weights": _option(Path, "Its checkpoint."),
    "weights_key": _option(
        str, "Which of several sets of weights in it. By default the averaged one.", metavar="KEY"
    ),
    "range": _option(
        tuple[float, float],
        "The HU that it was trained to see as 0 and 1; 0 1 if it has no unit. A published "
        "checkpoint has its own.",
        metavar="LO HI",
    ),
    "clamp": _option(
        tuple[float, float],
        "The values that it denoises; others are kept as they are. By default its range, if that "
        "holds soft tissue.",
        metavar="LO HI",
    ),
    "layout": _option(
        str, "Whose published layout the checkpoint has. By default its keys tell.", metavar="NAME"
    ),
    "arguments": _option(
        list[str],
        "An argument of its constructor, as a Python literal or text. May be repeated.",
        "--arg",
        metavar="NAME=VALUE",
    ),
    "multiple": _option(
        int,
        "Pad sides to a multiple of this. By default the least power of 2 that it runs at.",
        min=1,
    ),
    "channels": _option(int, "The channels of its images. By default 1.", min=1),
    "predicts_noise": _option(bool, "It returns the noise, not the image.", "--predicts-noise"),
}
Command = Callable[..., None]


def with_network_options(command: Command) -> Command:
    """Put OPTIONS in the place of the command's last parameter, `**shared`."""
    return _with(command, OPTIONS)


def with_runtime_options(command: Command) -> Command:
    """The same, after the options that say where a model runs."""
    return _with(command, RUNTIME_OPTIONS | OPTIONS)


def _with(command: Command, shared: dict[str, Any]) -> Command:
    @functools.wraps(command)
    def run(*, arguments: list[str] | None, **others: Any) -> None:
        if "runtime" in shared:
            options.check_request(others["precision"], others["max_error"])
        command(arguments=options.parse_settings(arguments, "--arg"), **others)

    *own, _ = inspect.signature(command).parameters.values()
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in shared.items()
    ]
    run.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
    return run
