"""Keeps OpenVINO from quantising the inputs of a Concat, which 2026.5 then gets wrong."""

import numpy as np
import onnx_ir as ir

# What it may move a QuantizeLinear back through.
PASSABLE = {"Clip", "Div", "MaxPool", "Mul", "Pad", "Relu", "Reshape", "Resize", "Transpose"}


def shield_concats(model: ir.Model) -> None:
    """Put a Max that changes nothing between each Concat and a QuantizeLinear after it."""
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
