"""Turns an fp16 or bf16 graph into an fp32 one that rounds, overflows and underflows alike.

A CPU runtime without such arithmetic computes the graph in fp32, which hides all three.
"""

from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from toolkit.compiler.onnx.casts import MOVES

FORMATS: dict[int, Any] = {
    TensorProto.FLOAT16: np.float16,
    TensorProto.BFLOAT16: ml_dtypes.bfloat16,
}


def simulated(content: bytes) -> bytes:
    model = onnx.load_from_string(content)
    _widen(model.graph, {})
    return bytes(model.SerializeToString())


def _widen(graph: GraphProto, narrow: dict[str, int]) -> None:
    """`narrow` gives the type that each tensor in fp16 or bf16 had."""
    for tensor in graph.initializer:
        if tensor.data_type in FORMATS:
            narrow[tensor.name] = tensor.data_type
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for value in graph.value_info:
        if value.type.tensor_type.elem_type in FORMATS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    nodes = []
    for node in list(graph.node):
        nodes.append(node)
        kind = narrow.get(node.input[0]) if node.input and node.op_type != "Shape" else None
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _widen(attribute.g, narrow)
            elif node.op_type == "Cast" and attribute.name == "to":
                kind = attribute.i if attribute.i in FORMATS else None
                attribute.i = TensorProto.FLOAT if kind else attribute.i
        if kind is not None:
            narrow |= dict.fromkeys(node.output, kind)
            if node.op_type not in MOVES:
                nodes += _rounding(node, kind)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _rounding(node: NodeProto, kind: int) -> list[NodeProto]:
    """Rename the node's output, and return the nodes that round it to the old name."""
    name, limits = node.output[0], ml_dtypes.finfo(FORMATS[kind])
    nodes: list[NodeProto] = []
    x = node.output[0] = f"{name}.exact"

    def op(op_type: str, *inputs: str | float) -> str:
        names = [each if isinstance(each, str) else number(each) for each in inputs]
        nodes.append(helper.make_node(op_type, names, [f"{name}.{len(nodes)}"]))
        return str(nodes[-1].output[0])

    def number(value: float) -> str:
        op("Constant")
        nodes[-1].attribute.append(helper.make_attribute("value_float", value))
        return str(nodes[-1].output[0])

    # Veltkamp's splitting keeps the leading bits. Runtimes would drop a pair of Casts.
    spread = op("Mul", x, 2.0 ** (23 - limits.nmant) + 1)
    rounded = op("Sub", spread, op("Sub", spread, x))
    if kind == TensorProto.FLOAT16:  # bf16 has the range of fp32.
        step, size = float(limits.smallest_subnormal), op("Abs", rounded)
        subnormal = op("Mul", op("Round", op("Mul", x, 1 / step)), step)
        rounded = op("Where", op("Less", size, float(limits.tiny)), subnormal, rounded)
        op(
            "Where",
            op("Greater", size, float(limits.max)),
            op("Div", x, op("Sub", size, size)),
            rounded,
        )
    nodes[-1].output[0] = name
    return nodes
