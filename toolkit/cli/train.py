from pathlib import Path
from typing import Annotated

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say
from toolkit.cli.process import tune_for_pytorch


def command(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE", help="A TOML file, or one of ours, such as comparison/redcnn."
        ),
    ],
    data: options.Data,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A new folder for the run, or an unfinished one to resume."
        ),
    ],
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help=options.SET_HELP)
    ] = None,
    device: Annotated[options.DeviceName, typer.Option(help="Where to train.")] = "cpu",
) -> None:
    """Train a network on pairs, or on clean images with simulated noise."""
    keys = options.parse_settings(changes, "--set")
    tune_for_pytorch()
    with progress_bar() as progress:
        checkpoint = toolkit.train_model(
            recipe, data, output, changes=keys, device=device, progress=progress
        )
    say(f"Wrote {checkpoint}. Give that file as MODEL to any command.")
