"""The hidden folder beside an output: its lock, its drafts, and a receipt for each series in it.

A receipt is named by a hash of the series' files, and holds hashes alone.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.files import LOCK, owned_folder, refuse_existing
from toolkit.images.scan import scan
from toolkit.images.stack import Stack

RECEIPTS, READY = "receipts-1", "ready"
VERSION = 2
# Of the largest value: 0.1 HU beside bone.
FLOAT_ROUNDING = 1e-4


class Ledger:
    def __init__(self, root: Path, output: Path, folder: Path) -> None:
        self.root, self.output, self.folder = root, output, folder
        self._planned: dict[Stack, str] = {}

    def has(self, stack: Stack, identity: str) -> bool:
        """Whether the output holds this very result. Anything else in its place is an error.

        A receipt of format 1 proves too little, so its series is made again and compared.
        """
        self._planned[stack] = _states(stack, identity)
        targets = self._under(self.output, stack)
        if not any(map(os.path.lexists, targets)):
            return False
        if all(map(Path.is_file, targets)) and (path := self._receipt(stack)).is_file():
            text = path.read_text("ascii")
            sizes = _hash([target.stat().st_size for target in targets])
            if text == f"{self._planned[stack]} {sizes}":
                return False
            if text == _receipt_text(identity, stack.files, targets):
                return True
        raise self._occupied(stack)

    def publish(self, stack: Stack, identity: str, draft: Path) -> bool:
        """Move the draft into the output and return True, unless that already holds the same.

        Once the draft is called ready, this run or the next moves all of it.
        """
        if _states(stack, identity) != self._planned[stack]:
            raise ToolkitError(
                f"The series of {stack.files[0]} changed while it was being read.\n"
                "Wait until it has been copied, then run the same command again."
            )
        path, targets = self._receipt(stack), self._under(self.output, stack)
        drafted = self._under(draft, stack)
        if any(map(os.path.lexists, targets)):
            if not all(map(_same_pixels, drafted, targets)):
                raise self._occupied(stack)
            path.write_text(_receipt_text(identity, stack.files, targets), "ascii")
            return False
        path.parent.mkdir(exist_ok=True)
        path.write_text(_receipt_text(identity, stack.files, drafted), "ascii")
        try:
            draft.rename(self.folder / READY)
            self.finish()
        finally:
            self.finish()  # After Ctrl-C too.
        return True

    def finish(self) -> None:
        if (ready := self.folder / READY).exists():
            _merge(ready, self.output)

    def discard_drafts(self) -> None:
        for entry in self.folder.iterdir():
            if entry.name not in (LOCK, RECEIPTS, READY):
                shutil.rmtree(entry, ignore_errors=True)

    def _under(self, folder: Path, stack: Stack) -> list[Path]:
        return [folder / file.relative_to(self.root) for file in stack.files]

    def _receipt(self, stack: Stack) -> Path:
        return self.folder / RECEIPTS / _hash([*map(os.fsencode, self._under(Path(), stack))])

    def _occupied(self, stack: Stack) -> ToolkitError:
        first = next(filter(os.path.lexists, self._under(self.output, stack)))
        return ToolkitError(
            f"{first} already exists, but its series there is not what this input and these "
            "options give.\nChoose another output, or remove that series first."
        )


@contextmanager
def open_ledger(root: Path, output: Path) -> Iterator[Ledger]:
    output = output.resolve()
    if not output.name:
        refuse_existing(output)
    folder = output.with_name(f".{output.name}.toolkit")
    if not (folder / RECEIPTS).exists() or not output.is_dir():
        refuse_existing(output)
    with owned_folder(folder, [RECEIPTS], scratch=[READY]):
        ledger = Ledger(root, output, folder)
        ledger.discard_drafts()
        if output.exists():
            ledger.finish()
        else:
            for stale in (RECEIPTS, READY):
                shutil.rmtree(folder / stale, ignore_errors=True)
        try:
            yield ledger
        finally:
            ledger.discard_drafts()


def _merge(source: Path, target: Path) -> None:
    """A series that has a folder to itself arrives in one step."""
    if not os.path.lexists(target):
        source.rename(target)
        return
    if not source.is_dir():
        refuse_existing(target)
    for entry in list(source.iterdir()):
        _merge(entry, target / entry.name)
    source.rmdir()


def _receipt_text(identity: str, sources: Iterable[Path], outputs: Iterable[Path]) -> str:
    return f"{VERSION} {_hash((identity, _contents(sources)))} {_hash(_contents(outputs))}"


def _contents(files: Iterable[Path]) -> list[str]:
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def _states(stack: Stack, identity: str) -> str:
    return _hash((identity, [(s.st_size, s.st_mtime_ns) for s in map(Path.stat, stack.files)]))


def _same_pixels(new: Path, old: Path) -> bool:
    """But for rounding, which may move a stored integer by one."""
    stacks = [scan(file).stacks for file in (new, old)]
    if not all(stacks) or stacks[0][0].runs != stacks[1][0].runs:
        return False
    for a, b in zip(stacks[0][0].frames(), stacks[1][0].frames(), strict=True):
        values = a.values()
        largest = np.abs(values).max(where=np.isfinite(values), initial=0)
        step = FLOAT_ROUNDING * largest if a.stored.dtype.kind == "f" else 1.5 * abs(a.slope)
        if not np.allclose(values, b.values(), 0, step, equal_nan=True):
            return False
    return True


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
