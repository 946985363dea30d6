"""What each thread runs: it takes the first task that is ready, until all are done."""

import functools
from enum import IntEnum, auto

from llvmlite import ir

from toolkit.kernels.cpu.language import (
    INDEX,
    INT,
    POINTER,
    VOID,
    Index,
    Memory,
    Value,
    Variable,
    builder,
    call,
    compile_function,
    index,
    loop,
    where,
    while_,
)
from toolkit.kernels.cpu.task import PARAMETERS, Field
from toolkit.runtimes.native import ENTRY
from toolkit.runtimes.processor import InstructionSet

# A task's state is the number of tasks that it still waits for, or one of these.
TAKEN, DONE = -1, -2


class Column(IntEnum):
    """The 64-bit entries of a task: its step's record, its rows, and the tasks that wait for it."""

    RECORD = 0
    FIRST = auto()
    STOP = auto()
    FOLLOWERS = auto()
    FOLLOWER_COUNT = auto()


@functools.cache
def compile_worker(isa: InstructionSet) -> bytes:
    return compile_function(ENTRY, _work, (POINTER, INDEX, POINTER, POINTER), isa)


def _work(tasks: Memory, count: Value, states: Memory, scratch: Memory) -> None:
    b = builder()
    # All tasks before `head` are done.
    head, scanned = Variable(index(0)), Variable(index(0))
    for _ in while_(lambda: head.value < count):
        at = scanned.value
        cell = (states + at).pointer
        state = Value(b.load_atomic(cell, "acquire", 4, typ=INT))
        passed = state.compare("==", DONE) & at.compare("==", head.value)
        head.value, scanned.value = where(passed, at + 1, head.value), at + 1
        with b.if_then(state.compare("==", 0).ir):
            taken = b.extract_value(b.cmpxchg(cell, INT(0), INT(TAKEN), "acquire", "acquire"), 1)
            with b.if_then(taken):
                _run(tasks + at * (2 * len(Column)), states, scratch)
                b.atomic_rmw("xchg", cell, INT(DONE), "release")
                scanned.value = head.value
        with b.if_then(scanned.value.compare("==", count).ir):
            # Nothing is ready, and the thread that it waits for may need this core.
            call("sched_yield", INT)
            scanned.value = head.value


def _run(task: Memory, states: Memory, scratch: Memory) -> None:
    b, record = builder(), task.follow(Column.RECORD)
    first, stop = task.index_at(Column.FIRST), task.index_at(Column.STOP)
    signature = ir.FunctionType(VOID, PARAMETERS).as_pointer()
    code = b.inttoptr(record.index_at(Field.CODE).ir, signature)
    b.call(code, [record.pointer, first.ir, stop.ir, scratch.pointer])
    # The margins are the padding of later steps, and a kernel may have written past its last pixel.
    left, used, right = map(record.index_at, (Field.LEFT, Field.USED, Field.RIGHT))
    for y in loop(first, stop):
        row = record.follow(Field.OUTPUT).follow(y)
        _clear(row + (0 - left), left)
        _clear(row + used, right)
    for i in loop(0, task.index_at(Column.FOLLOWER_COUNT)):
        follower = task.follow(Column.FOLLOWERS).index_at(i)
        b.atomic_rmw("sub", (states + follower).pointer, INT(1), "acq_rel")


def _clear(start: Memory, words: Index) -> None:
    zero, volatile = ir.IntType(8)(0), ir.IntType(1)(0)
    call("llvm.memset.p0.i64", VOID, start.pointer, zero, index(words * 4).ir, volatile)
