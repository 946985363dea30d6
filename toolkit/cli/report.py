from pathlib import Path
from typing import Annotated, Any

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say
from toolkit.cli.network import with_runtime_options


@with_runtime_options
def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)
    ] = toolkit.DEFAULT_MODEL,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new .html file.")] = Path(
        "report.html"
    ),
    json: Annotated[
        Path | None, typer.Option(help="Also write the figures to this new file.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="What an exported file came from, unless it is a shipped model."
        ),
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Also test on three of these slices.")] = None,
    show_data: Annotated[bool, typer.Option("--show-data", help="Show them in the page.")] = False,
    dose: Annotated[float, typer.Option(help="The phantoms' share of a full dose.")] = 0.25,
    repeats: Annotated[int, typer.Option(help="Scans of each phantom, 8 to 1000.")] = 40,
    **shared: Any,
) -> None:
    """Write one page on what a model does to noise, resolution, CT numbers and detectability."""
    with progress_bar() as progress:
        found = toolkit.report(
            model,
            output,
            json=json,
            against=against,
            data=data,
            show_data=show_data,
            dose=dose,
            repeats=repeats,
            progress=progress,
            **shared,
        )
    from toolkit.reporting.page import finding

    if found.physics is not None:
        count = f"{len(found.worse)} of {len(found.physics.measures)}"
        say(f"{found.identity.name} makes {count} measures worse{':' if found.worse else '.'}")
    for line in (*(f"  {finding(measure)}" for measure in found.worse), *found.notes):
        say(line)
    say(f"Wrote {output}{f' and {json}' if json else ''}.")
