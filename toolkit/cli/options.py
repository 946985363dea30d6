"""Options that several commands share."""

import ast
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from toolkit.errors import ToolkitError
from toolkit.runtimes import RUNTIMES

MODEL_HELP = (
    "A shipped model, a .safetensors, .onnx or .engine file, bm3d, ksvd, or a network or "
    "file.py:Class with --weights."
)

SET_HELP = "Replace a key of the recipe, such as steps=500. May be repeated."
LPIPS_HELP = "Add LPIPS, which downloads AlexNet on first use."

if TYPE_CHECKING:
    RuntimeName = str
else:
    RuntimeName = Literal[*(name for name, entry in RUNTIMES.items() if entry.takes("module"))]
DeviceName = Literal["cpu", "cuda"]
Runtime = Annotated[
    RuntimeName | None,
    typer.Option(help="By default, the fastest that is installed for the device."),
]
Device = Annotated[DeviceName | None, typer.Option(help="By default cpu, or cuda for an engine.")]
PRECISION_HELP = "auto times mixes of precisions, and keeps the fastest that is within --max-error."
MAX_ERROR_HELP = (
    "For a reduced precision: the RMS error in HU, by default 1. A pixel may be 10 times as far "
    "off, and the mean a quarter. Without a unit: a share of the range, by default 0.001."
)
Precision = Annotated[
    Literal["fp32", "fp16", "bf16", "int8", "auto"] | None,
    typer.Option(
        help="By default fp32 or an exported file's own. Native code runs a model in int16 if "
        f"that is within 0.25 HU. {PRECISION_HELP}"
    ),
]
MaxError = Annotated[float | None, typer.Option(metavar="HU", help=MAX_ERROR_HELP)]
Data = Annotated[
    list[Path],
    typer.Option(
        metavar="PATH",
        help="A file or folder of pairs or of clean images. Give it twice to pair two folders: "
        "first the noisy one, then the clean one.",
    ),
]
Input = Annotated[
    Path,
    typer.Argument(
        metavar="INPUT", help="An image file, such as DICOM, NIfTI or TIFF, or a folder tree."
    ),
]
Output = Annotated[
    str,
    typer.Option(
        "--output",
        "-o",
        metavar="PATH",
        help="A new file or folder, like INPUT, or an unfinished folder to complete.",
    ),
]
Unit = Annotated[
    str | None, typer.Option(metavar="HU", help="Say that files without a unit hold CT.")
]
Rescale = Annotated[
    tuple[float, float] | None,
    typer.Option(
        metavar="SLOPE INTERCEPT", help="What turns their values into HU, such as 1 -1024."
    ),
]
Dose = Annotated[
    float | None, typer.Option(help="For CT: the share of the scan's dose, such as 0.25.")
]
Sigma = Annotated[
    float | None, typer.Option(help="For other images: the noise, where white is 255, such as 25.")
]
Noise = Annotated[
    Literal["gaussian", "speckle", "poisson", "rician"] | None,
    typer.Option(help="The kind that --sigma adds; by default gaussian."),
]


def option(panel: str, text: str, *names: str, **details: Any) -> Any:
    """One that the help lists under the heading `panel`."""
    return typer.Option(*names, help=text, rich_help_panel=panel, **details)


def parse_settings(texts: list[str] | None, flag: str) -> dict[str, Any]:
    """Each is NAME=VALUE, with a Python literal or text."""
    settings = {}
    for text in texts or ():
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not name.isidentifier():
            raise typer.BadParameter(f"{text!r} is not like name=64.", param_hint=flag)
        try:
            literal = {"true": "True", "false": "False"}.get(value.lower(), value)
            settings[name] = ast.literal_eval(literal)
        except (ValueError, SyntaxError, TypeError):
            settings[name] = value
    return settings


def check_request(precision: str | list[str] | None, max_error: float | list[float] | None) -> None:
    """Report a budget that makes no sense as wrong usage."""
    from toolkit.validation.limits import reduced_requests

    try:
        reduced_requests(precision, max_error)
    except ToolkitError as error:
        raise typer.BadParameter(str(error).replace("\n", " ")) from error


def parse_res(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,9})(?:\s*[x\u00d7]\s*(\d{1,9}))?", text.strip().lower())
    if found is None:
        raise typer.BadParameter(f"{text!r} is not like 512 or 512x384.", param_hint="--res")
    return int(found[1]), int(found[2] or found[1])
