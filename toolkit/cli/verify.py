from pathlib import Path
from typing import Annotated, Any

import typer

import toolkit
from toolkit.cli.display import progress_bar
from toolkit.cli.network import with_network_options
from toolkit.cli.process import tune_for_pytorch
from toolkit.cli.summary import show_verification


@with_network_options
def command(
    artifact: Annotated[Path, typer.Argument(metavar="ARTIFACT", help="An .onnx or .engine file.")],
    against: Annotated[str, typer.Option(metavar="MODEL", help="The model that it should equal.")],
    data: Annotated[
        Path | None, typer.Option(help="Also verify on up to 8 of these slices.")
    ] = None,
    **shared: Any,
) -> None:
    """Compare an artifact with its model, in HU. Exits 1 if they differ."""
    from toolkit.models import resolve

    tune_for_pytorch()
    with progress_bar() as progress:
        passed = toolkit.verify(artifact, against, data=data, progress=progress, **shared)
    show_verification(passed, resolve(artifact).spec)
