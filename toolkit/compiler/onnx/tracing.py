"""Traces a model into one self-contained ONNX graph."""

import re

import onnx
import onnx_ir as ir
import torch
from msgspec.structs import replace
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, DeduplicateHashedInitializersPass
from torch import nn

from toolkit.compiler.onnx import diagnostics
from toolkit.compiler.onnx.branches import branches
from toolkit.compiler.onnx.casts import shield_concats, sink_casts
from toolkit.compiler.onnx.quiet import quiet
from toolkit.compiler.onnx.regions import close_regions
from toolkit.compiler.passes import folding
from toolkit.compiler.passes.manager import rewrite
from toolkit.compiler.passes.quantization import QConfig
from toolkit.compiler.passes.windows import WindowedBlock
from toolkit.errors import ToolkitError, first_line
from toolkit.networks.contract import Contract
from toolkit.spec import AXES, INPUT, OUTPUT, Shape, Spec

OPSET = 20
# Convolutions take bf16 from here on.
BF16_OPSET = 22
IR_VERSION = 10


def export_graph(
    model: Contract,
    spec: Spec,
    *,
    for_cpu: bool,
    for_gpu: bool = False,
    few_nodes: bool = False,
    qconfig: QConfig | None = None,
) -> tuple[bytes, Spec]:
    """Rewrite `model` for the sizes in `spec` and trace it. The Spec gains the rewrites.

    `few_nodes` is for a runtime that launches a kernel for each node, and would lose by the
    division of attention that saves TensorRT memory.
    """
    shape = None if spec.size is None else spec.usual_shape
    module = rewrite(
        Contract(model.network, spec), shape, for_cpu=for_cpu, for_gpu=for_gpu, qconfig=qconfig
    )
    for part in module.modules():
        if isinstance(part, WindowedBlock):
            part.undivided = few_nodes
    unfolded = folding.WithoutFolds(module).eval()
    program = _export(module, unfolded)
    spec = module.spec
    if spec.size is None or spec.batch is None:
        assert program.exported_program is not None
        spec = replace(
            spec, branches=branches(program.exported_program, spec, _example_shape(spec))
        )
    if unfolded.met:
        spec = replace(spec, rewrites=(folding.NAME, *spec.rewrites))
    return _tidied(program).SerializeToString(), spec


def trace(model: Contract) -> onnx.ModelProto:
    """Export `model` as it is."""
    return _tidied(_export(model, model))


def _export(model: Contract, outer: nn.Module) -> torch.onnx.ONNXProgram:
    """Trace `outer`, which calls `model`. The sides and batch that it leaves open are dynamic."""
    spec = model.spec
    example = torch.zeros(_example_shape(spec))
    axes = {i: name for i, name in AXES.items() if (spec.size if i else spec.batch) is None}
    try:
        with quiet(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            program = torch.onnx.export(
                outer,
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
        *_, cause = diagnostics.causes(error)
        place, reason = diagnostics.locate(error, model.network), first_line(cause)
        if "data-dependent" in reason:
            reason = "its code asks about the pixels' values, which a graph cannot follow"
            step = "Write the choice with torch.where, or use --runtime torch."
        elif fixed := re.findall(r"static shape of \d+ for dimension .*\[(\d)\]", str(cause)):
            which = " and ".join(AXES[int(axis)] for axis in fixed)
            reason = f"its code makes a plain number of the {which}, so it is right at only one"
            step = f"Fix that with {'--batch' if fixed == ['0'] else '--res'}."
        raise ToolkitError(
            f"{spec.network} cannot be exported{place}: {reason}.\n{step}"
        ) from error
    assert program is not None
    return program


def _example_shape(spec: Spec) -> Shape:
    # The tracer would fix an axis whose example is 1, and tie axes whose examples are equal.
    height, width = spec.size or (5 * spec.min_side + 3, 7 * spec.min_side + 5)
    return spec.batch or 2, spec.channels, min(height, spec.max_side), min(width, spec.max_side)


def _tidied(program: torch.onnx.ONNXProgram) -> onnx.ModelProto:
    sink_casts(program.model)
    shield_concats(program.model)
    # The exporter records stack traces, and local paths with them.
    ClearMetadataAndDocStringPass()(program.model)
    # Folding leaves transposed views, which onnx-ir 1.0 cannot hash.
    for initializer in program.model.graph.initializers.values():
        tensor = initializer.const_value
        if type(tensor) is ir.Tensor and not tensor.numpy().flags.c_contiguous:
            initializer.const_value = ir.Tensor(
                tensor.numpy().copy(), tensor.dtype, name=tensor.name
            )
    DeduplicateHashedInitializersPass()(program.model)
    proto = program.model_proto
    graph = proto.graph
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.ClearField("metadata_props")
    # The exporter writes the output's sides as formulas of padding and cropping.
    graph.output[0].type.CopyFrom(graph.input[0].type)
    close_regions(proto)
    proto.ir_version = IR_VERSION
    return proto
