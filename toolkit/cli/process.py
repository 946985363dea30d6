"""Settings of the whole process, which the Python functions leave to their caller."""

import ctypes
import gc
import platform

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def tune_for_pytorch() -> None:
    """For the commands that spend their time in tracing and in eager PyTorch."""
    # Tracing makes millions of objects that last, which each collection would visit again.
    gc.set_threshold(100_000)
    if platform.libc_ver()[0] == "glibc":
        # It hands each large tensor back to the kernel, which has to clear it again for the next.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
