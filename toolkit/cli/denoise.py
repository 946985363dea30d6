from pathlib import Path
from typing import Annotated, Any

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say
from toolkit.cli.evidence import show_layout, show_reduction
from toolkit.cli.network import with_network_options


@with_network_options
def command(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A DICOM CT file or folder.")],
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A new file or folder, like INPUT.",
        ),
    ],
    model: Annotated[str, typer.Option(help=options.MODEL_HELP)] = toolkit.DEFAULT_MODEL,
    runtime: options.Runtime = None,
    device: options.Device = None,
    precision: options.Precision = None,
    max_error: options.MaxError = None,
    preview: Annotated[
        Path | None, typer.Option(help="Also write a before/after PNG of the middle slice.")
    ] = None,
    **network: Any,
) -> None:
    """Denoise DICOM CT into a new, derived series."""
    options.check_request(precision, max_error)
    with progress_bar() as progress:
        done = toolkit.denoise(
            source,
            output,
            model=model,
            runtime=runtime,
            device=device,
            precision=precision,
            max_error=max_error,
            preview=preview,
            progress=progress,
            **network,
        )
    for path, reason in done.skipped.items():
        say(f"Skipped {path}: {reason}.")
    show_layout(next(iter(done.specs.values())))
    for spec in done.specs.values():
        show_reduction(spec, layers=False)
    used = ", ".join(sorted({spec.precision for spec in done.specs.values()}))
    slices = f"{done.slices} slice{'s' if done.slices > 1 else ''} in {done.series} series"
    say(f"Wrote {done.output}: {slices}, by {model} on {done.runtime} ({done.device}, {used}).")
    if preview is not None:
        say(f"Wrote {preview}.")
