"""Silences the exporter, which talks about its own internals, and nothing else in the process.

Verification decides whether it was right.
"""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any, TextIO, cast

LIBRARIES = ("torch", "onnx", "onnx_ir", "onnxscript")
# Their warnings are also put down to the parts of Python through which they were called.
WARNERS = rf"({'|'.join(LIBRARIES)}|copyreg|contextlib|typing_extensions|toolkit\.export)(\.|$)"


class _Stderr:
    """Drops the graphs that torch prints when it fails, and passes on all that others write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._thread = stream, threading.get_ident()
        self.active = True

    def write(self, text: str) -> int:
        writer = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if self.active and threading.get_ident() == self._thread and writer in LIBRARIES:
            return len(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def quiet() -> Iterator[None]:
    thread = threading.get_ident()

    def wanted(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.name.partition(".")[0] not in LIBRARIES

    # A handler sees the records of loggers that the exporter makes on its way, too.
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    with ExitStack() as stack:
        for handler in filter(None, [*handlers, logging.lastResort]):
            handler.addFilter(wanted)
            stack.callback(handler.removeFilter, wanted)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=WARNERS)
        stderr = _Stderr(sys.stderr)
        stack.callback(setattr, stderr, "active", False)
        stack.enter_context(redirect_stderr(cast(TextIO, stderr)))
        yield
