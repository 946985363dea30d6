"""Plans a task for each series, publishes each result, and sums up."""

import os
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.errors import IncompleteError, Progress, ToolkitError, ToolkitWarning
from toolkit.files import PathLike, mirror, refuse_inside, staged
from toolkit.images.dicom.sorting import is_dicomdir
from toolkit.images.scan import Scan, Units, check_same_format, discreet, nothing_in, scan
from toolkit.images.stack import Skip, Stack
from toolkit.jobs import cluster
from toolkit.jobs.ledger import Ledger, open_ledger
from toolkit.jobs.task import Operation, Outcome, Task, identity_of, perform
from toolkit.spec import Size, Spec

MOST_LISTED = 20


class Mismatch(Skip):
    """The operation is for another kind of image. If it suits none, this is the error."""

    def __init__(self, reason: str, step: str) -> None:
        super().__init__(reason)
        self.step = step


@dataclass
class Result:
    """`series` and `slices` count what was written now, and `complete` the series found done.

    `skipped` and `failed` give a reason for each file, or for the first of a series. `models` names
    what ran on each modality, and `specs` describes what ran on each size of slice.
    """

    output: Path
    series: int = 0
    slices: int = 0
    complete: int = 0
    skipped: dict[Path, str] = field(default_factory=dict)
    failed: dict[Path, str] = field(default_factory=dict)
    models: dict[str, str] = field(default_factory=dict)
    runtime: str = ""
    device: str = ""
    specs: dict[Size, Spec] = field(default_factory=dict)


def run(
    source: PathLike,
    output: PathLike,
    operation: Operation,
    units: Units,
    progress: Progress,
    scheduler: str | None = None,
) -> tuple[Result, Stack, Callable[[Path], Path]]:
    """Also return the first stack that the output now holds, and what finds its files there."""
    many = Path(source).is_dir() or is_dicomdir(Path(source))
    into_folder = many or os.fspath(output).endswith(("/", os.sep))
    result = Result(Path(output))
    # Workers have another working directory.
    source = Path(source).absolute() if scheduler else Path(source)
    root = source.parent if into_folder and not source.is_dir() else source
    refuse_inside(result.output, source)
    with ExitStack() as stack:
        stack.enter_context(discreet())
        stack.callback(operation.close)
        if into_folder:
            book: Ledger | _OneFile = stack.enter_context(open_ledger(root, result.output))
        else:
            book = stack.enter_context(_one_file(source, result.output))
        progress("Reading headers", 0, None)
        job = _Job(scan(source, units), result, book, progress)
        tasks = job.plan(operation, root)
        outcomes = cluster.outcomes(scheduler, tasks) if scheduler and tasks else job.here(tasks)
        for task, outcome in stack.enter_context(closing(outcomes)):
            job.record(task, outcome)
        for note in sorted(job.notes):
            warnings.warn(note, ToolkitWarning, stacklevel=3)
        job.conclude(source)
    return result, job.present[0], mirror(root, result.output)


class _Job:
    def __init__(
        self, found: Scan, result: Result, book: "Ledger | _OneFile", progress: Progress
    ) -> None:
        self.found, self.result, self.book, self.progress = found, result, book, progress
        result.skipped = found.skipped
        self.present: list[Stack] = []
        self.notes: set[str] = set()
        self.mismatch: ToolkitError | None = None
        self.done = self.total = 0

    def plan(self, operation: Operation, root: Path) -> list[Task]:
        tasks = []
        for stack in self.found.stacks:
            try:
                identity = identity_of(operation, stack)
            except Skip as reason:
                self._skip(stack, str(reason))
                if isinstance(reason, Mismatch) and self.mismatch is None:
                    self.mismatch = ToolkitError(f"{stack.files[0]}: {reason}.\n{reason.step}")
                continue
            try:
                if self.book.has(stack, identity):
                    self.result.complete += 1
                    self.present.append(stack)
                else:
                    tasks.append(Task(stack, operation, identity, root, self.book.folder))
            except ToolkitError as error:
                self.found.failed[stack.files[0]] = error
        self.total = sum(task.stack.count for task in tasks)
        return tasks

    def here(self, tasks: list[Task]) -> Generator[tuple[Task, Outcome]]:
        for task in tasks:
            yield task, perform(task, self.progress, lambda count: self._report(self.done + count))
            self.book.discard_drafts()

    def record(self, task: Task, outcome: Outcome) -> None:
        stack = task.stack
        self.done += stack.count
        if outcome.error is not None:
            self.found.failed[stack.files[0]] = outcome.error
        elif outcome.draft is None:
            self._skip(stack, str(outcome.skipped))
        else:
            try:
                is_new = self.book.publish(stack, task.identity, outcome.draft)
            except ToolkitError as error:
                self.found.failed[stack.files[0]] = error
                return
            self.present.append(stack)
            if is_new:
                self._count(stack, outcome)
            else:
                self.result.complete += 1
            self._report(self.done)

    def _count(self, stack: Stack, outcome: Outcome) -> None:
        result = self.result
        self.notes |= outcome.notes
        result.series, result.slices = result.series + 1, result.slices + stack.count
        result.runtime, result.device = outcome.runtime, outcome.device
        result.models[stack.modality or stack.unit or "images without a unit"] = outcome.model
        result.specs |= outcome.specs

    def conclude(self, source: Path) -> None:
        failed = self.found.failed
        self.result.failed = {path: str(error) for path, error in failed.items()}
        if failed:
            listed = list(self.result.failed.values())
            if len(listed) > MOST_LISTED:
                listed[MOST_LISTED:] = [f"And {len(listed) - MOST_LISTED} more."]
            if self.present or len(failed) > 1:
                listed.append(
                    f"{len(failed)} failed, and {len(self.present)} series are complete. After "
                    "repairing them, run the same command to do the rest."
                )
            raise IncompleteError("\n".join(listed), self.result)
        if not self.present:
            raise self.mismatch or nothing_in(source, self.result.skipped)

    def _skip(self, stack: Stack, reason: str) -> None:
        self.result.skipped.update(dict.fromkeys(stack.files, reason))

    def _report(self, done: int) -> None:
        self.progress("Processing", done, self.total)


class _OneFile:
    """The place of a ledger for one file, which has nothing to resume."""

    def __init__(self, source: Path, draft: Path) -> None:
        self.source, self.draft, self.folder = source, draft, draft.parent.absolute()

    def has(self, stack: Stack, identity: str) -> bool:
        return False

    def publish(self, stack: Stack, identity: str, draft: Path) -> bool:
        for file in stack.files:
            mirror(self.source, draft)(file).rename(mirror(self.source, self.draft)(file))
        return True

    def discard_drafts(self) -> None:
        """They go with the folder."""


@contextmanager
def _one_file(source: Path, output: Path) -> Iterator[_OneFile]:
    check_same_format(source, output)
    with staged(output) as draft:
        yield _OneFile(source, draft)
