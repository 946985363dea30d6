"""Turns what `passes/markers.py` has marked into standard ONNX: metadata, and a Loop."""

import msgspec
import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from toolkit.artifacts import SWIN_KEY, SwinMark
from toolkit.compiler.passes.markers import DOMAIN, PICK, STACK, SWIN


def close_regions(model: onnx.ModelProto) -> None:
    """In place."""
    graph = model.graph
    for node in [node for node in graph.node if node.domain == DOMAIN]:
        if node.op_type == SWIN:
            _mark_swin(node)
        elif node.op_type == STACK:
            _make_loop(graph, node)
    for opset in [each for each in model.opset_import if each.domain == DOMAIN]:
        model.opset_import.remove(opset)


def _between(graph: onnx.GraphProto, first: str, last: str) -> list[NodeProto]:
    """The nodes that depend on the value `first`, and that `last` depends on."""
    after, found = {first}, []
    for node in graph.node:
        if after.intersection(node.input):
            after.update(node.output)
            found.append(node)
    before, kept = {last}, []
    for node in reversed(found):
        if before.intersection(node.output):
            before.update(node.input)
            kept.append(node)
    return kept[::-1]


def _mark_swin(marker: NodeProto) -> None:
    """Not as a model-local function, which OpenVINO cannot load."""
    result, *inputs = marker.input
    facts = {each.name: helper.get_attribute_value(each) for each in marker.attribute}
    marker.CopyFrom(helper.make_node("Identity", [result], marker.output, marker.name))
    marker.metadata_props.add(
        key=SWIN_KEY, value=msgspec.json.encode(SwinMark(inputs, **facts)).decode()
    )


def _make_loop(graph: onnx.GraphProto, stack: NodeProto) -> None:
    """A Loop without state."""
    pick = next(node for node in graph.node if (node.domain, node.op_type) == (DOMAIN, PICK))
    body = _between(graph, pick.output[0], stack.input[0])
    # A runtime multiplies in int8 only where it sees the weights being dequantised.
    read, constants = {n for node in body for n in node.input}, {t.name for t in graph.initializer}
    weights = [
        node
        for node in graph.node
        if node.op_type == "DequantizeLinear"
        and node.output[0] in read
        and node.input[0] in constants
    ]
    count, true, group, go, go_on = (
        f"{stack.output[0]}.{name}" for name in ("groups", "true", "group", "go", "go_on")
    )
    types = {value.name: value for value in graph.value_info}
    groups = types[stack.output[0]].type.tensor_type.shape.dim[0].dim_value
    graph.initializer.append(numpy_helper.from_array(np.array(groups, np.int64), count))
    graph.initializer.append(numpy_helper.from_array(np.array(True), true))
    first = [
        helper.make_node("Identity", [go], [go_on]),
        helper.make_node("Gather", [pick.input[0], group], pick.output, axis=0),
    ]
    inner = helper.make_graph(
        [*first, *weights, *body],
        stack.name,
        [_scalar(group, TensorProto.INT64), _scalar(go, TensorProto.BOOL)],
        [_scalar(go_on, TensorProto.BOOL), types[stack.input[0]]],
    )
    stack.CopyFrom(helper.make_node("Loop", [count, true], stack.output, stack.name, body=inner))
    moved = {name for node in (*first, *weights, *body) for name in node.output}
    for i in reversed(range(len(graph.node))):
        if graph.node[i].output[0] in moved:
            del graph.node[i]
    for i in reversed(range(len(graph.value_info))):
        if graph.value_info[i].name in moved:
            del graph.value_info[i]


def _scalar(name: str, kind: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, [])
