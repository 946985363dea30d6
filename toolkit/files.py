"""Outputs that appear whole or not at all, and never replace what is already there."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from toolkit.errors import ToolkitError

PathLike = str | os.PathLike[str]
STAGING_PREFIX = ".toolkit-partial-"


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise ToolkitError(f"{path} already exists.\nChoose another output, or remove it first.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at; it becomes `path` if the block succeeds."""
    refuse_existing(path)
    # The nearest folder that exists: a failure then leaves no new parents behind either.
    base = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        scratch = tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=base)
    except OSError as error:
        raise ToolkitError(
            f"Cannot write in {base}: {error.strerror}.\nChoose another output."
        ) from error
    with scratch:
        draft = Path(scratch.name, path.name)
        yield draft
        path.parent.mkdir(parents=True, exist_ok=True)
        refuse_existing(path)
        if draft.is_file():
            # Claims the name, so that of two racing runs one fails. Renaming a folder onto one
            # that has content fails by itself.
            path.touch(exist_ok=False)
        draft.replace(path)
