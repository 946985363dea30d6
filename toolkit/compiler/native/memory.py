"""Gives each row a buffer, which a later row takes over once all its readers have finished."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.compiler.native.graph import Node
from toolkit.compiler.native.schedule import Task
from toolkit.compiler.native.steps import Step, round_up
from toolkit.kernels.cpu.language import LINE

# Sizes are rounded up to so many binary digits, so that rows of about one size share buffers.
SIZE_DIGITS = 4


@dataclass
class Layout:
    """The words of a row: zeros, pixels, zeros, and `spare` ones that are only written."""

    used: int
    left: int = 0
    right: int = 0
    spare: int = 0

    @property
    def words(self) -> int:
        return self.left + self.used + max(self.right, self.spare)


def lay_out(maps: Sequence[Node], steps: Sequence[Step]) -> dict[Node, Layout]:
    """Each map gets the margins that its readers reach into."""
    layouts = {node: Layout(node.shape.width * node.shape.channels) for node in maps}
    for step in steps:
        _, width, channels = step.output.shape
        layouts[step.output].spare = -width % step.tile[1] * channels
        for read in step.reads:
            layout = layouts[read.source]
            layout.left = max(layout.left, round_up(-int(np.min(read.offset)), LINE))
            layout.right = max(layout.right, read.end - layout.used)
    return layouts


def assign(tasks: Sequence[Task], words: dict[int, int]) -> tuple[dict[int, int], list[int]]:
    """The buffer of each row, and the size of each buffer. `words` has the steps that need them.

    A task that takes a buffer over is made to wait for its earlier users.
    """
    users = defaultdict(list)
    for task in tasks:
        for row in (*task.writes, *task.reads):
            users[row].append(task)
    buffers: dict[int, int] = {}
    sizes: list[int] = []
    live: list[tuple[float, int]] = []
    free = defaultdict(list)
    for task in tasks:
        while live and live[0][0] <= task.start:
            _, row = heapq.heappop(live)
            free[sizes[buffers[row]]].append(row)
        if task.step not in words:
            continue
        size = round_up(words[task.step], 1 << max(words[task.step].bit_length() - SIZE_DIGITS, 0))
        for row in task.writes:
            if free[size]:  # The latest to come free is the likeliest to be in cache.
                buffers[row] = buffers[earlier := free[size].pop()]
                task.before.update(users[earlier])
            else:
                buffers[row] = len(sizes)
                sizes.append(size)
            heapq.heappush(live, (max(user.end for user in users[row]), row))
    return buffers, sizes
