"""Finds NaN and infinity in device memory, so that results need not come to the host for that."""

import ctypes
from pathlib import Path

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.gpu.driver import Cuda

THREADS = 256
# PTX, which the driver compiles: running an engine needs neither Triton nor torch.
SOURCE = Path(__file__).with_suffix(".ptx").read_text("ascii")


class FiniteCheck:
    """Checks on `stream`. It first proves on this GPU that it tells good values from bad."""

    def __init__(self, cuda: Cuda, stream: int) -> None:
        self._cuda, self._stream = cuda, stream
        self._kernel = cuda.kernel(SOURCE, "find_nonfinite")
        self._flag, sample = np.split(cuda.pinned(2 + THREADS), [1])
        self._flag[:] = sample[:] = 0
        for last in (1.0, np.nan, -np.inf):
            sample[-1] = last
            self.enqueue(sample.ctypes.data, len(sample))
            if self.passed() != np.isfinite(last):
                raise ToolkitError(
                    "The check for NaN does not work on this GPU.\nGive NumPy arrays instead."
                )

    def enqueue(self, address: int, count: int) -> None:
        arguments = ((address, count, self._flag.ctypes.data), (ctypes.c_ulonglong,) * 3)
        sizes = (-(-count // THREADS), 1, 1, THREADS, 1, 1)
        self._cuda.call("cuLaunchKernel", self._kernel, *sizes, 0, self._stream, arguments, 0)

    def passed(self) -> bool:
        """Wait for the stream. Were all values finite since the last call?"""
        self._cuda.call("cuStreamSynchronize", self._stream)
        found, self._flag[0] = self._flag[0], 0
        return not found
