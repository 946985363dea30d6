"""Reads an ONNX graph for one shape of input. What does not depend on the pixels is worked out."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import onnx
from onnx import helper, numpy_helper

from toolkit.artifacts import SWIN_KEY, SwinMark
from toolkit.compiler.native import graph
from toolkit.compiler.native.axes import Tensor
from toolkit.compiler.native.graph import Array, Extent, Node
from toolkit.compiler.native.operators import OPERATORS, swin_blocks
from toolkit.compiler.native.shuffles import MOVES, Shuffled
from toolkit.errors import NotCovered, first_line
from toolkit.spec import Shape

# Earlier ones give as attributes what these give as inputs.
FIRST_OPSET = 18
# An attribute at such a value is as good as absent.
NEUTRAL = {
    "auto_pad": "NOTSET",
    "keep_aspect_ratio_policy": "stretch",
    **dict.fromkeys(["antialias", "ceil_mode", "exclude_outside", "noop_with_empty_axes"], 0),
    **dict.fromkeys(["storage_order", "training_mode", "transA"], 0),
}


def read(model: onnx.ModelProto, shape: Shape) -> Node:
    """The output's node. Raises which names the first operator that is in the way."""
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    if opsets.get("", 0) < FIRST_OPSET:
        raise NotCovered(f"its opset is older than {FIRST_OPSET}")
    batch, channels, height, width = shape
    image = Tensor(Node(Extent(height, width, channels)), batch, tuple("nchw"))
    values: dict[str, Any] = {
        each.name: numpy_helper.to_array(each) for each in model.graph.initializer
    }
    values |= {"": None, model.graph.input[0].name: image}
    for node in _needed(model.graph):
        inputs = [values[name] for name in _inputs(node)]
        try:
            outputs = _apply(node, inputs, opsets)
            if any(node.output[len(outputs) :]):
                raise NotCovered("it has further outputs")
        # NumPy and the evaluator raise the others, on a graph whose shapes do not fit.
        except (NotCovered, ValueError, IndexError, TypeError, RuntimeError) as error:
            why = f", as {first_line(error)}" if error.args else ""
            raise NotCovered(f"there is no kernel for its {node.op_type}{why}") from None
        values.update(zip(node.output, outputs, strict=False))
    output = values[model.graph.output[0].name]
    if not isinstance(output, Tensor):
        raise NotCovered("its output is not a feature map")
    return graph.pointwise("Identity", output.as_("nchw"))


def _swin_mark(node: onnx.NodeProto) -> SwinMark | None:
    texts = (entry.value for entry in node.metadata_props if entry.key == SWIN_KEY)
    return next((msgspec.json.decode(text, type=SwinMark) for text in texts), None)


def _inputs(node: onnx.NodeProto) -> list[str]:
    """A mark leads past the nodes that it describes, so those are never read."""
    return mark.inputs if (mark := _swin_mark(node)) else list(node.input)


def _needed(whole: onnx.GraphProto) -> list[onnx.NodeProto]:
    names, nodes = {whole.output[0].name}, []
    for node in reversed(whole.node):
        if names.intersection(node.output):
            names.update(filter(None, _inputs(node)))
            nodes.append(node)
    return nodes[::-1]


def _apply(node: onnx.NodeProto, inputs: list[Any], opsets: dict[str, int]) -> list[Any]:
    if mark := _swin_mark(node):
        return [swin_blocks(*inputs, window=mark.window, shifts=mark.shifts, eps=mark.eps)]
    if node.domain or any(a.type == a.GRAPH for a in node.attribute):
        raise NotCovered
    if not any(isinstance(x, Tensor | Shuffled) for x in inputs):
        return _evaluate(node, inputs, opsets)
    first, *others = inputs
    if isinstance(first, Shuffled) and node.op_type == "Shape":
        return _evaluate(node, [first.places], opsets)
    if node.op_type not in MOVES or any(isinstance(x, Tensor | Shuffled) for x in others):
        return _translate(node, inputs)
    with suppress(NotCovered):
        return _translate(node, inputs)
    source, places = first if isinstance(first, Shuffled) else Shuffled.of(first)
    return [Shuffled(source, *_evaluate(node, [places, *others], opsets)).recognised()]


def _evaluate(node: onnx.NodeProto, inputs: list[Any], opsets: dict[str, int]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator  # It is slow to import, and not always needed.

    feeds = dict(zip(node.input, inputs, strict=True))
    return list(ReferenceEvaluator(node, opsets=opsets).run(None, feeds))


def _translate(node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
    if (operator := OPERATORS.get(node.op_type)) is None:
        raise NotCovered
    if any(isinstance(x, Shuffled) for x in inputs):
        raise NotCovered("its input is no longer a feature map")
    attributes = {each.name: _value(each) for each in node.attribute}
    attributes = {name: x for name, x in attributes.items() if NEUTRAL.get(name) != x}
    _check_call(operator, inputs, attributes)
    outputs = operator(*inputs, **attributes)
    return outputs if isinstance(outputs, list) else [outputs]


def _value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return (
        value.decode()
        if isinstance(value, bytes)
        else tuple(value)
        if isinstance(value, list)
        else value
    )


def _check_call(
    operator: Callable[..., Any], inputs: list[Any], attributes: dict[str, Any]
) -> None:
    signature = inspect.signature(operator)
    if unknown := attributes.keys() - signature.parameters.keys():
        raise NotCovered(f"it sets {min(unknown)}")
    try:
        bound = signature.bind(*inputs, **attributes)
    except TypeError:
        raise NotCovered("it leaves out an input or an attribute") from None
    for name, given in bound.arguments.items():
        wanted = signature.parameters[name].annotation
        for x in given if isinstance(given, tuple) else [given]:
            if wanted is Tensor and not isinstance(x, Tensor):
                raise NotCovered("it takes a constant in the place of a feature map")
            if wanted in (Array, Array | None) and isinstance(x, Tensor):
                raise NotCovered(f"its {name} depends on the image")
