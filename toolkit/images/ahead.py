"""Reading ahead, with a bounded number of frames in memory."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future

from toolkit.spec import Size

# Enough for the next round of the widest CPU.
MOST_FRAMES, MOST_PIXELS = 16, 2**22


def frames_ahead(size: Size) -> int:
    return max(1, min(MOST_FRAMES, MOST_PIXELS // math.prod(size)))


def mapped_ahead[T, R](
    pool: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int
) -> Iterator[R]:
    """Like `pool.map`, but it takes an item only when fewer than `ahead` others wait."""
    started: deque[Future[R]] = deque()
    for item in items:
        started.append(pool.submit(work, item))
        while started and (len(started) > ahead or started[0].done()):
            yield started.popleft().result()
    while started:
        yield started.popleft().result()
