"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

MODEL_HELP = (
    "A shipped model, a .safetensors, .onnx or .engine file, or a network or file.py:Class with "
    "--weights."
)

Weights = Annotated[
    Path | None, typer.Option(help="Weights for a network's name or for file.py:Class.")
]
Range = Annotated[
    tuple[float, float] | None,
    typer.Option(metavar="LO HI", help="The HU that those weights were trained to see as 0 and 1."),
]
Runtime = Annotated[
    Literal["openvino", "onnxruntime", "torch", "tensorrt"] | None,
    typer.Option(help="By default, the fastest that is installed for the device."),
]
Device = Annotated[
    Literal["cpu", "cuda"] | None, typer.Option(help="By default cpu, or cuda for an engine.")
]
Precision = Annotated[Literal["fp32"], typer.Option(help="The arithmetic.")]
VerifyData = Annotated[
    Path | None, typer.Option(help="Also verify on up to 8 of these slices: DICOM or .npz pairs.")
]
PairData = Annotated[Path, typer.Option(help="An .npz file of pairs, or a folder of them.")]


def parse_res(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,9})(?:\s*[x\u00d7]\s*(\d{1,9}))?", text.strip().lower())
    if found is None:
        raise typer.BadParameter(f"{text!r} is not like 512 or 512x384.", param_hint="--res")
    return int(found[1]), int(found[2] or found[1])
