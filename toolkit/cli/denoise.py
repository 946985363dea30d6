from pathlib import Path
from typing import Annotated, Any

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say
from toolkit.cli.network import with_runtime_options
from toolkit.cli.summary import counted, show_layout, show_reduction, summarised


@with_runtime_options
def command(
    source: options.Input,
    output: options.Output,
    model: Annotated[
        str | None,
        typer.Option(help=f"{options.MODEL_HELP} By default ct-dfds for CT, and else general."),
    ] = None,
    unit: options.Unit = None,
    rescale: options.Rescale = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="On a CPU. By default one for each core.")
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Share the series among a Dask cluster's workers."),
    ] = None,
    preview: Annotated[
        Path | None, typer.Option(help="Also write a before/after PNG of the middle slice.")
    ] = None,
    **shared: Any,
) -> None:
    """Denoise every image series into a new one of the same format."""
    with summarised(), progress_bar() as progress:
        done = toolkit.denoise(
            source,
            output,
            model=model,
            unit=unit,
            rescale=rescale,
            scheduler=scheduler,
            threads=threads,
            preview=preview,
            progress=progress,
            **shared,
        )
    counts = counted(done)
    for spec in list(done.specs.values())[:1]:
        show_layout(spec)
    for spec in done.specs.values():
        show_reduction(spec, layers=False)
    if model is None and counts:
        say(f"Chose {', '.join(f'{name} for {kind}' for kind, name in done.models.items())}.")
    if counts:
        used = ", ".join(sorted({spec.precision for spec in done.specs.values()}))
        names = model or " and ".join(dict.fromkeys(done.models.values()))
        say(f"Wrote {done.output}: {counts}, by {names} on {done.runtime} ({done.device}, {used}).")
    if preview is not None:
        say(f"Wrote {preview}.")
