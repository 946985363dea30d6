"""Makes one executable of the steps: their code, their buffers, and the tables that tie them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from toolkit.compiler.native import memory
from toolkit.compiler.native.graph import Array, Node
from toolkit.compiler.native.schedule import Task, number_rows, schedule
from toolkit.compiler.native.steps import ZEROS, Step, round_up
from toolkit.kernels.cpu.task import Field, compile_kernel
from toolkit.kernels.cpu.worker import Column, compile_worker
from toolkit.runtimes.native import Executable, Image
from toolkit.runtimes.processor import InstructionSet

# The bases of `Executable` that come before the symbols.
NUMBER, TABLE, FIRST_SYMBOL = range(3)
WORD_BYTES, ENTRY_BYTES = 4, 8


class _Address(NamedTuple):
    base: int
    offset: int = 0


class _Table:
    """It leaves room for so many entries at its start."""

    def __init__(self, reserved: int) -> None:
        self.parts, self._length = [np.zeros((reserved, 2), np.int64)], reserved

    def append(self, entries: Array | Sequence[_Address]) -> _Address:
        self.parts.append(np.array(entries, np.int64).reshape(-1, 2))
        self._length += len(entries)
        return _Address(TABLE, (self._length - len(entries)) * ENTRY_BYTES)


class _Buffers:
    """Where each constant and each row is. The input and the output are each in one piece."""

    def __init__(
        self, steps: Sequence[Step], rows: dict[Node, range], tasks: Sequence[Task], first_base: int
    ) -> None:
        self._rows, self._first_base = rows, first_base
        self.layouts = layouts = memory.lay_out(list(rows), steps)
        contents = dict.fromkeys(each.tobytes() for step in steps for each in step.constants)
        self.constants = {content: i for i, content in enumerate(contents)}
        self.sizes = list(map(len, contents))
        longest = max(layout.words for layout in layouts.values())
        # Rows beyond a map are read from the first, and written to the second.
        self._zeros, self._waste = self._add(longest), self._add(longest)
        words = {i: layouts[step.output].words for i, step in enumerate(steps[:-1])}
        buffers, sizes = memory.assign(tasks, words)
        self._places = np.zeros((sum(map(len, rows.values())), 2), np.int64)
        self._places[:, 0] = self._waste
        self._places[list(buffers), 0] = np.array(list(buffers.values()), int) + len(self.sizes)
        self.sizes += [size * WORD_BYTES for size in sizes]
        self.input, self.output = self._image(next(iter(rows))), self._image(steps[-1].output)

    def _add(self, words: int) -> int:
        self.sizes.append(words * WORD_BYTES)
        return len(self.sizes) - 1

    def _image(self, node: Node) -> Image:
        layout, own = self.layouts[node], self._rows[node]
        buffer = self._add(layout.words * len(own))
        self._places[own] = [(buffer, y * layout.words) for y in range(len(own))]
        height, width, channels = node.shape
        return Image(buffer, layout.left, layout.words, (channels, height, width))

    def constant(self, array: Array) -> _Address:
        return _Address(self._first_base + self.constants[array.tobytes()])

    def reading(self, node: Node, rows: Array, offset: Array | int) -> Array:
        return self._addresses(node, rows, offset, self._zeros)

    def writing(self, step: Step) -> Array:
        beyond = round_up(len(step.order), step.tile[0]) - len(step.order)
        return self._addresses(step.output, np.append(step.order, [ZEROS] * beyond), 0, self._waste)

    def _addresses(self, node: Node, rows: Array, offset: Array | int, outside: int) -> Array:
        places = self._places[self._rows[node]][rows.astype(int)]
        places[rows == ZEROS] = outside, 0
        words = places[:, 1] + self.layouts[node].left + offset
        return np.stack([self._first_base + places[:, 0], words * WORD_BYTES], 1)


def link(image: Node, steps: Sequence[Step], isa: InstructionSet, threads: int) -> Executable:
    codes = {step.kernel: compile_kernel(step.kernel, isa) for step in steps}
    symbols = {kernel: FIRST_SYMBOL + i for i, kernel in enumerate(codes)}
    rows = number_rows([image, *(step.output for step in steps)])
    tasks = schedule(steps, rows, threads)
    buffers = _Buffers(steps, rows, tasks, FIRST_SYMBOL + len(codes))
    table = _Table(len(tasks) * len(Column))
    records = [_record(step, _Address(symbols[step.kernel]), buffers, table) for step in steps]
    followers = defaultdict(list)
    for i, task in enumerate(tasks):
        for other in task.before:
            followers[other].append(_Address(NUMBER, i))
    for task, entries in zip(tasks, table.parts[0].reshape(len(tasks), -1, 2), strict=True):
        entries[Column.RECORD] = records[task.step]
        entries[Column.FOLLOWERS] = table.append(followers[task])
        numbers = task.first, task.stop, len(followers[task])
        entries[[Column.FIRST, Column.STOP, Column.FOLLOWER_COUNT], 1] = numbers
    bases, offsets = np.concatenate(table.parts).T
    return Executable(
        isa=isa.name,
        objects=[compile_worker(isa), *(code.object_file for code in codes.values())],
        symbols=[code.symbol for code in codes.values()],
        sizes=buffers.sizes,
        constants=list(buffers.constants),
        table=offsets.tobytes(),
        bases=bases.astype(np.int32).tobytes(),
        states=np.array([len(task.before) for task in tasks], np.int32).tobytes(),
        scratch_bytes=WORD_BYTES * max(code.scratch_words for code in codes.values()),
        input=buffers.input,
        output=buffers.output,
    )


def _record(step: Step, code: _Address, buffers: _Buffers, table: _Table) -> _Address:
    layout = buffers.layouts[step.output]
    reads = [table.append(buffers.reading(r.source, r.rows, r.offset)) for r in step.reads]
    fields = {
        Field.CODE: code,
        Field.HEIGHT: _Address(NUMBER, step.output.shape.height),
        Field.WIDTH: _Address(NUMBER, step.output.shape.width),
        Field.LEFT: _Address(NUMBER, layout.left),
        Field.USED: _Address(NUMBER, layout.used),
        Field.RIGHT: _Address(NUMBER, layout.right),
        Field.OUTPUT: table.append(buffers.writing(step)),
        Field.READS: table.append(reads),
        Field.CONSTANTS: table.append([buffers.constant(each) for each in step.constants]),
    }
    return table.append([fields[field] for field in Field])
