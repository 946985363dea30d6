from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say, show
from toolkit.cli.network import with_network_options
from toolkit.cli.options import option

if TYPE_CHECKING:
    from toolkit.bench.results import Results

SUITES, RESULTS = "The papers' tables", "Results"


@with_network_options
def command(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)
    ] = None,
    res: Annotated[
        str | None, typer.Option(metavar="512|HxW", help="By default 512, or an artifact's size.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs in each process.")] = 10,
    processes: Annotated[int, typer.Option(min=1, help="Fresh processes for each case.")] = 1,
    device: Annotated[
        options.DeviceName | None,
        typer.Option(help="Only this device. By default both; quality suites train on the CPU."),
    ] = None,
    runtime: Annotated[
        options.RuntimeName | None, typer.Option(help="Only this runtime. By default all.")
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
            help="Measure errors on up to 16 of these slices; .npz pairs add PSNR. For a quality "
            "suite, the folder of its datasets."
        ),
    ] = None,
    suite: Annotated[
        list[str] | None,
        option(
            SUITES,
            "In the place of MODEL. speed is waveletdfds-1, -2, -3, -5 and dwr-5; quality is "
            "waveletdfds-4, -6 and dwr-2, -3, -6. May be repeated. A stopped run resumes.",
            metavar="NAME",
        ),
    ] = None,
    changes: Annotated[
        list[str] | None, option(SUITES, options.SET_HELP, "--set", metavar="KEY=VALUE")
    ] = None,
    work: Annotated[Path, option(SUITES, "Where quality suites keep their runs.")] = Path("runs"),
    lpips: Annotated[bool, option(SUITES, options.LPIPS_HELP, "--lpips")] = False,
    json: Annotated[
        Path | None, option(RESULTS, "Also write the results and environment to this new file.")
    ] = None,
    output: Annotated[
        list[Path] | None,
        option(
            RESULTS,
            "Also write tables (.csv, .md, .tex) or a plot of time against quality (.svg, .png, "
            ".pdf) to this new file. May be repeated.",
            "--output",
            "-o",
            metavar="FILE",
        ),
    ] = None,
    compare: Annotated[
        Path | None,
        option(RESULTS, "Exit 1 on a regression beyond the noise.", metavar="OLD.json"),
    ] = None,
    source: Annotated[
        Path | None,
        option(RESULTS, "Take these results, and measure nothing.", "--from", metavar="FILE.json"),
    ] = None,
    **network: Any,
) -> None:
    """Measure time, memory and error, ours beside plain, or run the papers' tables."""
    from toolkit.bench.output import check_output
    from toolkit.bench.tables import tables_of
    from toolkit.networks.loading.options import flags, given

    size = options.parse_res(res)
    options.check_request(precision, max_error)
    of_models = {"MODEL": models, "--res": res, "--time-limit": time_limit}
    of_models[flags(given(network))] = given(network)  # type: ignore[arg-type]
    of_suites = {"--set": changes, "--lpips": lpips}
    of_both = {"--device": device, "--runtime": runtime, "--precision": precision, "--data": data}
    if source:
        _refuse(of_models | of_suites | of_both | {"--suite": suite, "--json": json}, "with --from")
    _refuse(*((of_models, "with --suite") if suite else (of_suites, "without --suite")))
    outputs = list(dict.fromkeys(output or ()))
    for path in outputs:
        check_output(path)
    old = None if compare is None else toolkit.read_results(compare)
    shared: dict[str, Any] = {"runs": runs, "processes": processes, "device": device}
    shared |= {"runtime": runtime, "precision": precision or (), "max_error": max_error or ()}
    results: Results
    with progress_bar() as progress:
        shared |= {"data": data, "json": json, "progress": progress}
        if source:
            results = toolkit.read_results(source)
        elif suite:
            keys = options.parse_settings(changes, "--set")
            results = toolkit.run_suites(suite, work=work, changes=keys, lpips=lpips, **shared)
        else:
            names = models or toolkit.DEFAULT_MODEL
            results = toolkit.benchmark(names, res=size, time_limit=time_limit, **shared, **network)
    for table in tables_of(results):
        show(table)
    for path in outputs:
        if path != json:
            toolkit.write_results(results, path)
        say(f"Wrote {path}.")
    comparison = None if old is None else toolkit.compare_results(old, results)
    if comparison is not None:
        show(comparison.table())
    if (results.failed and not source) or (comparison and comparison.regressions):
        raise typer.Exit(1)


def _refuse(values: dict[str, Any], where: str) -> None:
    if named := [name for name, value in values.items() if value]:
        raise typer.BadParameter(f"{', '.join(named)} cannot be used {where}.")
