import copy

import onnx
import onnxruntime
import openvino
import pytest
import torch
from msgspec.structs import replace

from helpers import contract, max_error, tiny_network
from toolkit.compiler.onnx.tracing import export_graph
from toolkit.compiler.passes.manager import rewrite
from toolkit.models import resolve
from toolkit.runtimes.torch import Eager
from toolkit.simulation.scenes import phantom
from toolkit.spec import GROUPS

VARIANTS = [
    {},
    {"nc": 2, "nt": 3},
    {"nc": 0},
    {"nt": 0},
    {"dwt": False},
    {"wavelet": "db2"},
    {"channels": 3},
]


@pytest.mark.parametrize("arguments", VARIANTS, ids=str)
@pytest.mark.parametrize(("batch", "size"), [(1, (16, 16)), (1, (16, 75)), (3, (100, 130))])
def test_a_rewritten_network_equals_the_original(arguments, batch, size):
    model = contract(tiny_network(**arguments))
    before = copy.deepcopy(model.state_dict())
    image = phantom((batch, model.spec.channels, *size))
    expected = Eager(model).run(image)
    assert max_error(expected, image) > 5
    assert max_error(Eager(rewrite(model, image.shape, for_cpu=True)).run(image), expected) < 0.01
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["waveletdfds", "ctformer"])
def test_a_marked_graph_is_standard_onnx_that_runs_without_us(name):
    swin = name == "waveletdfds"
    model = contract(tiny_network()) if swin else resolve(name, allow_untrained=True).module
    image = phantom((2, 1, 40, 60))
    spec = replace(model.spec, batch=2, size=(40, 60))
    graph, spec = export_graph(model, spec, for_cpu=True)
    onnx.checker.check_model(graph, full_check=True)
    nodes = onnx.load_from_string(graph).graph.node
    assert not any(node.domain for node in nodes)
    assert sum(len(node.metadata_props) for node in nodes) == 3 * swin
    assert any(node.op_type == "Loop" for node in nodes) == (GROUPS in spec.rewrites) == (not swin)
    expected, session = Eager(model).run(image), onnxruntime.InferenceSession(graph)
    assert max_error(session.run(None, {"image": image})[0], expected) < 0.02
    core = openvino.Core()
    compiled = core.compile_model(
        core.read_model(graph), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    assert max_error(compiled(image)[0], expected) < 0.02
