"""The hidden folder beside an output: its lock, its drafts, and a receipt for each series in it.

A receipt is named by a hash of the series' files, and holds hashes alone.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.files import LOCK, owned_folder, refuse_existing
from toolkit.images.stack import Stack

RECEIPTS, READY = "receipts-1", "ready"


class Ledger:
    def __init__(self, root: Path, output: Path, folder: Path) -> None:
        self.root, self.output, self.folder = root, output, folder

    def has(self, stack: Stack, identity: str) -> bool:
        """Whether the output holds this very result. Anything else in its place is an error."""
        targets = [self.output / file.relative_to(self.root) for file in stack.files]
        if not (present := [target for target in targets if os.path.lexists(target)]):
            return False
        path, expected = self._receipt(stack, identity)
        whole = len(present) == len(targets) and path.is_file()
        if whole and path.read_text("ascii") == f"{expected} {_sizes(targets)}":
            return True
        raise ToolkitError(
            f"{present[0]} already exists, but its series there is not what this input and these "
            "options give.\nChoose another output, or remove that series first."
        )

    def publish(self, stack: Stack, identity: str, draft: Path) -> None:
        """Once the draft is called ready, this run or the next moves all of it into the output."""
        path, text = self._receipt(stack, identity)
        path.parent.mkdir(exist_ok=True)
        drafted = [draft / file.relative_to(self.root) for file in stack.files]
        path.write_text(f"{text} {_sizes(drafted)}", "ascii")
        try:
            draft.rename(self.folder / READY)
            self.finish()
        finally:
            self.finish()  # After Ctrl-C too.

    def finish(self) -> None:
        if (ready := self.folder / READY).exists():
            _merge(ready, self.output)

    def discard_drafts(self) -> None:
        for entry in self.folder.iterdir():
            if entry.name not in (LOCK, RECEIPTS, READY):
                shutil.rmtree(entry, ignore_errors=True)

    def _receipt(self, stack: Stack, identity: str) -> tuple[Path, str]:
        names = [os.fsencode(file.relative_to(self.root)) for file in stack.files]
        states = [(found.st_size, found.st_mtime_ns) for found in map(Path.stat, stack.files)]
        return self.folder / RECEIPTS / _hash(names), _hash((identity, states))


@contextmanager
def open_ledger(root: Path, output: Path) -> Iterator[Ledger]:
    output = output.resolve()
    folder = output.with_name(f".{output.name}.toolkit")
    if not (folder / RECEIPTS).exists() or not output.is_dir():
        refuse_existing(output)
    with owned_folder(folder, RECEIPTS):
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


def _sizes(files: list[Path]) -> str:
    return _hash([file.stat().st_size for file in files])


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
