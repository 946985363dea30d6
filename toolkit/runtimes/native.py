"""Our own machine code on the CPU, as `compiler/native/` makes it."""

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate

import llvmlite
import llvmlite.binding as llvm
import msgspec
import numpy as np
from numpy.typing import NDArray

from toolkit.runtimes import Batch, Runtime, out_of_memory, processor
from toolkit.runtimes.threads import thread_count
from toolkit.spec import Precision, Shape, Spec

ENTRY = "work"
"""What each thread calls, with the tasks, their number, their states and its scratch memory."""
LINE_BYTES = 64
# Rows of equal size would otherwise compete for the same cache sets.
STAGGER_BYTES = 7 * LINE_BYTES


class Image(msgspec.Struct, frozen=True):
    """Where the input or the output is: a buffer, its first pixel, and from row to row in words."""

    buffer: int
    start: int
    pitch: int
    shape: tuple[int, int, int]


class Executable(msgspec.Struct, frozen=True):
    """A network for one size of image.

    Its buffers have the `sizes` in bytes, and the first hold the `constants`. `table` has 64-bit
    numbers, and begins with the tasks. Loading adds to each number the address that `bases` names
    for it: 0 for none, 1 for the table itself, then each of the `symbols`, then each buffer.
    `states` are those of the tasks at the start of a run.
    """

    isa: str
    objects: list[bytes]
    symbols: list[str]
    sizes: list[int]
    constants: list[bytes]
    table: bytes
    bases: bytes
    states: bytes
    scratch_bytes: int
    input: Image
    output: Image


def check(device: str) -> str:
    return (
        f"{processor.chosen().name} on {llvm.get_host_cpu_name()}, llvmlite {llvmlite.__version__}"
    )


def precisions(device: str) -> set[Precision]:
    return {"int16"}


def start(program: bytes, spec: Spec, shape: Shape, device: str, workers: int = 1) -> Runtime:
    try:
        return Loaded(msgspec.msgpack.decode(program, type=Executable), thread_count())
    except MemoryError as error:
        raise out_of_memory(shape) from error


def allocate(sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
    """Zeros, each starting on a cache line. They are one array, which Linux gives huge pages."""
    *starts, end = accumulate((n + -n % LINE_BYTES + STAGGER_BYTES for n in sizes), initial=0)
    memory = np.zeros(end + LINE_BYTES, np.uint8)
    memory = memory[-memory.ctypes.data % LINE_BYTES :]
    return [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]


class Loaded:
    def __init__(self, executable: Executable, threads: int) -> None:
        machine = processor.target_machine(processor.INSTRUCTION_SETS[executable.isa])
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        for code in executable.objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        entry, *kernels = map(self._engine.get_function_address, [ENTRY, *executable.symbols])
        address, number = ctypes.c_void_p, ctypes.c_int64
        self._entry = ctypes.CFUNCTYPE(None, address, number, address, address)(entry)

        self._buffers = buffers = allocate(executable.sizes)
        for buffer, constant in zip(buffers, executable.constants, strict=False):
            buffer[:] = np.frombuffer(constant, np.uint8)
        self._scratch = allocate([executable.scratch_bytes] * threads)
        self._table = np.frombuffer(executable.table, np.int64).copy()
        addresses = [0, self._table.ctypes.data, *kernels, *(each.ctypes.data for each in buffers)]
        self._table += np.array(addresses)[np.frombuffer(executable.bases, np.int32)]
        self._states = np.frombuffer(executable.states, np.int32)
        self._input, self._output = (
            np.ndarray(
                image.shape,
                np.float32,
                buffers[image.buffer],
                4 * image.start,
                (4, 4 * image.pitch, 4 * image.shape[0]),
            )
            for image in (executable.input, executable.output)
        )
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def run(self, batch: Batch) -> Batch:
        # Threads do not survive a fork, so each process has its own.
        if (pool := self._pools.get(os.getpid())) is None:
            pool = self._pools[os.getpid()] = ThreadPoolExecutor(len(self._scratch), "native")
        assert batch.shape[1:] == self._input.shape
        out = np.empty((len(batch), *self._output.shape), np.float32)
        for image, result in zip(batch, out, strict=True):
            self._input[...] = image
            states = self._states.copy()
            try:
                # A pool takes no work once Python is exiting, and this thread then does it all.
                with suppress(RuntimeError):
                    for scratch in self._scratch[1:]:
                        pool.submit(self._work, states, scratch)
            finally:  # Even after an interrupt, no task may be left to write into the next image.
                self._work(states, self._scratch[0])
            result[...] = self._output
        return out

    def _work(self, states: NDArray[np.int32], scratch: NDArray[np.uint8]) -> None:
        """It returns when every task is done, so a thread that comes late touches nothing."""
        self._entry(self._table.ctypes.data, len(states), states.ctypes.data, scratch.ctypes.data)
