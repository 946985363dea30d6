"""Tidies the conversions around the layers that are in a reduced precision."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

FLOAT = ir.DataType.FLOAT
MOVES = {"Concat", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
ACTIVATIONS = {"Gelu", "LeakyRelu", "Relu"}
# bf16 is too coarse for a residual stream. Any other operator might overflow, and stays in fp32.
NARROW = {
    ir.DataType.BFLOAT16: MOVES | ACTIVATIONS,
    ir.DataType.FLOAT16: MOVES | ACTIVATIONS | {"Add", "LayerNormalization"},
}


def sink_casts(model: ir.Model) -> None:
    """Move each Cast to float32 past the operators in NARROW, until it meets a Cast back."""
    graph = model.graph
    wanted = _lead_to_casts(graph)
    for node in list(graph):
        floats = {i: x for i, x in enumerate(node.inputs) if x is not None and x.dtype == FLOAT}
        sources = {i: _before_cast(x) for i, x in floats.items()}
        first, output = sources.get(0), node.outputs[0]
        if first is None or first.dtype not in NARROW or output.is_graph_output():
            continue
        if node.op_type == "Cast" and output.dtype == first.dtype:
            ir.convenience.replace_all_uses_with(output, first)
        elif node.op_type in NARROW[first.dtype] and output in wanted[first.dtype]:
            if node.op_type == "LayerNormalization":
                for i in sources.keys() - {0}:
                    graph.insert_before(node, cast := _cast(floats[i], first.dtype))
                    sources[i] = cast.outputs[0]
            if all(
                source is not None and source.dtype == first.dtype for source in sources.values()
            ):
                for i, source in sources.items():
                    node.replace_input_with(i, source)
                uses = list(output.uses())
                output.type = ir.TensorType(first.dtype)
                graph.insert_after(node, cast := _cast(output, FLOAT))
                for user, i in uses:
                    user.replace_input_with(i, cast.outputs[0])
    RemoveUnusedNodesPass()(model)


def _lead_to_casts(graph: ir.Graph) -> dict[ir.DataType, set[ir.Value | None]]:
    """For each narrow type, the values that reach a Cast to it through operators in NARROW."""
    wanted: dict[ir.DataType, set[ir.Value | None]] = {dtype: set() for dtype in NARROW}
    for node in reversed(graph):
        output = node.outputs[0]
        for dtype, values in wanted.items():
            is_cast = node.op_type == "Cast" and output.dtype == dtype
            if is_cast or (node.op_type in NARROW[dtype] and output in values):
                values.update(node.inputs)
    return wanted


def _before_cast(value: ir.Value) -> ir.Value | None:
    producer = value.producer()
    return producer.inputs[0] if producer is not None and producer.op_type == "Cast" else None


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    output = ir.Value(type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[output])


# What OpenVINO may move a QuantizeLinear back through.
PASSABLE = {"Clip", "Div", "MaxPool", "Mul", "Pad", "Relu", "Reshape", "Resize", "Transpose"}


def shield_concats(model: ir.Model) -> None:
    """Put a Max that changes nothing between each Concat and a QuantizeLinear after it.

    OpenVINO would otherwise quantise the Concat's inputs, which 2026.5 then gets wrong.
    """
    graph = model.graph
    for node in list(graph):
        if node.op_type == "QuantizeLinear" and _follows_concat(source := node.inputs[0]):
            assert source is not None
            lowest = ir.node("Constant", [], {"value_float": float(np.finfo(np.float32).min)})
            shield = ir.node("Max", [source, lowest.outputs[0]])
            graph.insert_before(node, [lowest, shield])
            node.replace_input_with(0, shield.outputs[0])


def _follows_concat(value: ir.Value | None) -> bool:
    producer = None if value is None else value.producer()
    if producer is None or producer.op_type not in PASSABLE:
        return producer is not None and producer.op_type == "Concat"
    return _follows_concat(producer.inputs[0])
