"""Each CPU kernel against PyTorch, on random shapes. `execute` runs them between guard pages."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper

from native_code import TARGETS, execute, model_of, needs_native, run_node
from toolkit.compiler.native import graph, layers, reader
from toolkit.compiler.native.driver import compile_graph
from toolkit.compiler.native.lowering import Options
from toolkit.compiler.passes import attention
from toolkit.kernels.cpu.conv import Geometry
from toolkit.kernels.cpu.elementwise import FUNCTIONS
from toolkit.kernels.cpu.task import Result, compile_kernel
from toolkit.kernels.cpu.winograd import WinogradConvolution
from toolkit.networks.swin import SwinBlock
from toolkit.runtimes import processor

pytestmark = [needs_native]
on_each = pytest.mark.parametrize("isa", TARGETS)
in_each = pytest.mark.parametrize("int16", [False, True], ids=["fp32", "int16"])
WIDTHS = (1, 2, 3, 4, 5, 8, 12, 15, 16, 24, 32, 33, 40, 48, 64, 72)
EXTREMES = (0, -0.0, 1e-38, 1e-20, 1e-3, 0.5, 1, 5.4, 5.6, 20, 87, 100, 1e10, 3e38, np.inf, np.nan)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def image_of(x):
    return graph.Node(graph.Extent(*x.shape[2:], x.shape[1]))


def exact(*arrays):
    return [torch.from_numpy(array).double() for array in arrays]


def assert_close(found, expected, share):
    """To a share of the largest value."""
    assert found.shape == expected.shape
    assert np.abs(found - expected.numpy()).max() <= share * float(expected.abs().max())


def assert_nan_arrives(found, expected):
    """NaN may spread over a tile, but is never lost."""
    assert expected.isnan().any() and np.isnan(found[expected.isnan().numpy()]).all()


def random_convolution(rng):
    groups = int(rng.choice([1, 1, 1, 2, 3]))
    inputs, outputs = (int(rng.choice(WIDTHS)) * groups for _ in range(2))
    if rng.random() < 0.1:
        groups = outputs = inputs
    taps = rng.integers(1, 8, 2) if rng.random() < 0.4 else [rng.choice([1, 2, 3, 3, 3, 5])] * 2
    stride, dilation = (rng.integers(1, 4, 2) if rng.random() < 0.3 else (1, 1) for _ in range(2))
    sides = (np.array(taps) - 1) * dilation + rng.integers(1, 40, 2)
    x = normal(rng, rng.integers(1, 3), inputs, *sides) * 10.0 ** int(rng.integers(-9, 10))
    return x, outputs, groups, *([int(n) for n in each] for each in (taps, stride, dilation))


@on_each
@pytest.mark.parametrize("seed", range(40))
def test_convolutions(isa, seed):
    rng = np.random.default_rng(seed)
    x, outputs, groups, taps, stride, dilation = random_convolution(rng)
    weight = normal(rng, outputs, x.shape[1] // groups, *taps)
    bias = normal(rng, outputs) * x.std()
    top, left, bottom, right = pads = rng.integers(0, 5, 4).tolist()
    options = {"int16": seed % 2, "winograd": seed % 5 > 0, "isa": isa, "pads": pads}
    options |= {"strides": stride, "dilations": dilation, "group": groups}

    def expected():
        padded = F.pad(exact(x)[0], [left, right, top, bottom])
        return F.conv2d(padded, *exact(weight, bias), stride, 0, dilation, groups)

    assert_close(
        run_node("Conv", x, weight, bias, **options), expected(), 2e-3 if seed % 2 else 5e-5
    )
    x[:, 0, x.shape[2] // 2 :, x.shape[3] // 2 :] = np.nan
    assert_nan_arrives(run_node("Conv", x, weight, bias, **options), expected())


@on_each
@pytest.mark.parametrize("seed", range(12))
def test_transposed_convolutions(isa, seed):
    rng = np.random.default_rng(100 + seed)
    x, outputs, groups, taps, _, dilation = random_convolution(rng)
    stride = rng.integers(1, 4, 2).tolist() if seed % 3 else [1, 1]
    weight, bias = normal(rng, x.shape[1], outputs // groups, *taps), normal(rng, outputs) * x.std()
    cut, more = rng.integers(0, taps).tolist(), rng.integers(0, stride).tolist()
    options = {"strides": stride, "dilations": dilation, "group": groups, "output_padding": more}
    found = run_node("ConvTranspose", x, weight, bias, isa=isa, pads=cut * 2, **options)
    expected = F.conv_transpose2d(*exact(x, weight, bias), stride, cut, more, groups, dilation)
    assert_close(found, expected, 5e-5)


@on_each
@pytest.mark.parametrize(("channels", "taps"), [(128, 1), (64, 3), (74, 3), (1031, 1)])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e15])
def test_int16_cannot_overflow(isa, channels, taps, size):
    """The sum is largest where an input is parallel to the weights."""
    rng = np.random.default_rng(0)
    rows = np.vstack([np.ones(channels), np.eye(channels)[0], normal(rng, 126, channels)])
    weight = np.tile(np.float32(rows)[..., None, None], (taps, taps))
    x = np.float32(np.tile(np.vstack([rows, -rows]).T[None, :, None], (6, 1)).repeat(6, 3) * size)
    found = run_node("Conv", x, weight, isa=isa, int16=True)
    assert_close(found, F.conv2d(*exact(x, weight)), 2e-3)
    assert np.abs(found - run_node("Conv", x, weight, isa=isa)).max() > 0


@on_each
def test_int16_gives_no_finite_number_for_what_it_cannot_hold(isa):
    weight = np.ones((32, 32, 3, 3), np.float32)
    for value in (1e30, np.inf):
        x = np.full((1, 32, 4, 5), value, np.float32)
        assert not np.isfinite(run_node("Conv", x, weight, isa=isa, int16=True)).any()
    assert not run_node("Conv", np.zeros_like(x), weight, isa=isa, int16=True).any()


@on_each
@in_each
@pytest.mark.parametrize("seed", range(6))
def test_swin_blocks(isa, int16, seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    heads, size = (int(n) for n in rng.integers(1, [7, 14]))
    window, hidden = (8, 7, 4, 2, 5, 9)[seed], int(rng.integers(3, 90))
    width, shift = max(heads * size, 3 * heads), int(rng.integers(window)) * (seed != 2)
    block = SwinBlock(width, heads, window, shift, hidden).double().requires_grad_(False)
    for name, parameter in block.named_parameters():
        parameter += torch.randn_like(parameter) * (3 if "position" in name else 0.2)
    x = normal(rng, 2, width, *window * rng.integers(1, 4, 2))
    x[1] *= 10.0 ** int(rng.integers(-6, 7))
    x[0, :, 0, 0] = 0
    broken = x.copy()
    broken[:, 0, 0, 1] = np.nan
    expected, spoilt = (block(each.movedim(1, 3)).movedim(3, 1) for each in exact(x, broken))

    attention.fold(block)
    linear = (block.attn.qkv, block.attn.proj, block.fc1, block.fc2)
    node = graph.Swin(
        (image := image_of(x)).shape,
        (image,),
        layers=tuple((layer.weight.numpy(), layer.bias.numpy()) for layer in linear),
        position=block.attn.position_bias().numpy(),
        window=window,
        shift=shift,
        eps=block.norm1.eps,
    )
    for found, wanted in zip(execute(node, x, isa, int16=int16), expected, strict=True):
        assert_close(found, wanted, 2e-3 if int16 else 2e-5)
    assert_nan_arrives(execute(node, broken, isa, int16=int16), spoilt)


IN_PYTORCH = {
    "Identity": torch.clone,
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Neg": torch.neg,
    "Reciprocal": torch.reciprocal,
    "Abs": torch.abs,
    "Sqrt": torch.sqrt,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Clip": lambda x: x.clamp(-1, 5.5),
    "Relu": torch.relu,
    "PRelu": lambda x, y: torch.where(x < 0, x * y, x),
    "Exp": torch.exp,
    "Erf": torch.erf,
    "Gelu": lambda x: torch.where(x.abs() > 1e30, x.relu(), F.gelu(x)),
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Equal": torch.eq,
    "Not": torch.logical_not,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Where": lambda x, y: torch.where(x > 0, x, y),
}
OF_TWO = "Add Sub Mul Div Max Min PRelu Less LessOrEqual Greater GreaterOrEqual Equal And Or Where"


@on_each
@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementwise_functions(isa, name):
    values = np.float32([*EXTREMES, *np.negative(EXTREMES), *np.linspace(-9, 9, 71)])
    values = np.float32([0, 1]) if name in ("Not", "And", "Or") else values
    x = np.stack(np.meshgrid(values, values))[None]
    image = image_of(x)
    shape = image.shape._replace(channels=1)
    a, b = (graph.view(image, shape, (0, 0, channel)) for channel in (0, 1))
    operands = [a, b][: 1 + (name in OF_TWO.split())]
    expected = IN_PYTORCH[name](*torch.from_numpy(x).chunk(2, 1)[: len(operands)]).float()
    if name == "Where":
        operands.insert(0, graph.pointwise("Greater", a, 0))
    found = execute(graph.pointwise(name, *operands, *[-1, 5.5] * (name == "Clip")), x, isa)
    np.testing.assert_allclose(found, expected.numpy(), rtol=1e-5, atol=2e-6)


@on_each
@pytest.mark.parametrize("seed", range(5))
def test_resampling_pooling_and_sums(isa, seed):
    rng = np.random.default_rng(seed)
    x = normal(rng, 2, (1, 3, 8, 20, 37)[seed], *2 * rng.integers(3, 14, 2))
    x[1, 0, 2, 3], x[1, -1, 4, 1] = np.nan, 3e30
    t, pads = torch.from_numpy(x), rng.integers(0, 6, 4)
    size = rng.integers(1, 50, 2).tolist()
    sizes, both = (None, None, np.array([*x.shape[:2], *size])), np.array([2, 3])

    def same(expected, op, *constants, **attributes):
        found = run_node(op, x, *constants, isa=isa, **attributes)
        np.testing.assert_allclose(found[0], expected[0].numpy(), rtol=2e-5, atol=2e-5)
        assert np.isnan(found[1][expected[1].isnan().numpy()]).all()

    for mode, ours in {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}.items():
        same(F.pad(t, pads[[1, 3, 0, 2]].tolist(), mode), "Pad", pads, None, both, mode=ours)
    same(F.pad(t, (pads - 2)[[1, 3, 0, 2]].tolist()), "Pad", pads - 2, None, both)
    floor = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    same(F.interpolate(t, size), "Resize", *sizes, **floor)
    same(F.interpolate(t, size, mode="bilinear"), "Resize", *sizes, mode="linear")
    corners = {"coordinate_transformation_mode": "align_corners", "mode": "cubic"}
    same(F.interpolate(t, size, mode="bicubic", align_corners=True), "Resize", *sizes, **corners)
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1] * 4}
    same(F.max_pool2d(t, (3, 2), (2, 1), 1), "MaxPool", **window)
    same(F.avg_pool2d(t, (3, 2), (2, 1), 1), "AveragePool", count_include_pad=1, **window)
    same(F.pixel_unshuffle(t, 2), "SpaceToDepth", blocksize=2, mode="CRD")
    same(t[:, :, 1::3, 2:-1], "Slice", np.array([1, 2]), np.array([99, -1]), both, np.array([3, 1]))
    for axes in ([1], [2], [3], [1, 2, 3]):
        same(t.mean(axes, keepdim=True), "ReduceMean", np.array(axes))
    scale, bias = normal(rng, 2, x.shape[1])
    normed = F.instance_norm(t, None, None, *map(torch.from_numpy, (scale, bias)))
    same(normed, "InstanceNormalization", scale, bias)
    x = np.tile(x, (1, 4, 1, 1))
    same(F.pixel_shuffle(torch.from_numpy(x), 2), "DepthToSpace", blocksize=2, mode="CRD")


@on_each
@pytest.mark.parametrize("channels", [1, 5, 32])
def test_concatenation_and_broadcasting(isa, channels):
    x = normal(np.random.default_rng(0), 1, channels, 9, 11)
    image, t = image_of(x), torch.from_numpy(x)
    for axes, dims in {"c": [1], "h": [2], "w": [3], "hw": [2, 3], "hwc": [1, 2, 3]}.items():
        joined = graph.concat([layers.multiply(image, layers.total(image, axes)), image])
        expected = torch.cat([t * t.sum(dims, keepdim=True), t], 1).relu()
        assert_close(execute(graph.pointwise("Relu", joined), x, isa), expected, 1e-5)


def test_every_kernel_compiles_for_avx512(tiny_onnx):
    """It cannot run on every machine, and LLVM ends the process on what it cannot compile."""
    nodes = [helper.make_node("Conv", ["x", "w"], ["y"])]
    wide = model_of(nodes, {"w": np.ones((72, 40, 3, 3), np.float32)})
    for model, shape in ((wide, (1, 40, 9, 9)), (onnx.load(tiny_onnx), (1, 1, 33, 47))):
        options = Options(processor.AVX512, True, True)
        program, reduced = compile_graph(reader.read(model, shape), options, 2)
        assert reduced and b"avx512" in program


@pytest.mark.skipif(not shutil.which("objdump"), reason="binutils are not installed")
def test_avx512_multiplies_and_adds_int16_in_one_instruction(tmp_path):
    kernel = WinogradConvolution(
        Geometry((64,), 64, (3, 3), (1, 1), (1, 1)), 1, (4, 4), 24, True, 2, (Result(),)
    )
    (path := tmp_path / "kernel.o").write_bytes(
        compile_kernel(kernel, processor.AVX512).object_file
    )
    listing = subprocess.check_output(["objdump", "-d", path], text=True)
    assert "vpdpwssd" in listing and "vpmaddwd" not in listing


@pytest.mark.parametrize("fault", ["layout.right -= 1", "layout.spare = 0"])
def test_the_guard_pages_catch_an_overrun(fault):
    code = f"""
import numpy as np
from native_code import run_node
from toolkit.compiler.native import memory
lay_out = memory.lay_out
def short(maps, steps):
    layouts = lay_out(maps, steps)
    for layout in layouts.values():
        {fault}
    return layouts
memory.lay_out = short
run_node("Conv", np.ones((1, 8, 7, 7), "f4"), np.ones((8, 8, 3, 3), "f4"))
"""
    tests = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], cwd=tests, check=False)
    assert done.returncode == -signal.SIGSEGV


@on_each
def test_concatenation_of_views(isa):
    x = normal(np.random.default_rng(0), 1, 7, 9, 12)
    left = graph.view(image := image_of(x), graph.Extent(9, 6, 3), (0, 0, 2), (1, 2))
    right = graph.view(image, graph.Extent(9, 6, 7), (0, 5, 0))
    found = execute(graph.concat([left, right]), x, isa)
    np.testing.assert_array_equal(found, np.concatenate([x[:, 2:5, :, ::2], x[..., 5:11]], 1))
