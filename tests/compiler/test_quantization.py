"""Graphs in a given mix of precisions compute what PyTorch's model of that mix does."""

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx.reference import ReferenceEvaluator

import user_models
from helpers import contract, max_error, needs, tiny_network
from toolkit.compiler.onnx.emulation import FORMATS, simulated
from toolkit.compiler.onnx.tracing import export_graph
from toolkit.compiler.passes.manager import folded, rewrite
from toolkit.compiler.passes.quantization import Arithmetic
from toolkit.compiler.precision.calibration import calibrate
from toolkit.compiler.runners import cpu_runners, graph_runner
from toolkit.runtimes import openvino
from toolkit.runtimes.torch import Eager
from toolkit.simulation.scenes import scene
from toolkit.spec import Budget, Reduction

IMAGE = scene((2, 1, 100, 150), 1)


def rms(error):
    return np.sqrt(np.mean(error**2))


def mix_for(model, precision, *, for_cpu=False, keep=("head", "tail")):
    attention = "fp32" if for_cpu or precision == "int8" else precision
    return {
        name: Arithmetic(
            precision, statistics.int8_reach(), for_cpu and statistics.low.min() >= 0, attention
        )
        for name, statistics in calibrate(folded(model), [IMAGE]).items()
        if name not in keep
    }


def exported(model, mix, size, *, for_cpu=False):
    layers = {name: arithmetic.precision for name, arithmetic in mix.items()}
    reduction = Reduction(budget=Budget(1, 1, 1), data_slices=0, layers=layers, held_back={})
    spec = replace(model.spec, size=size, batch=size and 2, reduction=reduction)
    graph, spec = export_graph(model, spec, for_cpu=for_cpu, qconfig=mix)
    onnx.checker.check_model(graph, full_check=True)
    return graph, spec


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
@pytest.mark.parametrize(
    ("network", "size"),
    [(user_models.Small, None), (tiny_network, None), (tiny_network, (100, 150))],
)
def test_a_graph_errs_as_much_as_its_simulation_in_pytorch(network, size, precision):
    model = contract(network())
    mix, expected = mix_for(model, precision), Eager(model).run(IMAGE)
    predicted = rms(Eager(rewrite(model, None, for_cpu=False, qconfig=mix)).run(IMAGE) - expected)
    assert 1e-4 < predicted < 0.1 * rms(expected - IMAGE)
    graph, spec = exported(model, mix, size)
    for run in cpu_runners(graph, spec).values():
        assert 0.5 * predicted < rms(run(IMAGE) - expected) < 2 * predicted
    if precision == "fp16":
        assert rms(graph_runner(graph, spec, "onnxruntime")(IMAGE) - expected) < 2 * predicted


@pytest.mark.parametrize(
    ("arguments", "precision", "keep"),
    [
        ({"nc": 2}, "int8", ()),
        ({"nt": 0}, "int8", ("stages.2.convs.0.conv1", "stages.1.convs.0.conv2", "stages.1.fuse")),
        pytest.param({}, "bf16", (), marks=needs("bf16")),
    ],
)
def test_the_cpu_rewrites_keep_a_mix_and_its_error(arguments, precision, keep):
    model = contract(tiny_network(**arguments))
    mix = mix_for(model, precision, for_cpu=True, keep=("head", "tail", *keep))
    expected = Eager(model).run(IMAGE)
    predicted = Eager(rewrite(model, None, for_cpu=True, qconfig=mix)).run(IMAGE) - expected
    for run in cpu_runners(*exported(model, mix, (100, 150), for_cpu=True)).values():
        error = run(IMAGE) - expected
        assert 0.5 * rms(predicted) < rms(error) < 2 * rms(predicted)
        assert np.abs(error).max() < 3 * np.abs(predicted).max()


def test_openvino_really_multiplies_the_reduced_layers_in_int8(monkeypatch):
    compiled, compile_graph = [], openvino._compile
    monkeypatch.setattr(
        openvino, "_compile", lambda *a: compiled.append(compile_graph(*a)) or compiled[-1]
    )
    model = contract(tiny_network(width=16))
    graph, spec = exported(model, mix_for(model, "int8", for_cpu=True), (100, 150), for_cpu=True)
    openvino.start(graph, spec, IMAGE.shape, "cpu")
    facts = [op.get_rt_info() for each in compiled for op in each.get_runtime_model().get_ops()]
    products = [
        fact
        for fact in facts
        if fact["layerType"].astype(str).startswith(("Convolution", "FullyConnected", "MatMul"))
        and fact["runtimePrecision"].astype(str) in ("i8", "u8")
    ]
    # In each stage two convolutions, the fusion, and six products for each set of windows: those
    # of the first block, and the masked and the unmasked ones of the second.
    assert len(products) == 3 * (2 + 1 + 3 * 6)


def test_int8_for_any_device_is_symmetric_and_cannot_overflow_a_cpu_without_vnni():
    model = contract(user_models.Small())
    graph = onnx.load_from_string(exported(model, mix_for(model, "int8"), None)[0]).graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zeros = [values[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert len(zeros) == 5 and all(zero == 0 and zero.dtype == np.int8 for zero in zeros)
    largest = max(int(np.abs(value).max()) for value in values.values() if value.dtype == np.int8)
    assert 0 < 2 * 255 * largest < 2**15


def test_fp16_stays_fp16_between_layers():
    model = contract(tiny_network())
    graph, _ = exported(model, mix_for(model, "fp16", keep=()), (100, 150))
    nodes = onnx.load_from_string(graph).graph.node
    made_by = {node.output[0]: node.op_type for node in nodes}
    widened = [
        n for n in nodes if n.op_type == "Cast" and n.attribute[0].i == onnx.TensorProto.FLOAT
    ]
    assert [made_by[n.input[0]] for n in widened if made_by[n.input[0]] != "Not"] == ["Conv"]


@pytest.mark.parametrize("kind", FORMATS)
def test_the_simulation_rounds_overflows_and_underflows_as_the_type_does(kind):
    name = onnx.TensorProto.DataType.Name(kind).lower()
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 22]> g (float[n,c,h,w] image) => (float[n,c,h,w] y)'
        f"{{ a = Cast<to={kind}>(image)  b = Mul(a, a)  y = Cast<to=1>(b) }}"
    )
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(1, 1, 64, 64)) * 10 ** rng.uniform(-5, 3, (64, 64))).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = ReferenceEvaluator(model).run(None, {"image": x})[0]
    if name == "float16":
        assert np.isinf(expected).any() and (expected == 0).any()
    output = openvino.WholeGraph(simulated(model.SerializeToString()), x.shape).run(x)
    # Exact ties may round the other way.
    assert np.mean(output != expected) < 0.005
    np.testing.assert_allclose(output, expected, rtol=0.01, atol=1e-7)


def test_a_reduced_copy_leaves_the_original_alone():
    model = contract(tiny_network())
    before = Eager(model).run(IMAGE)
    rewrite(model, IMAGE.shape, for_cpu=True, qconfig=mix_for(model, "int8", for_cpu=True))
    assert max_error(Eager(model).run(IMAGE), before) == 0
