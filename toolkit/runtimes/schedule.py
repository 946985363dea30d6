"""Runs the Loops of a rewritten graph with each core on its own iterations.

A runtime shares every operator among its threads, so each step of a layer reads what other cores
have just written, which is slow where they share no cache. Here one core takes a group of pixels
through a whole layer, and the cores meet once per layer.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx

from toolkit.runtimes import Batch
from toolkit.runtimes.plan import Copy, Piece, Plan
from toolkit.runtimes.threads import thread_count

Step = Callable[[], None]


class Schedule:
    """A runtime for one shape.

    `compile_piece(piece, threads)` returns a function that makes all of the piece's calls, each on
    one thread unless there is only one, and that does not return or raise while any is running.
    """

    def __init__(
        self, graph: bytes, compile_piece: Callable[[Piece, int], Step], workers: int = 1
    ) -> None:
        plan = Plan(onnx.load_from_string(graph))
        threads = thread_count()

        def prepare(step: Copy | Piece) -> Step:
            if isinstance(step, Copy):
                return partial(np.copyto, step.target, step.source)
            own = threads // workers
            return compile_piece(step, own if step.multiplies else min(own, len(step.calls)))

        with ThreadPoolExecutor(threads) as pool:
            self._steps = list(pool.map(prepare, plan.steps))
        # The compiled steps hold bare pointers into these.
        self._arrays = [step.calls for step in plan.steps if isinstance(step, Piece)]
        self._input, self._output = plan.input, plan.output

    def run(self, batch: Batch) -> Batch:
        np.copyto(self._input, batch)
        for step in self._steps:
            step()
        return self._output.copy()
