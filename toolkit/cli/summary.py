"""Prints what a job over many series skipped and wrote."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from toolkit.cli.display import say
from toolkit.errors import IncompleteError

if TYPE_CHECKING:
    from toolkit.jobs.run import Result


def counted(done: "Result") -> str:
    """List what was left out, and return how much was written, if anything."""
    for path, reason in done.skipped.items():
        say(f"Skipped {path}: {reason}.")
    if done.complete:
        say(f"{done.complete} series in {done.output} were already complete.")
    slices = f"{done.slices} slice{'s' * (done.slices > 1)} in {done.series} series"
    return slices if done.series else ""


@contextmanager
def summarised() -> Iterator[None]:
    """A job that fails in part has still done the rest."""
    try:
        yield
    except IncompleteError as error:
        if counts := counted(error.result):
            say(f"Wrote {error.result.output}: {counts}.")
        raise
