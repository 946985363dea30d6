"""Feeds a model on the GPU from host or device memory, with transfers beside its work."""

import math
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from toolkit.gpu import arrays
from toolkit.gpu.arrays import View
from toolkit.gpu.driver import Cuda
from toolkit.gpu.finite import FiniteCheck
from toolkit.spec import Shape

IN_FLIGHT = 3
"""One batch goes up while one is computed and one comes down."""

Batch = NDArray[np.float32]


@dataclass(frozen=True)
class Bound:
    """A model whose `launch` queues one batch on `stream`, from `source` to `target`.

    The addresses never change, so a CUDA graph can hold them.
    """

    source: int
    target: int
    stream: int
    launch: Callable[[], None]


@dataclass
class _Slot:
    """One batch's way up and down. `result` is set until it has been taken out of `host`."""

    host: Batch
    device: int
    stream: int
    result: "Future[Batch] | None" = None


class Pipeline:
    """Runs what `bind` makes for batches of `shape`. Not thread-safe."""

    _bound: Bound

    def __init__(self, cuda: Cuda, shape: Shape, bind: Callable[[], Bound]) -> None:
        self._cuda, self._shape, self._size = cuda, shape, 4 * math.prod(shape)
        self._slots: deque[_Slot] = deque()
        self._check: FiniteCheck | None = None
        with cuda.current():
            self._event = cuda.event()
            self._bound = bind()

    def __del__(self) -> None:
        if sys.is_finalizing():
            return
        with self._cuda.current():
            if hasattr(self, "_bound"):
                for stream in (self._bound.stream, *(slot.stream for slot in self._slots)):
                    self._cuda.call("cuStreamSynchronize", stream)
                del self._bound  # Before the stream and memory that it uses.
            self._cuda.close()

    def run(self, batch: Batch) -> Batch:
        return self.submit(batch)()

    def submit(self, batch: Batch) -> Callable[[], Batch]:
        """Start on a host batch, which may change at once. Return what waits for its result."""
        cuda = self._cuda
        with cuda.current():
            slot = self._free_slot()
            np.copyto(slot.host, batch)
            # From here on the GPU may use the slot, even if a call below fails.
            result = slot.result = Future()
            cuda.copy(slot.device, slot.host.ctypes.data, self._size, slot.stream)
            with self._between([slot.stream]):
                self._compute(slot.device, slot.device, self._size)
            cuda.copy(slot.host.ctypes.data, slot.device, self._size, slot.stream)
        return partial(self._collect, slot, result)

    def enqueue(self, source: View, target: View, streams: Collection[int]) -> None:
        """Queue any number of images after what is on `streams`, and before what comes next."""
        with self._cuda.current():
            for array in (source, target):
                arrays.check_place(self._cuda, array)
            self._check = self._check or FiniteCheck(self._cuda, self._bound.stream)
            with self._between(streams):
                for start in range(0, source.size, self._size):
                    size = min(self._size, source.size - start)
                    self._compute(source.address + start, target.address + start, size)
                self._check.enqueue(target.address, math.prod(target.shape))

    def wait(self) -> bool:
        """Wait for what `enqueue` was given. Were its results all finite?"""
        with self._cuda.current():
            return self._check is None or self._check.passed()

    @contextmanager
    def _between(self, streams: Collection[int]) -> Iterator[None]:
        """Put the model's stream in line with `streams`, without making the host wait."""
        for stream in streams:
            self._follow(self._bound.stream, stream)
        try:
            yield
        finally:
            for stream in streams:
                self._follow(stream, self._bound.stream)

    def _follow(self, later: int, earlier: int) -> None:
        self._cuda.call("cuEventRecord", self._event, earlier)
        self._cuda.call("cuStreamWaitEvent", later, self._event, 0)

    def _compute(self, source: int, target: int, size: int) -> None:
        bound, copy, image = self._bound, self._cuda.copy, self._size // self._shape[0]
        copy(bound.source, source, size, bound.stream)
        # As on the host, a short batch is filled up with its last image.
        for start in range(size, self._size, image):
            copy(bound.source + start, source + size - image, image, bound.stream)
        bound.launch()
        copy(target, bound.target, size, bound.stream)

    def _free_slot(self) -> _Slot:
        """Take a free slot, a new one or, once it is done, the oldest."""
        cuda, slots = self._cuda, self._slots
        if len(slots) < IN_FLIGHT and (not slots or slots[0].result is not None):
            host = cuda.pinned(math.prod(self._shape)).reshape(self._shape)
            slots.appendleft(_Slot(host, cuda.memory(self._size), cuda.stream()))
        self._empty(slots[0])
        slots.rotate(-1)
        return slots[-1]

    def _collect(self, slot: _Slot, result: "Future[Batch]") -> Batch:
        if not result.done():
            with self._cuda.current():
                self._empty(slot)
        return result.result()

    def _empty(self, slot: _Slot) -> None:
        if slot.result is not None:
            self._cuda.call("cuStreamSynchronize", slot.stream)
            slot.result.set_result(slot.host.copy())
            slot.result = None
