"""Cuts each step into bands of rows, and orders them so that each row is read while it is fresh.

A band of the last layer is computed as soon as it can be. So all layers advance down the image
together, only a few rows of each map exist at a time, and those stay in cache.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from toolkit.compiler.native.graph import Node
from toolkit.compiler.native.steps import ZEROS, Step, round_up

# A band should be worth handing to a thread, and small enough for its cache.
BAND_CYCLES, BAND_WORDS = 300_000, 2**16
BANDS_PER_THREAD = 4
# Planning for more threads than there are leaves other work to do while a slow one is busy.
SLACK = 2


@dataclass(eq=False)
class Task:
    """Rows `first` to `stop` of a step. It waits for the tasks that are `before` it.

    Rows are numbered through all maps. `start` and `end` are its times in the plan.
    """

    step: int
    first: int
    stop: int
    reads: list[int]
    writes: list[int]
    cycles: float
    before: set["Task"] = field(default_factory=set)
    start: float = 0
    end: float = 0


def number_rows(maps: Sequence[Node]) -> dict[Node, range]:
    rows, count = {}, 0
    for node in maps:
        rows[node] = range(count, count := count + node.shape.height)
    return rows


def schedule(steps: Sequence[Step], rows: dict[Node, range], threads: int) -> list[Task]:
    """The tasks that the last step needs, in the order that they should start."""
    tasks = [task for i, step in enumerate(steps) for task in _bands(i, step, rows, threads)]
    writers = {row: task for task in tasks for row in task.writes}
    needs = {task: dict.fromkeys(writers[r] for r in task.reads if r in writers) for task in tasks}
    order: dict[Task, None] = {}
    stack = [task for task in reversed(tasks) if task.step == len(steps) - 1]
    while stack:
        if missing := [other for other in needs[stack[-1]] if other not in order]:
            stack += reversed(missing)
        else:
            order[task := stack.pop()] = None
            task.before = set(needs[task])
    return _simulate(list(order), threads * SLACK if threads > 1 else 1)


def _bands(number: int, step: Step, rows: dict[Node, range], threads: int) -> list[Task]:
    (height, width, channels), tile = step.output.shape, step.tile[0]
    words = max([width * channels, *(read.end * read.stride for read in step.reads)])
    most = min(BAND_CYCLES / step.cycles / width, BAND_WORDS / words)
    wanted = min(max(most, step.fewest_pixels / width), height / BANDS_PER_THREAD / threads)
    band = round_up(max(int(wanted), step.fewest_pixels // 2 // width, 1), tile)
    tables = [(read, read.rows.tolist(), rows[read.source]) for read in step.reads]
    order, tasks = [rows[step.output][y] for y in step.order.tolist()], []
    for first in range(0, height, band):
        stop = min(first + band, height)
        last = round_up(stop, tile) - 1
        reads = dict.fromkeys(
            numbers[y]
            for read, table, numbers in tables
            for y in table[first * read.stride : last * read.stride + read.span]
            if y != ZEROS
        )
        cycles = step.cycles * width * (stop - first)
        tasks.append(Task(number, first, stop, list(reads), order[first:stop], cycles))
    return tasks


def _simulate(tasks: list[Task], threads: int) -> list[Task]:
    """List scheduling: a thread that comes free takes the first task that is ready."""
    waiting = [len(task.before) for task in tasks]
    followers = defaultdict(list)
    for i, task in enumerate(tasks):
        for other in task.before:
            followers[other].append(i)
    ready = [i for i, count in enumerate(waiting) if not count]
    running: list[tuple[float, int]] = []
    started, now = [], 0.0
    while ready or running:
        while ready and len(running) < threads:
            started.append(task := tasks[i := heapq.heappop(ready)])
            task.start, task.end = now, now + task.cycles
            heapq.heappush(running, (task.end, i))
        now, finished = heapq.heappop(running)
        for i in followers[tasks[finished]]:
            waiting[i] -= 1
            if not waiting[i]:
                heapq.heappush(ready, i)
    return started
