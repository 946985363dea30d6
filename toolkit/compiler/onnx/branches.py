"""Finds the sizes at which a traced network's code would have gone another way.

The tracer follows one path, notes each question that the code asked about a size, and writes a
graph that claims to take any. Such a graph may be right elsewhere too, which only running it shows.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from toolkit.errors import ToolkitError
from toolkit.spec import AXES, Shape, Spec

MOST_BATCH = 64


def branches(
    program: torch.export.ExportedProgram, spec: Spec, example: Shape
) -> tuple[Shape, ...]:
    """For each question, the smallest shape and the smallest square at which its answer changes."""
    (name,) = program.graph_signature.user_inputs
    traced = next(node for node in program.graph.nodes if node.name == name).meta["val"]
    env, sizes = traced.fake_mode.shape_env, traced.shape
    symbols = {i: sizes[i].node._expr for i in AXES if isinstance(sizes[i], torch.SymInt)}
    checks = [*env.guards, *(c for each in env.deferred_runtime_asserts.values() for c in each)]
    questions = [check.expr for check in checks]
    for axis, symbol in symbols.items():
        bounds = env.bound_sympy(symbol)
        # Beyond it lie further questions that were never asked, and images too large to try.
        if axis and bounds.upper < spec.max_side:
            raise ToolkitError(
                f"{spec.network} would be right only up to a {AXES[axis]} of {bounds.upper}, above "
                "which its code does something else.\nExport it for one size with --res."
            )
        questions += [symbol >= bounds.lower, symbol <= min(bounds.upper, spec.max_side)]

    def holds(question: Any, shape: Shape) -> bool:
        values = {symbol: shape[axis] for axis, symbol in symbols.items()}
        try:
            return bool(sympy_interp(PythonReferenceAnalysis, values, question))
        except ZeroDivisionError:
            return False

    shapes = sorted(_shapes(spec, example), key=math.prod)
    squares = [shape for shape in shapes if shape[2] == shape[3]]
    found: list[Shape] = []
    for question in dict.fromkeys(questions):
        if not question.free_symbols or not question.free_symbols <= set(symbols.values()):
            continue
        for among in (shapes, squares):
            if all(holds(question, shape) for shape in found if shape in among):
                found += next(([shape] for shape in among if not holds(question, shape)), [])
    return tuple(found)


def _shapes(spec: Spec, example: Shape) -> Iterator[Shape]:
    """Every batch, height, width and square, with the rest as in the `example`."""
    _, channels, height, width = example
    for count in range(1, MOST_BATCH + 1) if spec.batch is None else ():
        yield count, channels, height, width
    for side in range(spec.min_side, spec.max_side + 1) if spec.size is None else ():
        for size in ((side, width), (height, side), (side, side)):
            yield spec.batch or 1, channels, *size
