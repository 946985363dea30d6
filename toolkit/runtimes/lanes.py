"""Shares the cores among the slices of a series, so that they need not wait for each other."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from toolkit.runtimes import Batch, Runtime
from toolkit.runtimes.schedule import thread_count

# With fewer, loading the lane and idling at the end of the series cost more than it gains.
FEWEST_BATCHES = 24
# Each lane has its own buffers.
MOST_PIXELS = 2**22


def lane_count(batches: int, pixels_each: int) -> int:
    """One batch per core for a long series, and all cores on each batch for a short one."""
    most = min(batches // FEWEST_BATCHES, MOST_PIXELS // pixels_each)
    if most <= 1:  # Every call on one slice comes here, and counting the cores reads files.
        return 1
    threads = thread_count()
    return next(lanes for lanes in range(min(most, threads), 0, -1) if threads % lanes == 0)


def run_side_by_side(lanes: Sequence[Runtime], batches: Sequence[Batch]) -> list[Batch]:
    """Run each batch on its own lane."""
    if len(batches) == 1:
        return [lanes[0].run(batches[0])]
    with ThreadPoolExecutor(len(batches)) as pool:
        return list(pool.map(lambda lane, batch: lane.run(batch), lanes, batches))
