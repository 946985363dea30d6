"""Turns the groups of `rewrites.tables.map_groups` into standard ONNX Loop nodes."""

import copy

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

DOMAIN = "toolkit_loops"
PICK = "PickGroup"
STACK = "StackGroups"


def lower_to_loops(model: onnx.ModelProto) -> None:
    """Make the nodes between PICK and STACK the body of a Loop without state, in place."""
    graph = model.graph
    types = {value.name: value for value in graph.value_info}
    body: list[NodeProto] = []
    nodes: list[NodeProto] = []
    inside: set[str] = set()
    constants = {tensor.name for tensor in graph.initializer}
    # A runtime multiplies in int8 only where it sees the weights being dequantised.
    weights: dict[str, NodeProto] = {}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and constants.issuperset(node.input):
            weights[node.output[0]] = copy.copy(node)
        if (node.domain, node.op_type) == (DOMAIN, STACK):
            groups = types[node.output[0]].type.tensor_type.shape.dim[0].dim_value
            nodes.append(_loop(graph, node, body, groups, types[node.input[0]]))
            body = []
        elif node.domain == DOMAIN or inside.intersection(node.input):
            body += [weights[name] for name in node.input if name in weights]
            body.append(node)
            inside.update(node.output)
        else:
            nodes.append(copy.copy(node))
    used = {name for node in nodes for name in node.input}
    inside |= weights.keys() - used
    del graph.node[:]
    graph.node.extend(node for node in nodes if node.output[0] not in inside)
    del graph.value_info[:]
    graph.value_info.extend(value for name, value in types.items() if name not in inside)
    for opset in [opset for opset in model.opset_import if opset.domain == DOMAIN]:
        model.opset_import.remove(opset)


def _loop(
    graph: onnx.GraphProto,
    stack: NodeProto,
    body: list[NodeProto],
    groups: int,
    rows: ValueInfoProto,
) -> NodeProto:
    count, true, group, go, go_on = (
        f"{stack.output[0]}.{name}" for name in ("groups", "true", "group", "go", "go_on")
    )
    graph.initializer.append(numpy_helper.from_array(np.array(groups, np.int64), count))
    graph.initializer.append(numpy_helper.from_array(np.array(True), true))
    steps = [
        helper.make_node("Gather", [node.input[0], group], node.output, axis=0)
        if node.domain == DOMAIN
        else node
        for node in body
    ]
    inner = helper.make_graph(
        [helper.make_node("Identity", [go], [go_on]), *steps],
        stack.name,
        [_scalar(group, TensorProto.INT64), _scalar(go, TensorProto.BOOL)],
        [_scalar(go_on, TensorProto.BOOL), rows],
    )
    return helper.make_node("Loop", [count, true], stack.output, stack.name, body=inner)


def _scalar(name: str, kind: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, [])
