"""How many threads a runtime on the CPU may use, and their end before a fork."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import psutil

from toolkit.errors import ToolkitError

# Each thread holds scratch memory for every layer.
MAX_THREADS = 16
MOST_ASKED = 1024
OMP_PAUSE_SOFT = 1
CGROUPS, OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_asked: ContextVar[int | None] = ContextVar("threads", default=None)


def check_threads(threads: int | None) -> None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MOST_ASKED):
        raise ToolkitError(f"{threads} threads are out of range.\nGive 1 to {MOST_ASKED}.")


@contextmanager
def using(threads: int | None) -> Iterator[None]:
    """What is started inside this block gets so many threads."""
    token = _asked.set(threads)
    try:
        yield
    finally:
        _asked.reset(token)


def thread_limit() -> int | None:
    """What the user or a container's quota allows, if either says."""
    if (asked := _asked.get()) is not None:
        return asked
    quota = _quota()
    return max(math.floor(quota), 1) if quota < _cores() else None


def thread_count() -> int:
    return thread_limit() or min(_cores(), MAX_THREADS)


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else MAX_THREADS
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _quota() -> float:
    """In cores: the least of this process's control group and of those above it."""
    groups = [Path()]
    with suppress(OSError):
        groups += [Path(line.partition(":/")[2]) for line in OWN_CGROUP.read_text().splitlines()]
    folders = {folder for group in groups for folder in (group, *group.parents)}
    least = math.inf
    for folder in folders:
        # Version 2 writes "max" for no quota, and version 1 writes -1.
        with suppress(OSError, ValueError):
            quota, period = map(int, (CGROUPS / folder / "cpu.max").read_text().split())
            least = min(least, quota / period)
        with suppress(OSError, ValueError):
            files = (CGROUPS / "cpu" / folder / f"cpu.cfs_{x}_us" for x in ("quota", "period"))
            quota, period = (int(file.read_text()) for file in files)
            least = min(least, quota / period) if quota > 0 else least
    return least


def _end_torch_threads() -> None:
    """GNU OpenMP's threads do not survive a fork, and a child would wait for them for ever.

    It starts them again when they are next needed.
    """
    if (extension := sys.modules.get("torch._C")) is not None:
        with suppress(AttributeError):  # This build has another thread library.
            ctypes.CDLL(extension.__file__).omp_pause_resource_all(OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_torch_threads)
