"""Shares the cores among the slices of a series, so that they need not wait for each other."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from toolkit.gpu.pipeline import Pipeline
from toolkit.runtimes import Batch, Runtime
from toolkit.runtimes.threads import thread_count

# With fewer, loading the worker and idling at the end of the series cost more than it gains.
FEWEST_BATCHES = 24
# Each worker has its own buffers.
MOST_PIXELS = 2**22


def worker_count(batches: int, pixels_each: int) -> int:
    """One batch per core for a long series, and all cores on each batch for a short one."""
    most = min(batches // FEWEST_BATCHES, MOST_PIXELS // pixels_each)
    if most <= 1:  # Every call on one slice comes here, and counting the cores reads files.
        return 1
    threads = thread_count()
    return next(workers for workers in range(min(most, threads), 0, -1) if threads % workers == 0)


def submit_side_by_side(
    workers: Sequence[Runtime], batches: Sequence[Batch]
) -> Callable[[], list[Batch]]:
    """Start each batch on its own worker, and return what gives the results. Only a GPU runs on."""
    if isinstance(workers[0], Pipeline):
        collect = workers[0].submit(batches[0])
        return lambda: [collect()]
    if len(batches) == 1 or len(workers) == 1:
        outputs = [workers[0].run(batch) for batch in batches]
    else:
        with ThreadPoolExecutor(len(batches)) as pool:
            outputs = list(pool.map(lambda worker, batch: worker.run(batch), workers, batches))
    return lambda: outputs
