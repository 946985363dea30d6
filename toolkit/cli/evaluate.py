from typing import Annotated, Any

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say, table
from toolkit.cli.network import with_network_options


@with_network_options
def command(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=options.MODEL_HELP)],
    data: options.PairData,
    window: Annotated[
        tuple[float, float], typer.Option(metavar="LO HI", help="Clip to these HU before scoring.")
    ] = (-300, 300),
    runtime: options.Runtime = None,
    device: options.Device = None,
    precision: options.Precision = None,
    max_error: options.MaxError = None,
    **network: Any,
) -> None:
    """Score models against full-dose slices: PSNR, SSIM and RMSE."""
    options.check_request(precision, max_error)
    with progress_bar() as progress:
        results = toolkit.evaluate(
            models,
            data,
            window=window,
            runtime=runtime,
            device=device,
            precision=precision,
            max_error=max_error,
            progress=progress,
            **network,
        )
    rows = []
    for row in sorted(results, key=lambda row: row.patient):
        figures = f"{row.scores.psnr_db:.2f}", f"{row.scores.ssim:.4f}", f"{row.scores.rmse_hu:.2f}"
        rows.append((row.patient, row.model, str(row.slices), *figures))
    table(("Patient", "Model"), ("Slices", "PSNR dB", "SSIM", "RMSE HU"), rows)
    low, high = window
    say(f"Means over slices, clipped to [{low:g}, {high:g}] HU; the data range is {high - low:g}.")
