"""The kernels without a matrix product, which memory limits rather than arithmetic."""

from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

from toolkit.kernels.cpu.language import INT, Memory, Value, Variable, chunks, full, isa, loop
from toolkit.kernels.cpu.task import Epilogue, Field, Output, Task


@dataclass(frozen=True)
class Elementwise:
    """An epilogue alone. If it is `flat`, a row is one long pixel, which fills the lanes."""

    channels: int
    flat: bool
    epilogue: Epilogue

    def emit(self, task: Task) -> None:
        output, lanes = Output(task, self.epilogue, self.channels), isa().lanes
        for y in loop(task.first, task.stop):
            output.go_to(y)
            if self.flat:
                for c in loop(0, task.width * self.channels, lanes):
                    output.store(0, c, lanes)
                continue
            for x in loop(0, task.width):
                for c, n in chunks(self.channels, lanes):
                    output.store(x, c, n)


@dataclass(frozen=True)
class Resampling:
    """Each pixel is a copy of another, or a weighted sum of so many `taps` down and across.

    The constants are each column's places in a row, then the weights across and down.
    """

    channels: int
    taps: int
    epilogue: Epilogue

    def emit(self, task: Task) -> None:
        output, taps = Output(task, self.epilogue, self.channels), self.taps
        table, places = task.rows(0), task.constant(0)
        across, down = (task.constant(i if taps > 1 else 0) for i in (1, 2))
        for y in loop(task.first, task.stop):
            output.go_to(y)
            rows = [table.follow(y * taps + i) for i in range(taps)]
            for x in loop(0, task.width):
                columns = [places.load(x * taps + j, element=INT).to_index() for j in range(taps)]
                for c, n in chunks(self.channels, isa().lanes):
                    patch = [[row.load(column + c, n) for column in columns] for row in rows]
                    if taps > 1:
                        lines = [_weighted(line, across + x * taps) for line in patch]
                        patch = [[_weighted(lines, down + y * taps)]]
                    output.store(x, c, n, patch[0][0])


def _weighted(values: list[Value], weights: Memory) -> Value:
    return reduce(Value.__add__, (value * weights.load(i) for i, value in enumerate(values)))


@dataclass(frozen=True)
class Summation:
    """Adds up `count` rows into one, or else the `count` pixels of each row."""

    channels: int
    of_rows: bool
    count: int
    epilogue: Epilogue

    def emit(self, task: Task) -> None:
        output, table = Output(task, self.epilogue, self.channels), task.rows(0)
        for y in loop(task.first, task.stop):
            output.go_to(y)
            for x in loop(0, task.width):
                for c, n in chunks(self.channels, 4 * isa().lanes):
                    total = Variable(full(0, n))
                    for i in loop(0, self.count):
                        row, column = (i, x) if self.of_rows else (y, i)
                        total.value += table.follow(row).load(column * self.channels + c, n)
                    output.store(x, c, n, total.value)


@dataclass(frozen=True)
class Concatenation:
    """`inputs` has the channels of each map, and `pitches` the words from pixel to pixel."""

    inputs: tuple[int, ...]
    pitches: tuple[int, ...]

    def emit(self, task: Task) -> None:
        *starts, channels = accumulate(self.inputs, initial=0)
        for y in loop(task.first, task.stop):
            out = task.record.follow(Field.OUTPUT).follow(y)
            rows = [task.rows(source).follow(y) for source in range(len(self.inputs))]
            for x in loop(0, task.width):
                for i, row in enumerate(rows):
                    for c, n in chunks(self.inputs[i], isa().lanes):
                        value = row.load(x * self.pitches[i] + c, n)
                        out.store(x * channels + starts[i] + c, value)
