"""Compiles a model to native code, in the fastest arithmetic that passes verification."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import onnx
from msgspec.structs import replace

from toolkit.compiler.backends import Target, build
from toolkit.compiler.native import reader
from toolkit.compiler.native.driver import compile_graph
from toolkit.compiler.native.graph import Node, Sum, Swin, in_order
from toolkit.compiler.native.lowering import Options
from toolkit.compiler.runners import program_runner, reference_of
from toolkit.datasets.samples import in_unit
from toolkit.errors import NotCovered, VerificationError, first_line
from toolkit.models import Model, shipped_graph
from toolkit.runtimes import NATIVE, PORTABLE, Batch, processor
from toolkit.runtimes.threads import thread_count
from toolkit.simulation.scenes import CLUTTER, phantom, scene
from toolkit.spec import FLOOR_HU, Budget, Precision, Reduction, Spec, Trial
from toolkit.validation import parity
from toolkit.validation.limits import VERIFIED_SHARE, Request, int16_budget

# int16 is verified on about so many pixels, in at most so many images.
PIXELS, MOST_IMAGES = 2**18, 8


def compile_verified(model: Model, spec: Spec, request: Request) -> tuple[bytes, Spec]:
    """Return an executable for the shape in `spec`, and its Spec. Raises NotCovered."""
    # An exported file stays in fp32, unless int16 is asked for.
    by_choice = model.kind == "module" and request.precision in (None, "auto")
    in_int16 = by_choice or request.precision == "int16"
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
        """Swin blocks round a tenth as much as convolutions, so they may pass where those fail."""
        options = Options(processor.chosen(), int16_convolutions=True, int16_swin=True)
        with ThreadPoolExecutor(1) as pool:  # LLVM compiles while the reference loads and runs.
            compiling = pool.submit(compile_graph, self._output, options, thread_count())
            answers = [self._reference.run(batch) for batch, _ in self._hard_images]
        try:
            return self._reduced(*compiling.result(), answers, budget)
        except VerificationError:
            if not any(isinstance(node, Swin) for node in in_order(self._output)):
                raise
        options = Options(processor.chosen(), int16_swin=True)
        return self._reduced(*compile_graph(self._output, options, thread_count()), answers, budget)

    def _reduced(
        self, program: bytes, kinds: list[str], answers: list[Batch], budget: Budget
    ) -> tuple[bytes, Spec]:
        if not kinds:
            raise NotCovered(f"{self._name} has no layer that gains from int16")
        layers: dict[str, Precision] = {f"{kind} {i + 1}": "int16" for i, kind in enumerate(kinds)}
        reduction = Reduction(budget=budget, data_slices=0, layers=layers, held_back={})
        spec = replace(self._spec, version=2, precision="int16", reduction=reduction)
        run, name = program_runner(program, spec, NATIVE, "cpu"), f"{self._name} in int16"
        for (batch, parts), expected in zip(self._hard_images, answers, strict=True):
            output = run(batch)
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
        options = Options(processor.chosen(), winograd=winograd)
        program, _ = compile_graph(self._output, options, thread_count())
        spec, runs = self._spec, {NATIVE: program_runner(program, self._spec, NATIVE, "cpu")}
        cases = {"phantom": in_unit(phantom(spec.usual_shape), spec), **self._empty_air()}
        parity.compare(self._name, runs, self._reference, cases, spec)
        return program, spec

    @cached_property
    def _hard_images(self) -> list[tuple[Batch, dict[str, slice]]]:
        """Each with the rows of its cases. Two share an image, since the reference is slow."""
        batch, channels, height, width = shape = self._spec.usual_shape
        half, images = height // 2, []
        for seed in range(min(math.ceil(PIXELS / math.prod(shape)), MOST_IMAGES)):
            crowded = scene((batch, channels, half, width), 3 * seed + 1, CLUTTER)
            body = phantom((batch, channels, height - half, width), seed)
            parts = {"crowded metal": slice(half), "phantom": slice(half, None)}
            images.append((in_unit(np.concatenate([crowded, body], 2), self._spec), parts))
        return images + [(air, {case: slice(None)}) for case, air in self._empty_air().items()]

    def _empty_air(self) -> dict[str, Batch]:
        """A norm over the whole image magnifies any rounding where the image is flat."""
        if not any(isinstance(node, Sum) for node in in_order(self._output)):
            return {}
        air = np.full(self._spec.usual_shape, FLOOR_HU, np.float32)
        return {"empty air": in_unit(air, self._spec)}
