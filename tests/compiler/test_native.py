"""The native compiler on whole graphs: what it reads, fuses, schedules and refuses."""

import msgspec
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator
from torch import nn

from helpers import max_error, reference
from native_code import TARGETS, execute, model_of, needs_native
from toolkit.compiler.native import graph, layers, reader
from toolkit.compiler.native.driver import compile_graph
from toolkit.compiler.native.fusion import fuse
from toolkit.compiler.native.lowering import Options, takes_epilogue
from toolkit.compiler.onnx.tracing import export_graph
from toolkit.errors import NotCovered
from toolkit.models import resolve
from toolkit.runtimes import native, processor
from toolkit.runtimes.torch import Eager
from toolkit.simulation.scenes import phantom

pytestmark = needs_native


class Everything(nn.Module):
    """A U-Net with as many kinds of layer as fit."""

    multiple = 4

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Conv2d(4, 12, 3, padding=1, padding_mode="reflect")
        self.down = nn.Sequential(
            *(nn.MaxPool2d(2), nn.Conv2d(12, 40, 3, padding="same"), nn.GroupNorm(4, 40), nn.ELU()),
            *(nn.Conv2d(40, 40, 5, padding=2, groups=40), nn.InstanceNorm2d(40), nn.SiLU()),
            *(nn.Conv2d(40, 80, 3, padding=2, dilation=2), nn.BatchNorm2d(80), nn.PReLU(80)),
        )
        self.mix = nn.Sequential(nn.LayerNorm(40), nn.Linear(40, 40), nn.GELU("tanh"))
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 40))
        self.up = nn.ConvTranspose2d(40, 6, 4, 2, 1)
        self.tail = nn.Sequential(nn.Conv2d(68, 4, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, image):
        skip = self.head(F.pixel_unshuffle(image, 2))
        skip = skip.unflatten(1, (3, 4)).transpose(1, 2).flatten(1, 2)
        a, b = self.down(skip).chunk(2, 1)
        x = self.mix((a * b).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        x = x * self.excite(x).sigmoid()[..., None, None]
        grown = self.up(x), F.interpolate(x, scale_factor=2, mode="bilinear"), F.pixel_shuffle(x, 2)
        return image + 0.1 * self.tail(torch.cat([skip, *grown], 1))


@pytest.fixture(scope="module")
def everything():
    model = resolve(Everything(), {"range": (-1024, 3071)}).module
    return model, onnx.load_from_string(export_graph(model, model.spec, for_cpu=False)[0])


@pytest.mark.parametrize("isa", TARGETS)
@pytest.mark.parametrize("shape", [(1, 1, 16, 16), (2, 1, 37, 101)])
def test_a_network_of_many_layers_equals_pytorch(everything, isa, shape):
    model, exported = everything
    image = phantom(shape)
    expected = Eager(model).run(image)
    assert max_error(expected, image) > 5
    assert max_error(execute(reader.read(exported, shape), image, isa), expected) < 0.01


@pytest.mark.parametrize("isa", TARGETS)
def test_the_result_does_not_depend_on_the_threads(tiny, tiny_onnx, isa):
    image = phantom((1, 1, 203, 70))
    output = reader.read(onnx.load(tiny_onnx), image.shape)
    first, *others = (execute(output, image, isa, int16=True, threads=n) for n in (1, 2, 7))
    assert max_error(first, reference(tiny, image)) < 0.5
    assert all((other == first).all() for other in others)


def test_any_order_that_the_tasks_allow_gives_the_same_result(tiny_onnx):
    """One thread takes the tasks in random orders, which many threads might only seldom hit."""
    image = phantom((1, 1, 150, 40))
    output = reader.read(onnx.load(tiny_onnx), image.shape)
    program, _ = compile_graph(output, Options(processor.chosen()), 4)
    loaded = native.Loaded(msgspec.msgpack.decode(program, type=native.Executable), 1)
    expected, count = loaded.run(image), len(loaded._states)
    table, start = loaded._table, loaded._table.ctypes.data
    tasks = table[: 5 * count].reshape(count, 5)
    followers = [table[(at - start) // 8 :][:n] for at, n in tasks[:, 3:]]
    for seed in range(5):
        order = np.random.default_rng(seed).permutation(count)
        tasks[:], loaded._states = tasks[order], loaded._states[order]
        for each in followers:
            each[:] = order.argsort()[each]
        loaded.run(np.zeros_like(image))
        assert (loaded.run(image) == expected).all()


def stack(height, depth=6):
    x = graph.Node(graph.Extent(height, 256, 1))
    for inputs, outputs in zip([1] + [32] * depth, [32] * depth + [1], strict=True):
        x = graph.conv(layers.pad(x, [1] * 4), np.ones((outputs, inputs, 3, 3), np.float32))
        x = graph.pointwise("Relu", layers.add(x, np.arange(outputs)))
    return x


def test_only_a_band_of_each_map_is_held():
    def held(height):
        program, _ = compile_graph(stack(height), Options(processor.chosen()), 2)
        return sum(msgspec.msgpack.decode(program, type=native.Executable).sizes)

    assert held(2048) - held(1024) < 1024 * 256 * 32 * 4 / 8
    assert len(fuse(stack(64), takes_epilogue)) == 8


@pytest.mark.parametrize("seed", range(12))
def test_crops_and_pads_in_any_order(seed):
    """Padding must not bring back what a crop took away."""
    rng = np.random.default_rng(seed)
    nodes, constants = [], {"axes": [2, 3], "end": [99, 99], "w": np.ones((1, 2, 3, 3), "f4")}
    for i in range(4):
        source = f"v{i}" if i else "x"
        if rng.random() < 0.7:
            constants[f"c{i}"] = rng.integers(0, 3, 4)
            nodes.append(make_node("Pad", [source, f"c{i}", "", "axes"], [f"v{i + 1}"]))
        else:
            constants |= {f"c{i}": rng.integers(0, 3, 2), f"s{i}": rng.integers(1, 3, 2)}
            constants[f"e{i}"] = rng.choice([99, -1, -2], 2)
            inputs = [source, f"c{i}", f"e{i}", "axes", f"s{i}"]
            nodes.append(make_node("Slice", inputs, [f"v{i + 1}"]))
    model = model_of([*nodes, make_node("Conv", ["v4", "w"], ["y"], pads=[1] * 4)], constants)
    x = rng.standard_normal((1, 2, 70, 77), np.float32)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    assert max_error(execute(reader.read(model, x.shape), x), expected) < 1e-5


@pytest.mark.parametrize(
    ("node", "constant", "reason"),
    [
        (make_node("Softmax", ["x"], ["y"]), 0, "no kernel for its Softmax$"),
        (make_node("Conv", ["x", "x"], ["y"]), 0, "its weight depends on the image"),
        (make_node("Add", ["x", "c"], ["y"]), np.ones((4, 4), "f4"), "differ in what their axes"),
        (make_node("Add", ["x", "c"], ["y"]), np.ones(4, "f4"), "differ in what their axes"),
        (make_node("ReduceMean", ["x", "c"], ["y"]), [0], "mixes the images of a batch"),
        (make_node("Concat", ["x", "x"], ["y"], axis=2), 0, "does not act along the channels"),
        (make_node("MatMul", ["x", "c"], ["y"]), np.eye(4), "does not act along the channels"),
        (make_node("Transpose", ["x"], ["y"], perm=[0, 1, 3, 2]), 0, "not in the order NCHW"),
        (make_node("Reshape", ["x", "c"], ["y"]), [4, 2, 2, 16], "not a feature map"),
        (make_node("MaxPool", ["x"], ["y"], kernel_shape=[3, 3], ceil_mode=1), 0, "sets ceil_mode"),
        (make_node("Cast", ["x"], ["y"], to=onnx.TensorProto.INT32), 0, "another type"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_what_it_does_not_cover_is_refused_with_the_reason(node, constant, reason):
    with pytest.raises(NotCovered, match=reason):
        reader.read(model_of([node], {"c": constant}), (4, 4, 4, 4))


def test_code_may_be_loaded_at_any_distance_from_its_constants(tiny_onnx):
    """LLVM ends the process if a relocation overflows, which takes a crowded address space."""
    output = reader.read(onnx.load(tiny_onnx), (1, 1, 32, 32))
    program, _ = compile_graph(output, Options(processor.chosen()), 1)
    kinds = set()
    for code in msgspec.msgpack.decode(program, type=native.Executable).objects:
        for section in native.llvm.ObjectFileRef.from_data(code).sections():
            if (section.name() or b"").startswith(b".rela"):
                kinds.update(np.frombuffer(section.data(), "<u4")[2::6].tolist())
    assert kinds == {1}  # R_X86_64_64
