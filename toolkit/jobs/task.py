"""One series through one operation into a draft. The same code runs here and on a worker."""

import math
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import (
    Progress,
    ToolkitError,
    ToolkitWarning,
    UnavailableError,
    VerificationError,
    silent,
)
from toolkit.files import mirror
from toolkit.images.scaling import Scale
from toolkit.images.scan import discreet
from toolkit.images.stack import Derivation, Frame, Pixels, Skip, Stack, cause
from toolkit.spec import Size, Spec

DRAFT_PREFIX = "draft-"
# Enough for the next round of the widest CPU.
MOST_FRAMES, MOST_PIXELS = 16, 2**22


def prefetch_depth(size: Size) -> int:
    return max(1, min(MOST_FRAMES, MOST_PIXELS // math.prod(size)))


def prefetched[T, R](
    pool: Executor, work: Callable[[T], R], items: Iterable[T], depth: int
) -> Iterator[R]:
    """Like `pool.map`, but it takes an item only when fewer than `depth` others wait."""
    started: deque[Future[R]] = deque()
    for item in items:
        started.append(pool.submit(work, item))
        while started and (len(started) > depth or started[0].done()):
            yield started.popleft().result()
    while started:
        yield started.popleft().result()


@dataclass
class Outcome:
    """A draft folder, or else why there is none. The operation fills in the rest."""

    draft: Path | None = None
    skipped: str | None = None
    error: ToolkitError | None = None
    notes: set[str] = field(default_factory=set)
    model: str = ""
    runtime: str = ""
    device: str = ""
    specs: dict[Size, Spec] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    """`run` maps so many images of one size, each (channels, H, W), lazily and in order."""

    derivation: Derivation
    run: Callable[[Iterable[Pixels], int, Size], Iterator[Pixels]]
    scale: Scale


class Operation(Protocol):
    """It must survive pickling."""

    def identity(self, stack: Stack) -> str:
        """All that decides the result. Raise Skip if the stack is not for this operation."""

    def start(self, stack: Stack, outcome: Outcome, progress: Progress) -> Step: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Task:
    """The draft goes into `folder`, where it mirrors `root`."""

    stack: Stack
    operation: Operation
    identity: str
    root: Path
    folder: Path


def identity_of(operation: Operation, stack: Stack) -> str:
    return f"{operation.identity(stack)} {stack.unit} {stack.rescale}"


def perform(task: Task, progress: Progress, on_frame: Callable[[int], None]) -> Outcome:
    """A failure is returned, so that no scheduler logs it, unless it would meet every series."""
    outcome, stack = Outcome(), task.stack
    try:
        with discreet():
            if identity_of(task.operation, stack) != task.identity:
                raise UnavailableError(
                    "A worker has another model or another toolkit than this machine.\n"
                    "Install the same on all."
                )
            step = task.operation.start(stack, outcome, progress)
            # A worker that was given up for dead may still be writing its own.
            scratch = tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=task.folder)
            draft = Path(scratch, "draft" + "".join(task.root.suffixes[-2:]))
            with ThreadPoolExecutor(1) as reader:
                results = _results(stack, step, reader, on_frame)
                stack.write(results, mirror(task.root, draft), step.derivation)
        outcome.draft = draft
    except (UnavailableError, VerificationError):
        raise
    except Skip as reason:
        outcome.skipped = str(reason)
    except ToolkitError as error:
        outcome.error = ToolkitError(str(error))
    except (OSError, MemoryError) as error:
        outcome.error = ToolkitError(
            f"Cannot write the result for {stack.files[0]}: {cause(error)}.\n"
            "Check the free space and memory, then run the same command again."
        )
    except Exception as error:  # The next series may yet succeed.
        outcome.error = ToolkitError(
            f"toolkit failed on {stack.files[0]} with {type(error).__name__}: {cause(error)}.\n"
            "This is a fault in toolkit or in a library that it uses. Please report it."
        )
    return outcome


def perform_remotely(task: Task) -> Outcome:
    """Warnings travel back with the outcome."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ToolkitWarning)
        outcome = perform(task, silent, lambda count: None)
    outcome.notes |= {str(each.message) for each in caught if each.category is ToolkitWarning}
    return outcome


def _results(
    stack: Stack, step: Step, reader: ThreadPoolExecutor, on_frame: Callable[[int], None]
) -> Iterator[tuple[Frame, NDArray[np.generic]]]:
    frames, done = stack.frames(), 0
    waiting: deque[tuple[Frame, Pixels]] = deque()

    def read(index: int) -> tuple[Frame, Pixels]:
        frame = next(frames)
        return frame, step.scale.model_input(frame, index)

    def inputs(indices: range, size: Size) -> Iterator[Pixels]:
        decoded = prefetched(reader, read, indices, prefetch_depth(size))
        # Where there is nothing to decode, handing frames over costs more than it hides.
        for each in decoded if stack.compressed else map(read, indices):
            waiting.append(each)
            yield each[1]

    for size, count in stack.runs:
        for after in step.run(inputs(range(done, done + count), size), count, size):
            frame, before = waiting.popleft()
            yield frame, frame.changed(step.scale.physical(after - before, done))
            on_frame(done := done + 1)
    # A format may find its damage only after the last frame.
    next(frames, None)
