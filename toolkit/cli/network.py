"""The options that describe a network, which every command with a MODEL has."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from toolkit.cli.options import option, parse_settings


def _option(kind: Any, text: str, *names: str, **details: Any) -> Any:
    return Annotated[kind | None, option("For a network or file.py:Class", text, *names, **details)]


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


def with_network_options(command: Callable[..., None]) -> Callable[..., None]:
    """Put OPTIONS in the place of the command's last parameter, `**network`."""

    @functools.wraps(command)
    def run(*, arguments: list[str] | None, **others: Any) -> None:
        command(arguments=parse_settings(arguments, "--arg"), **others)

    *own, _ = inspect.signature(command).parameters.values()
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in OPTIONS.items()
    ]
    run.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
    return run
