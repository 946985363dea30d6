"""Outputs that appear whole or not at all, and never replace what is already there."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from toolkit.errors import ToolkitError

PathLike = str | os.PathLike[str]
STAGING_PREFIX = ".toolkit-partial-"
LOCK = ".toolkit-lock"
# An Analyze volume is a header, its voxels, and in SPM its orientation.
COMPANIONS = (".hdr", ".img", ".mat")


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise ToolkitError(f"{path} already exists.\nChoose another output, or remove it first.")


def is_writable(folder: Path) -> bool:
    """Whether it takes new files, or could be made."""
    nearest = _nearest_existing(folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def refuse_inside(path: Path, source: Path) -> None:
    if source.is_dir() and path.resolve().is_relative_to(source.resolve()):
        raise ToolkitError(f"{path} lies inside the input.\nChoose a place outside {source}.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at; it becomes `path` if the block succeeds."""
    refuse_existing(path)
    # A failure then leaves no new parents behind either.
    base = _nearest_existing(path.parent)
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
        others = [other for other in companions(draft) if other != draft]
        for name in (path.name, *(other.name for other in others)):
            refuse_existing(path.with_name(name))
        for other in others:
            other.replace(path.with_name(other.name))
        if draft.is_file():
            # Claims the name, so that of two racing runs one fails. Renaming a folder onto one
            # that has content fails by itself.
            path.touch(exist_ok=False)
        draft.replace(path)


@contextmanager
def owned_folder(folder: Path, marks: Sequence[str], *, scratch: Sequence[str]) -> Iterator[None]:
    """Work as the only writer in a new folder, or in one of ours, which holds one of `marks`.

    If it holds none in the end, what `scratch` names is removed. So is the folder, unless someone
    has put more into it.
    """

    def marked(*others: str) -> bool:
        return any((folder / name).exists() for name in (*marks, *others))

    if not marked(LOCK):
        refuse_existing(folder)
    new_parents = [parent for parent in folder.parents if not os.path.lexists(parent)]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK, timeout=0).acquire()
    except Timeout as error:
        raise ToolkitError(
            f"Another run is writing there, and holds {folder / LOCK}.\n"
            "Wait for it, or choose another output."
        ) from error
    with held:
        try:
            yield
        finally:
            (folder / LOCK).unlink(missing_ok=True)
            if not marked():
                with suppress(OSError):
                    for entry in (folder / name for name in scratch):
                        if entry.is_dir():
                            shutil.rmtree(entry)
                        entry.unlink(missing_ok=True)
                    for empty in (folder, *new_parents):
                        empty.rmdir()


def mirror(root: Path, target: Path) -> Callable[[Path], Path]:
    """Give each file the place under `target` that it has under `root`, in a folder that exists."""

    def place(file: Path) -> Path:
        path = target.joinpath(*file.parts[len(root.parts) :])
        if len(file.parts) == len(root.parts) and file != root:
            path = _companion(target, _split(file)[1].lower())
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    return place


def companions(path: Path) -> list[Path]:
    """The files that make up one volume with `path`, header first, where a format has several."""
    if _split(path)[1].lower() not in COMPANIONS:
        return []
    return [file for ending in COMPANIONS if (file := _companion(path, ending)).is_file()]


def _companion(path: Path, ending: str) -> Path:
    stem, own, zipped = _split(path)
    ending = ending.upper() if own.isupper() else ending
    return path.with_name(stem + ending + ("" if ending.lower() == ".mat" else zipped))


def _split(path: Path) -> tuple[str, str, str]:
    """Its stem, its ending, and any .gz after that."""
    zipped = path.suffix if path.suffix.lower() == ".gz" else ""
    inner = Path(path.name.removesuffix(zipped))
    return inner.stem, inner.suffix, zipped


def _nearest_existing(folder: Path) -> Path:
    folder = folder.absolute()
    return next(place for place in (folder, *folder.parents) if place.exists())
