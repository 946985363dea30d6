"""How a kernel is called, and how it writes its results.

A feature map is a set of rows, each of pixels whose channels lie side by side. Rows can be anywhere
in memory, so a kernel finds them through tables of addresses. A task is a band of output rows.
"""

import functools
import hashlib
from collections.abc import Hashable
from enum import IntEnum, auto
from typing import NamedTuple, Protocol

from toolkit.kernels.cpu.elementwise import FUNCTIONS
from toolkit.kernels.cpu.language import (
    INDEX,
    LINE,
    POINTER,
    Index,
    Memory,
    Value,
    compile_function,
    full,
)
from toolkit.runtimes.processor import InstructionSet

PARAMETERS = (POINTER, INDEX, INDEX, POINTER)
"""Of every kernel: its step's record, the first row, the row after the last, and scratch memory."""


class Field(IntEnum):
    """The 64-bit entries of a step's record.

    An output row has LEFT words of zeros, USED words of pixels and RIGHT words of zeros. OUTPUT is
    a table of rows, READS a table of such tables, and CONSTANTS a table of arrays.
    """

    CODE = 0
    HEIGHT = auto()
    WIDTH = auto()
    LEFT = auto()
    USED = auto()
    RIGHT = auto()
    OUTPUT = auto()
    READS = auto()
    CONSTANTS = auto()


class Task:
    def __init__(self, record: Memory, first: Value, stop: Value, scratch: Memory) -> None:
        self.record, self.first, self.stop = record, first, stop
        self.width = record.index_at(Field.WIDTH)
        self._scratch, self.scratch_words = scratch, 0

    def rows(self, read: int) -> Memory:
        return self.record.follow(Field.READS).follow(read)

    def constant(self, number: int) -> Memory:
        return self.record.follow(Field.CONSTANTS).follow(number)

    def scratch(self, words: int) -> Memory:
        """Memory of this thread's own, which holds whatever an earlier task left there."""
        start = self.scratch_words
        self.scratch_words += words + -words % LINE
        return self._scratch + start


class Kernel(Hashable, Protocol):
    """All that its code depends on. Equal kernels are compiled once."""

    def emit(self, task: Task) -> None: ...


class Code(NamedTuple):
    symbol: str
    object_file: bytes
    scratch_words: int


@functools.lru_cache(1024)
def compile_kernel(kernel: Kernel, isa: InstructionSet) -> Code:
    symbol = f"{type(kernel).__name__}_{hashlib.sha256(repr(kernel).encode()).hexdigest()[:16]}"
    tasks = []

    def body(record: Memory, first: Value, stop: Value, scratch: Memory) -> None:
        tasks.append(Task(record, first, stop, scratch))
        kernel.emit(tasks[0])

    return Code(symbol, compile_function(symbol, body, PARAMETERS, isa), tasks[0].scratch_words)


class Result(NamedTuple):
    """What the kernel itself has computed."""


class Constant(NamedTuple):
    number: int
    per_channel: bool


class Pixel(NamedTuple):
    """From another map, whose pixels are `pitch` words apart."""

    read: int
    pitch: int
    per_channel: bool


class Function(NamedTuple):
    """Its `arguments` are the places of earlier terms."""

    name: str
    arguments: tuple[int, ...]


type Epilogue = tuple[Result | Constant | Pixel | Function, ...]
"""The elementwise operators that are fused into a kernel. The last term is what it stores."""


class Output:
    """Stores a kernel's results, after its epilogue."""

    def __init__(self, task: Task, epilogue: Epilogue, channels: int) -> None:
        self._epilogue, self._channels = epilogue, channels
        self._rows = task.record.follow(Field.OUTPUT)
        self._tables = {t.read: task.rows(t.read) for t in epilogue if isinstance(t, Pixel)}
        constants = [term for term in epilogue if isinstance(term, Constant)]
        self._vectors = {t.number: task.constant(t.number) for t in constants if t.per_channel}
        self._numbers = {
            t.number: task.constant(t.number).load(0) for t in constants if not t.per_channel
        }

    def go_to(self, y: Index) -> None:
        self._row = self._rows.follow(y)
        self._operands = {read: table.follow(y) for read, table in self._tables.items()}

    def store(self, x: Index, channel: Index, length: int, result: Value | None = None) -> None:
        """Write so many channels of one pixel of the row."""
        values: list[Value] = []
        for term in self._epilogue:
            match term:
                case Constant(number, True):
                    values.append(self._vectors[number].load(channel, length))
                case Constant(number):
                    values.append(full(self._numbers[number], length))
                case Pixel(read, pitch, True):
                    values.append((self._operands[read] + x * pitch).load(channel, length))
                case Pixel(read, pitch):
                    values.append(full(self._operands[read].load(x * pitch), length))
                case Function(name, arguments):
                    values.append(FUNCTIONS[name](*(values[i] for i in arguments)))
                case Result():
                    assert result is not None
                    values.append(result)
        (self._row + x * self._channels).store(channel, values[-1])

    def prefetch(self, x: Index, channel: Index) -> None:
        (self._row + x * self._channels).prefetch(channel)
        for term in self._epilogue:
            if isinstance(term, Pixel) and term.per_channel:
                (self._operands[term.read] + x * term.pitch).prefetch(channel)
