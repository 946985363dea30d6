"""Asks NVIDIA's plugin layer for our kernel as TensorRT's builder does, and prints the answers."""

import importlib
import json
import sys
from types import SimpleNamespace

import tensorrt_bindings as trt

from toolkit.compiler.tensorrt import plugin
from toolkit.gpu.driver import Gpu

creators = []
trt.get_plugin_registry = lambda: SimpleNamespace(
    register_creator=lambda creator, namespace: creators.append(creator),
    get_creator=lambda *name: creators[0],
)
sys.modules["tensorrt"] = trt
sys.modules["tensorrt.plugin"] = importlib.import_module("tensorrt_bindings.plugin")
plugin.gpu = lambda: Gpu("H100", "9.0")
plugin.register()


class Constant(int):
    """An expression of the builder's. Only the real one can make these."""

    def get_constant_value(self):
        return int(self)


class Integers(dict):
    nbSymExprs = 0


layer = sys.modules["tensorrt_bindings.plugin._tensor"]
trt.IDimensionExpr = Constant
trt.DimsExprs = lambda count: [None] * count
layer.SymExprImpl = lambda value: value._expr
builder = SimpleNamespace(constant=Constant, operation=lambda kind, a, b: Constant(a + b))

shapes = [(2, 16, 24, 64), (1, 832, 64), (640,), (4, 8, 64, 64), (2, 16, 24, 64)]
types = [trt.float16, trt.float16, trt.float32, trt.float16, trt.float16]
tensors = [trt.DynamicPluginTensorDesc() for _ in shapes]
for tensor, shape, dtype in zip(tensors, shapes, types, strict=True):
    tensor.desc.dims, tensor.desc.type = trt.Dims(shape), dtype
    tensor.desc.format = trt.TensorFormat.LINEAR

made = creators[0].create_plugin(
    plugin.OPERATOR,
    plugin.NAMESPACE,
    trt.PluginFieldCollection([]),
    trt.TensorRTPhase.BUILD,
    trt.QuickPluginCreationRequest.STRICT_AOT,
)
(dtype,) = made.get_output_data_types(types[:4], [len(shape) for shape in shapes[:4]])
expressions = [list(map(Constant, shape)) for shape in shapes[:4]]
(shape,) = made.get_output_shapes(expressions, [], builder)
made.set_tactic(0)
sizes, integers = SimpleNamespace(), Integers()
made.get_launch_params(expressions, tensors, 4, sizes, integers, builder)
descriptions = [tensor.desc for tensor in tensors]
name, ptx = made.get_kernel(descriptions[:4], descriptions[4:])
answers = {
    "output": [dtype.name, shape],
    "grid": [sizes.grid_x, sizes.grid_y, sizes.grid_z],
    "block": [sizes.block_x, sizes.block_y, sizes.block_z],
    "integers": list(integers.values()),
    "entry": f".entry {name}(".encode() in ptx and sizes.shared_mem > 0,
}
print(json.dumps(answers))
