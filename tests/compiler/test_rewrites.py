import copy

import onnx
import onnxruntime
import openvino
import pytest
import torch

from helpers import contract, max_error, tiny_network
from toolkit import runtimes
from toolkit.compiler.onnx.tracing import trace
from toolkit.compiler.passes import attention
from toolkit.compiler.passes.manager import rewrite
from toolkit.runtimes import schedule
from toolkit.runtimes.torch import Eager
from toolkit.simulation.scenes import phantom

VARIANTS = [
    {},
    {"nc": 2, "nt": 3},
    {"nc": 0},
    {"nt": 0},
    {"dwt": False},
    {"wavelet": "db2"},
    {"channels": 3},
]


@pytest.mark.parametrize("for_cpu", [False, True])
@pytest.mark.parametrize("arguments", VARIANTS, ids=str)
@pytest.mark.parametrize(("batch", "size"), [(1, (16, 16)), (1, (16, 75)), (3, (100, 130))])
def test_a_rewritten_network_equals_the_original(arguments, batch, size, for_cpu):
    model = contract(tiny_network(**arguments))
    before = copy.deepcopy(model.state_dict())
    image = phantom((batch, model.spec.channels, *size))
    expected = Eager(model).run(image)
    assert max_error(expected, image) > 5
    assert (
        max_error(Eager(rewrite(model, image.shape, for_cpu=for_cpu)).run(image), expected) < 0.01
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("gain", "direct"), [(1, True), (12, False)])
def test_softmax_keeps_its_maximum_where_logits_could_overflow(gain, direct):
    block = tiny_network().stages[0].swins[0].requires_grad_(False)
    block.attn.qkv.weight[:16] *= gain
    x = torch.randn(5, 8, 8, 8)
    expected = block(x).flatten(1, 2)
    attention.fold(block)
    folded = attention.FoldedBlock(block, for_cpu=True)
    assert isinstance(folded.attention, attention._DirectAttention) == direct
    torch.testing.assert_close(folded(x.flatten(1, 2), None), expected, rtol=0, atol=1e-4)


def test_no_token_reaches_past_the_logit_bound():
    torch.manual_seed(0)
    wq, wk, bq = torch.randn(4, 4), torch.randn(4, 4), torch.randn(4)
    x = torch.nn.functional.layer_norm(torch.randn(2000, 4), (4,))
    largest = ((x @ wq.T + bq) @ (x @ wk.T).T).abs().max()
    bound = attention._logit_bound(wq, bq, wk, torch.zeros(1, 2, 2))
    assert 0.8 * bound < largest <= bound


@pytest.fixture(scope="module", params=[{"nc": 2}, {"nc": 0}, {"nt": 0}], ids=str)
def looped(request):
    model = contract(tiny_network(**request.param))
    images = [phantom((2, 1, 100, 150), seed) for seed in range(2)]
    fast = rewrite(model, images[0].shape, for_cpu=True)
    graph = trace(fast).SerializeToString()
    return graph, fast.spec, [(image, Eager(model).run(image)) for image in images]


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
def test_scheduled_loops_are_right_call_after_call(looped, runtime, threads, monkeypatch):
    monkeypatch.setattr(schedule, "thread_count", lambda: threads)
    graph, spec, pairs = looped
    started = runtimes.backend(runtime).start(graph, spec, pairs[0][0].shape, "cpu")
    assert isinstance(started, schedule.Schedule)
    outputs = [started.run(image) for image, _ in pairs * 2]
    for output, (_, expected) in zip(outputs, pairs * 2, strict=True):
        assert max_error(output, expected) < 0.01


def test_a_looped_graph_is_standard_onnx_that_runs_without_us(looped):
    graph, _, [(image, expected), _] = looped
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(graph)
    assert max_error(session.run(None, {"image": image})[0], expected) < 0.01
    core = openvino.Core()
    compiled = core.compile_model(
        core.read_model(graph), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    assert max_error(compiled(image)[0], expected) < 0.01
