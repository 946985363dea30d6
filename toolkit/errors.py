"""What toolkit tells its caller: errors that are written for the user, warnings and progress."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

EXTRAS_UP_TO_3_14 = ("cpu", "gpu", "tensorrt", "tensorrt-rtx")


class ToolkitError(Exception):
    """A failure or refusal: the message names the cause and the next step."""


class VerificationError(ToolkitError):
    """An artifact does not compute what its model computes."""


class UnavailableError(ToolkitError):
    """A device or an optional package is missing on this machine."""


class NotCovered(UnavailableError):
    """A graph holds something that the native compiler has no kernel for."""


class IncompleteError(ToolkitError):
    """Some series failed. `result` says which, and what was written."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class ToolkitWarning(UserWarning):
    """The result is right, but the user should know how it came about."""


def first_line(error: BaseException) -> str:
    """Shorten a library's exception to something that fits inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:") if lines else type(error).__name__


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        too_new = extra in EXTRAS_UP_TO_3_14 and sys.version_info >= (3, 15)
        python = " with Python 3.14, the latest that it is built for" if too_new else ""
        raise UnavailableError(
            f"{module} cannot be imported ({first_line(error)}).\n"
            f'Install it from the toolkit checkout{python}: pip install ".[{extra}]"'
        ) from error


Progress = Callable[[str, int, int | None], None]
"""Called with what is being done, the steps finished, and their total if it is known."""


def silent(task: str, done: int, total: int | None) -> None:
    """The default: report nothing."""
