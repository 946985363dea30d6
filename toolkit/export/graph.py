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
from toolkit.export.precision.casts import sink_casts
from toolkit.export.precision.concats import shield_concats
from toolkit.export.rewrites import rewrite
from toolkit.export.rewrites.products import Mix
from toolkit.networks.contract import Contract
from toolkit.spec import AXES, INPUT, OUTPUT, Spec

OPSET = 20
# Convolutions take bf16 from here on.
BF16_OPSET = 22
IR_VERSION = 10


def export_graph(
    model: Contract, spec: Spec, *, for_cpu: bool, mix: Mix | None = None
) -> tuple[bytes, Spec]:
    """Rewrite `model` for the sizes in `spec` and trace it. The Spec gains the rewrites."""
    shape = None if spec.size is None else spec.usual_shape
    module = rewrite(Contract(model.network, spec), shape, for_cpu=for_cpu, mix=mix)
    return trace(module).SerializeToString(), module.spec


def trace(model: Contract) -> onnx.ModelProto:
    """Export `model`; the sides and batch that its Spec leaves open are dynamic."""
    spec = model.spec
    # The tracer would fix an axis whose example is 1, and tie axes whose examples are equal.
    height, width = spec.size or (5 * spec.min_side + 3, 7 * spec.min_side + 5)
    example = torch.zeros(spec.batch or 2, spec.channels, height, width)
    axes = {i: name for i, name in AXES.items() if (spec.size if i else spec.batch) is None}
    try:
        with _quiet(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            program = torch.onnx.export(
                model,
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                opset_version=BF16_OPSET if "bf16" in spec.precisions else OPSET,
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
    sink_casts(program.model)
    shield_concats(program.model)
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
