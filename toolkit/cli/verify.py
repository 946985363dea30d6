from pathlib import Path
from typing import Annotated

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar
from toolkit.cli.evidence import show_verification


def command(
    artifact: Annotated[Path, typer.Argument(help="An .onnx or .engine file.")],
    against: Annotated[str, typer.Option(metavar="MODEL", help="The model that it should equal.")],
    data: Annotated[
        Path | None,
        typer.Option(help="Also verify on up to 8 of these slices: DICOM or .npz pairs."),
    ] = None,
    weights: options.Weights = None,
    range: options.Range = None,
) -> None:
    """Compare an artifact with its model, in HU. Exits 1 if they differ."""
    from toolkit.models import resolve

    with progress_bar() as progress:
        passed = toolkit.verify(
            artifact, against, data=data, weights=weights, range=range, progress=progress
        )
    show_verification(passed, resolve(artifact).spec)
