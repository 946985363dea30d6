"""The `toolkit` command. Exit codes: 0 done, 1 failed or refused, 2 wrong usage."""

import signal
import sys
import warnings
from typing import Annotated

import typer

import toolkit
from toolkit.cli import (
    bench,
    denoise,
    doctor,
    evaluate,
    export,
    models,
    report,
    simulate,
    train,
    verify,
)
from toolkit.cli.display import complain, say

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("models")(models.command)
app.command("export")(export.command)
app.command("verify")(verify.command)
app.command("denoise")(denoise.command)
app.command("bench")(bench.command)
app.command("train")(train.command)
app.command("simulate")(simulate.command)
app.command("eval")(evaluate.command)
app.command("report")(report.command)
app.command("doctor")(doctor.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(toolkit.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Export, verify, run and benchmark medical image denoisers. Not a medical device."""


def main() -> None:
    # Unwinding removes what is half written.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain(f"Warning: {message}")
        try:
            app(prog_name="toolkit")
        except toolkit.ToolkitError as error:
            complain(f"Error: {error}")
            sys.exit(1)
        except OSError as error:
            complain(f"Error: {error}\nCheck the path, its permissions and the free space.")
            sys.exit(1)
