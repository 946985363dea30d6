"""Terminal output. Markup is off everywhere, so that names and paths stay text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box, progress
from rich.console import Console
from rich.table import Table

from toolkit.errors import Progress

if TYPE_CHECKING:
    from toolkit.bench import markup as figures

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def _printable(text: str) -> str:
    """Spell out the control characters in a name, which a terminal would obey."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def say(text: str) -> None:
    out.print(_printable(text), soft_wrap=True)


def complain(text: str) -> None:
    err.print(_printable(text), soft_wrap=True)


def table(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print columns of text, then columns of figures."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in left:
        grid.add_column(heading, overflow="fold")
    for heading in right:
        grid.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        grid.add_row(*map(_printable, row))
    out.print(grid)


def show(found: "figures.Table") -> None:
    say(found.title)
    if found.rows:
        headings, *rows = found.text()
        texts = sum(column.form is None for column in found.columns)
        # A word to a line keeps a table of many figures narrow.
        table(headings[:texts], [each.replace(" ", "\n") for each in headings[texts:]], rows)
    for note in found.notes:
        say(note)
    say("")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on a terminal; in a log, a line for each tenth of the work."""
    if not err.is_terminal:
        yield _Lines()
        return
    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[count]}"),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=err, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Starting", total=None, count="")

        def report(what: str, done: int, total: int | None) -> None:
            nonlocal task
            what = _printable(what)
            if total != bar.tasks[0].total:
                bar.remove_task(task)
                task = bar.add_task(what, total=total, count="")
            count = f"{done}/{total}" if total else ""
            bar.update(task, description=what, completed=done, count=count)

        yield report


class _Lines:
    def __init__(self) -> None:
        self._last: object = None

    def __call__(self, what: str, done: int, total: int | None) -> None:
        stage = 10 * done // total if total else what
        if stage != self._last:
            complain(f"{what}: {done}/{total}" if total else what)
        self._last = stage
