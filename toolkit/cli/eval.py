from typing import Annotated, Any

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say, table
from toolkit.cli.network import with_runtime_options


@with_runtime_options
def command(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    data: options.Data,
    window: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LO HI", help="Clip to this first: by default -300 300 HU, or 0 1."),
    ] = None,
    crop: Annotated[
        int | None, typer.Option(min=1, metavar="SIDE", help="Keep only this central square.")
    ] = None,
    dose: options.Dose = None,
    sigma: options.Sigma = None,
    noise: options.Noise = None,
    lpips: Annotated[bool, typer.Option("--lpips", help=options.LPIPS_HELP)] = False,
    **shared: Any,
) -> None:
    """Compare models on pairs, or on clean images with simulated noise."""
    with progress_bar() as progress:
        results = toolkit.evaluate(
            models,
            data,
            window=window,
            crop=crop,
            dose=dose,
            sigma=sigma,
            noise=noise,
            lpips=lpips,
            progress=progress,
            **shared,
        )
    from toolkit.api.evaluate import NO_MODEL, over_patients

    listed = sorted(results, key=lambda row: row.patient)
    if len(results) > len(models) + 1:
        listed += over_patients(results)
    in_hu = results[0].unit
    rows = []
    for row in listed:
        scores, is_input = row.scores, row.model == NO_MODEL
        cells = [row.patient, row.model, str(row.slices), f"{scores.psnr_db:.2f}"]
        cells += [f"{scores.ssim:.4f}", f"{scores.rmse_hu:.{2 if in_hu else 4}f}"]
        cells += [f"{row.lpips:.4f}"] if lpips else []
        cells += ["" if is_input else str(row.gain_db)]
        cells += ["" if is_input or row.model == models[0] else str(row.lead_db)] * (
            len(models) > 1
        )
        rows.append(cells)
    unit = " HU" * bool(in_hu)
    headings = ["Slices", "PSNR dB", "SSIM", f"RMSE{unit}", *["LPIPS"] * lpips, "Gain dB"]
    table(("Patient", "Model"), headings + ["Lead dB"] * (len(models) > 1), rows)
    low, high = results[0].window
    say(
        f"Means over slices, clipped to [{low:g}, {high:g}]{unit}; "
        f"the data range is {high - low:g}."
    )
    lead = ", and lead over the first model" * (len(models) > 1)
    say(f"Gain is over the input{lead}, with 95% intervals over slices, or for all over patients.")
