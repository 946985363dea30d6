from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say, table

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
    json: Annotated[
        Path | None, typer.Option(help="Also write the results and environment to this new file.")
    ] = None,
    weights: options.Weights = None,
    range: options.Range = None,
) -> None:
    """Measure time, memory and error on each runtime, ours beside plain."""
    size = options.parse_res(res)
    with progress_bar() as progress:
        result = toolkit.benchmark(
            models or toolkit.DEFAULT_MODEL,
            res=size,
            runs=runs,
            processes=processes,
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
        "on the host. Error is against PyTorch. Speed-up is over the fastest plain fp32 path."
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
    table(
        ("Runtime", "Path"),
        ("Median\nms", "p95\nms", "Peak\nMiB", "RMS\nHU", "Max\nHU", "Speed-\nup"),
        [_row(case) for case in model.cases if case.status == "ok"],
    )
    absent = [case for case in model.cases if case.status != "ok"]
    for line in dict.fromkeys(map(_why_absent, absent)):
        say(line)
    say("")


def _row(case: "Case") -> list[str]:
    figures = (
        (case.median_ms, "{:.1f}"),
        (case.p95_ms, "{:.1f}"),
        (case.peak_mib, "{:.0f}"),
        (case.error_rms_hu, "{:.4f}"),
        (case.error_max_hu, "{:.4f}"),
        (case.speedup, "{:.2f}x"),
    )
    cells = ["-" if value is None else form.format(value) for value, form in figures]
    return [f"{case.runtime} {case.device}", f"{case.variant} {case.precision}", *cells]


def _why_absent(case: "Case") -> str:
    which = f", {case.variant} {case.precision}" if case.status == "failed" else ""
    return f"{case.runtime} {case.device}{which}: {case.status}. {case.reason}"
