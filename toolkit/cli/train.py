from pathlib import Path
from typing import Annotated

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say


def command(
    recipe: Annotated[Path, typer.Argument(help="A TOML recipe, such as train/ct-dfds.toml.")],
    data: options.PairData,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder for the run.")],
) -> None:
    """Train a network on paired low-dose and full-dose slices, on the CPU."""
    with progress_bar() as progress:
        checkpoint = toolkit.train_model(recipe, data, output, progress=progress)
    say(f"Wrote {checkpoint}. Give that file as MODEL to any command.")
