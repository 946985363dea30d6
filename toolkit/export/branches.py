"""Finds the sizes at which a traced network's code would have gone another way.

The tracer follows one path, notes each question that the code asked about a size, and writes a
graph that claims to take any. Such a graph may be right elsewhere too, which only running it shows.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from toolkit.spec import AXES, Shape, Spec

MOST_BRANCHES = 12
MOST_BATCH = 64


def branches(program: torch.export.ExportedProgram, spec: Spec) -> tuple[Shape, ...]:
    """For each question, the smallest shape that `spec` allows at which its answer changes."""
    (name,) = program.graph_signature.user_inputs
    traced = next(node for node in program.graph.nodes if node.name == name).meta["val"]
    sizes = {
        axis: size.node for axis in AXES if isinstance(size := traced.shape[axis], torch.SymInt)
    }
    if not sizes:
        return ()
    env = traced.fake_mode.shape_env
    symbols = {axis: size._expr for axis, size in sizes.items()}
    questions = [guard.expr for guard in env.guards]
    questions += [
        check.expr for checks in env.deferred_runtime_asserts.values() for check in checks
    ]
    shapes = sorted(
        _shapes(
            spec,
            tuple(map(int, (getattr(getattr(s, "node", None), "hint", s) for s in traced.shape))),
        ),
        key=math.prod,
    )
    found: list[Shape] = []
    for question in dict.fromkeys(questions):
        if not question.free_symbols or not question.free_symbols <= set(symbols.values()):
            continue
        holds = _as_function(question, symbols)
        if all(map(holds, found)):
            found += next(([shape] for shape in shapes if not holds(shape)), [])
    return tuple(found)


def _shapes(spec: Spec, traced: tuple[int, ...]) -> Iterator[Shape]:
    """Every batch, height, width and square, with the rest as traced."""
    batch, channels, height, width = traced
    for count in range(1, MOST_BATCH + 1) if spec.batch is None else ():
        yield count, channels, height, width
    for side in range(spec.min_side, spec.max_side + 1) if spec.size is None else ():
        for size in ((side, width), (height, side), (side, side)):
            yield spec.batch or 1, channels, *size


def _as_function(question: Any, symbols: dict[int, sympy.Symbol]) -> Callable[[Shape], bool]:
    def holds(shape: Shape) -> bool:
        values = {symbol: shape[axis] for axis, symbol in symbols.items()}
        try:
            return bool(sympy_interp(PythonReferenceAnalysis, values, question))
        except ZeroDivisionError:
            return False

    return holds
