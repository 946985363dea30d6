"""How long jobs report to whoever started them."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Called with what is being done, the steps finished, and their total if it is known."""


def silent(task: str, done: int, total: int | None) -> None:
    """The default: report nothing."""
