"""The `toolkit` command. Exit codes: 0 done, 1 failed or refused, 2 wrong usage."""

import importlib
import signal
import sys
import warnings
from typing import Annotated

import typer

import toolkit
from toolkit.cli.display import complain, say

# Each has a module of its name in this package.
COMMANDS = "models export verify denoise bench train simulate eval report doctor"

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for name in COMMANDS.split():
    app.command(name)(importlib.import_module(f"toolkit.cli.{name}").command)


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
