from pathlib import Path
from typing import Annotated, Literal

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say


def command(
    recipe: Annotated[Path, typer.Argument(help="A TOML recipe, such as train/ct-dfds.toml.")],
    data: options.Data,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A new folder for the run, or an unfinished one to resume."
        ),
    ],
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="Where to train.")] = "cpu",
) -> None:
    """Train a network on pairs, or on clean images with simulated noise."""
    with progress_bar() as progress:
        checkpoint = toolkit.train_model(recipe, data, output, device=device, progress=progress)
    say(f"Wrote {checkpoint}. Give that file as MODEL to any command.")
