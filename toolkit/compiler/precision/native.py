"""Compiles a model to native code, in the fastest arithmetic that passes verification."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx
from msgspec.structs import replace

from toolkit.compiler.backends import Target, build
from toolkit.compiler.native import reader
from toolkit.compiler.native.driver import compile_graph
from toolkit.compiler.native.graph import Node, Sum, in_order
from toolkit.compiler.native.lowering import Options
from toolkit.compiler.runners import program_runner, reference_of
from toolkit.datasets.samples import in_unit
from toolkit.errors import NotCovered, VerificationError, first_line
from toolkit.models import Model, shipped_graph
from toolkit.runtimes import NATIVE, PORTABLE, Batch, processor
from toolkit.runtimes.threads import thread_count
from toolkit.simulation.scenes import CLUTTER, phantom, scene
from toolkit.spec import FLOOR_HU, Budget, Reduction, Spec, Trial
from toolkit.validation import parity
from toolkit.validation.limits import VERIFIED_SHARE, Request, int16_budget

# int16 is verified on about so many pixels, in at most so many images.
PIXELS, MOST_IMAGES = 2**18, 8


def compile_verified(model: Model, spec: Spec, request: Request) -> tuple[bytes, Spec]:
    """Return an executable for the shape in `spec`, and its Spec. Raises NotCovered."""
    # An exported file stays in fp32, unless int16 is asked for.
    in_int16 = request.reduces or (request.precision is None and model.kind == "module")
    source = shipped_graph(model) or model
    # OpenVINO takes this same graph, if it comes to that.
    graph, spec = build(source, spec, Target.at(PORTABLE, "cpu"))
    try:
        output = reader.read(onnx.load_from_string(graph), spec.usual_shape)
    except NotCovered as error:
        step = f"Use --runtime {PORTABLE}."
        raise NotCovered(f"{NATIVE} cannot run {model.name}: {error}.\n{step}") from None
    compiler = _Compiler(model.name, output, spec, reference_of(source))
    if not in_int16:
        return compiler.in_fp32()
    budget = request.budget(spec) if request.reduces else int16_budget(spec)
    try:
        return compiler.in_int16(budget)
    except (NotCovered, VerificationError) as error:
        if request.precision == "int16":
            step = "Drop --precision, or give a larger --max-error."
            raise type(error)(f"{first_line(error)}.\n{step}") from None
        lost = None if isinstance(error, NotCovered) else Trial("int16", None, first_line(error))
    program, spec = compiler.in_fp32()
    if lost is None:
        return program, spec
    reduction = Reduction(budget=budget, data_slices=0, layers={}, held_back={}, trials=(lost,))
    return program, replace(spec, version=2, reduction=reduction)


class _Compiler:
    def __init__(self, name: str, output: Node, spec: Spec, reference: parity.Reference) -> None:
        self._name, self._output, self._spec, self._reference = name, output, spec, reference

    def in_int16(self, budget: Budget) -> tuple[bytes, Spec]:
        program, kinds = self._compile(int16=True)
        if not kinds:
            raise NotCovered(f"{self._name} has no layer that is wide enough for int16")
        counts = Counter(kinds).items()
        layers = {f"{kind} {i + 1}": "int16" for kind, count in counts for i in range(count)}
        reduction = Reduction(budget=budget, data_slices=0, layers=layers, held_back={})  # type: ignore[arg-type]
        spec = replace(self._spec, version=2, precision="int16", reduction=reduction)
        run, name = program_runner(program, spec, NATIVE, "cpu"), f"{self._name} in int16"
        for batch, parts in self._hard_images():
            output, expected = run(batch), self._reference.run(batch)
            for case, rows in parts.items():
                pair = output[:, :, rows], expected[:, :, rows]
                parity.check(name, case, *pair, spec, budget.times(VERIFIED_SHARE))
        return program, spec

    def in_fp32(self) -> tuple[bytes, Spec]:
        """Winograd's form rounds several times as much as the direct one, which may matter."""
        try:
            return self._exact(winograd=True)
        except VerificationError:
            return self._exact(winograd=False)

    def _exact(self, *, winograd: bool) -> tuple[bytes, Spec]:
        program, _ = self._compile(winograd=winograd)
        spec, runs = self._spec, {NATIVE: program_runner(program, self._spec, NATIVE, "cpu")}
        cases = {"phantom": in_unit(phantom(spec.usual_shape), spec), **self._empty_air()}
        parity.compare(self._name, runs, self._reference, cases, spec)
        return program, spec

    def _compile(self, **choices: bool) -> tuple[bytes, list[str]]:
        return compile_graph(self._output, Options(processor.chosen(), **choices), thread_count())

    def _hard_images(self) -> Iterator[tuple[Batch, dict[str, slice]]]:
        """Each with the rows of its cases. Two share an image, since the reference is slow."""
        batch, channels, height, width = shape = self._spec.usual_shape
        half = height // 2
        for seed in range(min(math.ceil(PIXELS / math.prod(shape)), MOST_IMAGES)):
            crowded = scene((batch, channels, half, width), 3 * seed + 1, CLUTTER)
            body = phantom((batch, channels, height - half, width), seed)
            parts = {"crowded metal": slice(half), "phantom": slice(half, None)}
            yield in_unit(np.concatenate([crowded, body], 2), self._spec), parts
        for case, air in self._empty_air().items():
            yield air, {case: slice(None)}

    def _empty_air(self) -> dict[str, Batch]:
        """A norm over the whole image magnifies any rounding where the image is flat."""
        if not any(isinstance(node, Sum) for node in in_order(self._output)):
            return {}
        air = np.full(self._spec.usual_shape, FLOOR_HU, np.float32)
        return {"empty air": in_unit(air, self._spec)}
