from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say, table
from toolkit.cli.evidence import kernel_notes, layer_counts
from toolkit.cli.network import with_network_options

if TYPE_CHECKING:
    from toolkit.bench.results import Case, ModelResult

_ERRORS = [("RMS\n{}", "error_rms_hu", "{:.2g}"), ("Max\n{}", "error_max_hu", "{:.2g}")]
# For each device: heading, field and format.
COLUMNS = {
    "cpu": [
        ("Median\nms", "median_ms", "{:.1f}"),
        ("p95\nms", "p95_ms", "{:.1f}"),
        ("Peak\nMiB", "peak_mib", "{:.0f}"),
        *_ERRORS,
        ("Over\nfp32", "speedup", "{:.2f}x"),
        ("Over\nany", "speedup_any", "{:.2f}x"),
    ],
    "cuda": [
        ("Device\nms", "device_ms", "{:.3f}"),
        ("Over\nany", "device_speedup", "{:.2f}x"),
        ("Host\nms", "median_ms", "{:.2f}"),
        ("Over\nany", "speedup_any", "{:.2f}x"),
        ("Device\nMiB", "device_mib", "{:.0f}"),
        *_ERRORS,
    ],
}


@with_network_options
def command(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help=options.MODEL_HELP)
    ] = None,
    res: Annotated[
        str | None, typer.Option(metavar="512|HxW", help="By default 512, or an artifact's size.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs in each process.")] = 10,
    processes: Annotated[int, typer.Option(min=1, help="Fresh processes for each case.")] = 1,
    device: Annotated[
        Literal["cpu", "cuda"] | None, typer.Option(help="Only this device. By default both.")
    ] = None,
    time_limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="SECONDS", help="Stop cases that would not end within this."),
    ] = None,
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
    **network: Any,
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
            device=device,
            time_limit=time_limit,
            precision=precision or (),
            max_error=max_error or (),
            data=data,
            json=json,
            progress=progress,
            **network,
        )
    for model in result.models:
        _show(model)
    working = [f"{c.name.split()[0]} {c.detail}" for c in result.environment.checks if c.ok]
    say(f"Here: {result.environment.threads} cores; {'; '.join(working)}.")
    say(
        f"Times are per image, host to host, over {runs * processes} runs, and memory is the "
        "process's on the host, except under Device. Error is against PyTorch, on "
        f"{'the worst slice' if data else 'a phantom'}. Speed-up is over the fastest plain path in "
        "fp32, or in any precision."
    )
    if any(case.status == "failed" for model in result.models for case in model.cases):
        raise typer.Exit(1)


def _show(model: "ModelResult") -> None:
    say(f"{model.model} at {model.size[0]}x{model.size[1]}")
    if (counts := model.counts) is not None:
        say(
            f"  {counts.parameters:,} parameters, {counts.macs / 1e9:.2f} GMACs, "
            f"{counts.flops / 1e9:.2f} GFLOPs"
        )
    if counts is not None and model.network == "waveletdfds":
        say(
            f"  Counted as in the paper: {counts.paper_parameters:,} parameters, "
            f'{counts.paper_flops / 1e9:.2f} G "FLOPs"'
        )
    if (paper := model.published) is not None:
        say(
            f'  Published: {paper.parameters_m:.2f} M parameters, {paper.flops_g:.2f} G "FLOPs", '
            f"{paper.latency_ms:g} ms and {paper.memory_mb:g} MB on {paper.hardware}"
        )
    timed = [case for case in model.cases if case.status == "ok"]
    for device, columns in COLUMNS.items():
        if rows := [_row(case, columns) for case in timed if case.device == device]:
            headings = [heading.format(model.unit or "") for heading, _, _ in columns]
            table(("Runtime" if device == "cpu" else "On cuda", "Path"), headings, rows)
    if contexts := [case.context_mib for case in timed if case.context_mib is not None]:
        say(f"The CUDA context takes up to {max(contexts):.0f} MiB more.")
    for case in timed:
        if case.reduction is not None:
            loss = "" if case.psnr_loss_db is None else f", PSNR lost {case.psnr_loss_db:.3f} dB"
            bias = "" if case.error_bias_hu is None else f"; bias {case.error_bias_hu:+.2g}"
            say(f"{case.path} on {case.runtime}: {layer_counts(case.reduction)}{bias}{loss}.")
            for note in kernel_notes(case.reduction):
                say(f"  {note}")
    absent = [case for case in model.cases if case.status != "ok"]
    for line in dict.fromkeys(map(_why_absent, absent)):
        say(line)
    say("")


def _row(case: "Case", columns: list[tuple[str, str, str]]) -> list[str]:
    figures = ((getattr(case, field), form) for _, field, form in columns)
    cells = ["-" if value is None else form.format(value) for value, form in figures]
    return [case.runtime, case.path, *cells]


def _why_absent(case: "Case") -> str:
    which = f", {case.path}" if case.status == "failed" or case.max_error else ""
    return f"{case.runtime} {case.device}{which}: {case.status}. {case.reason}"
