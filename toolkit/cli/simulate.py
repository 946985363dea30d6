from typing import Annotated, Literal

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say
from toolkit.cli.summary import counted, summarised


def command(
    source: options.Input,
    output: options.Output,
    dose: options.Dose = None,
    kernel: Annotated[
        Literal["smooth", "sharp"] | None,
        typer.Option(help="A reference scanner's noise, in the place of each slice's own."),
    ] = None,
    pixel_mm: Annotated[
        float | None, typer.Option(help="For CT in a format that states no pixel size.")
    ] = None,
    noise: options.Noise = None,
    sigma: options.Sigma = None,
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives other noise.")] = 0,
    unit: options.Unit = None,
    rescale: options.Rescale = None,
) -> None:
    """Write CT at a lower dose, or other images with added noise."""
    if dose is None and sigma is None:
        raise typer.BadParameter("Give --dose 0.25 for CT, or --sigma 25 for other images.")
    with summarised(), progress_bar() as progress:
        done = toolkit.simulate(
            source,
            output,
            dose=dose,
            kernel=kernel,
            pixel_mm=pixel_mm,
            noise=noise,
            sigma=sigma,
            seed=seed,
            unit=unit,
            rescale=rescale,
            progress=progress,
        )
    if counts := counted(done):
        added = " and ".join(dict.fromkeys(done.models.values()))
        say(f"Wrote {done.output}: {counts}, at {added}.")
