"""Traces a model into one self-contained ONNX graph."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import onnx
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, DeduplicateHashedInitializersPass

from toolkit.errors import ToolkitError, first_line
from toolkit.export.loops import lower_to_loops
from toolkit.networks.contract import Contract
from toolkit.spec import INPUT, OUTPUT

OPSET = 20
IR_VERSION = 10


def trace(model: Contract) -> onnx.ModelProto:
    """Export `model`; the sides and batch that its Spec leaves open are dynamic."""
    spec = model.spec
    # The tracer would fix an axis whose example is 1, and tie axes whose examples are equal.
    height, width = spec.size or (5 * spec.min_side + 3, 7 * spec.min_side + 5)
    example = torch.zeros(spec.batch or 2, spec.channels, height, width)
    axes = {0: "batch"} if spec.batch is None else {}
    axes |= {2: "height", 3: "width"} if spec.size is None else {}
    try:
        with _quiet(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            program = torch.onnx.export(
                model,
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                opset_version=OPSET,
                dynamic_shapes=(axes,) if axes else None,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        step = "Try a fixed size with --res." if spec.size is None else "Use --runtime torch."
        raise ToolkitError(
            f"{spec.network} cannot be exported: {first_line(error.__cause__ or error)}.\n{step}"
        ) from error
    assert program is not None
    # The exporter records stack traces, and local paths with them.
    ClearMetadataAndDocStringPass()(program.model)
    DeduplicateHashedInitializersPass()(program.model)
    proto = program.model_proto
    graph = proto.graph
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.ClearField("metadata_props")
    # The exporter writes the output's sides as formulas of padding and cropping.
    graph.output[0].type.CopyFrom(graph.input[0].type)
    lower_to_loops(proto)
    proto.ir_version = IR_VERSION
    return proto


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks about its own internals; verification decides whether it was right."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
