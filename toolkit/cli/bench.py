from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say, table
from toolkit.cli.evidence import layer_counts

if TYPE_CHECKING:
    from toolkit.bench.results import Case, ModelResult


def command(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help=options.MODEL_HELP)
    ] = None,
    res: Annotated[
        str | None, typer.Option(metavar="512|HxW", help="By default 512, or an artifact's size.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs in each process.")] = 10,
    processes: Annotated[int, typer.Option(min=1, help="Fresh processes for each case.")] = 1,
    precision: Annotated[
        list[str] | None,
        typer.Option(metavar="fp16|bf16|int8|auto", help="Add this case. May be repeated."),
    ] = None,
    max_error: Annotated[
        list[float] | None,
        typer.Option(metavar="HU", help=f"{options.MAX_ERROR_HELP} May be repeated."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            help="Measure errors on up to 16 of these slices: DICOM, or .npz pairs, "
            "which add the PSNR lost."
        ),
    ] = None,
    json: Annotated[
        Path | None, typer.Option(help="Also write the results and environment to this new file.")
    ] = None,
    weights: options.Weights = None,
    range: options.Range = None,
) -> None:
    """Measure time, memory and error on each runtime, ours beside plain."""
    size = options.parse_res(res)
    options.check_request(precision, max_error)
    with progress_bar() as progress:
        result = toolkit.benchmark(
            models or toolkit.DEFAULT_MODEL,
            res=size,
            runs=runs,
            processes=processes,
            precision=precision or (),
            max_error=max_error or (),
            data=data,
            json=json,
            weights=weights,
            range=range,
            progress=progress,
        )
    for model in result.models:
        _show(model)
    working = [f"{c.name.split()[0]} {c.detail}" for c in result.environment.checks if c.ok]
    say(f"Here: {result.environment.threads} cores; {'; '.join(working)}.")
    say(
        f"Times are per image, host to host, over {runs * processes} runs. Memory is the process's "
        f"on the host. Error is against PyTorch, on {'the worst slice' if data else 'a phantom'}. "
        "Speed-up is over the fastest plain path in fp32, and in any precision."
    )
    if any(case.status == "failed" for model in result.models for case in model.cases):
        raise typer.Exit(1)


def _show(model: "ModelResult") -> None:
    say(f"{model.model} at {model.size[0]}x{model.size[1]}")
    if (counts := model.counts) is not None:
        say(
            f"  {counts.parameters:,} parameters, {counts.macs / 1e9:.2f} GMACs, "
            f"{counts.flops / 1e9:.2f} GFLOPs\n  Counted as in the paper: "
            f'{counts.paper_parameters:,} parameters, {counts.paper_flops / 1e9:.2f} G "FLOPs"'
        )
    if (paper := model.published) is not None:
        say(
            f'  Published: {paper.parameters_m:.2f} M parameters, {paper.flops_g:.2f} G "FLOPs", '
            f"{paper.latency_ms:g} ms and {paper.memory_mb:g} MB on {paper.hardware}"
        )
    timed, unit = [case for case in model.cases if case.status == "ok"], model.unit or ""
    headings = ["Median\nms", "p95\nms", "Peak\nMiB", f"RMS\n{unit}", f"Max\n{unit}"]
    table(("Runtime", "Path"), [*headings, "Over\nfp32", "Over\nany"], map(_row, timed))
    for case in timed:
        if case.reduction is not None:
            loss = "" if case.psnr_loss_db is None else f", PSNR lost {case.psnr_loss_db:.3f} dB"
            bias = "" if case.error_bias_hu is None else f"; bias {case.error_bias_hu:+.2g}"
            say(f"{_path(case)} on {case.runtime}: {layer_counts(case.reduction)}{bias}{loss}.")
    absent = [case for case in model.cases if case.status != "ok"]
    for line in dict.fromkeys(map(_why_absent, absent)):
        say(line)
    say("")


def _row(case: "Case") -> list[str]:
    figures = (
        (case.median_ms, "{:.1f}"),
        (case.p95_ms, "{:.1f}"),
        (case.peak_mib, "{:.0f}"),
        (case.error_rms_hu, "{:.2g}"),
        (case.error_max_hu, "{:.2g}"),
        (case.speedup, "{:.2f}x"),
        (case.speedup_any, "{:.2f}x"),
    )
    cells = ["-" if value is None else form.format(value) for value, form in figures]
    return [f"{case.runtime} {case.device}".removesuffix(" cpu"), _path(case), *cells]


def _path(case: "Case") -> str:
    budget = "" if case.max_error is None else f" {case.max_error:g}"
    return f"{case.variant} {case.precision}{budget}"


def _why_absent(case: "Case") -> str:
    which = f", {_path(case)}" if case.status == "failed" or case.max_error else ""
    return f"{case.runtime} {case.device}{which}: {case.status}. {case.reason}"
