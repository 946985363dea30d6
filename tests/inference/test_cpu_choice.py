"""Which runtime and arithmetic a model gets on a CPU, and what the user is told."""

import numpy as np
import pytest
import torch
from torch import nn

import toolkit
from helpers import assert_within, cli, max_error, python, reference, save_checkpoint, tiny_network
from native_code import needs_native
from toolkit.compiler.precision import native
from toolkit.inference import cpu_choice
from toolkit.models import SHIPPED, resolve, shipped_graph
from toolkit.runtimes import processor
from toolkit.runtimes.torch import Eager
from toolkit.simulation.scenes import CLUTTER, phantom, scene

pytestmark = [needs_native, pytest.mark.filterwarnings("error::toolkit.ToolkitWarning")]
RANGE = {"range": (-1024, 3071)}
CROWDED = scene((2, 1, 90, 123), 77, CLUTTER)


class Wide(nn.Module):
    """With a large `gain`, its output is the small difference of large features."""

    def __init__(self, gain):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.body = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)
        self.tail, self.gain = nn.Conv2d(32, 1, 1), gain

    def forward(self, x):
        return x + self.gain * self.tail(self.body(self.head(x).relu()))


class Sorts(nn.Module):
    def forward(self, x):
        return x.softmax(3)


@pytest.mark.parametrize("isa", [each.name for each in processor.supported()])
def test_the_default_is_int16_within_half_a_stored_step(isa, monkeypatch):
    monkeypatch.setenv(processor.VARIABLE, isa)
    denoise, expected = toolkit.load("ct-dfds"), reference("ct-dfds", CROWDED)
    error = denoise(CROWDED) - expected
    assert (denoise.runtime, denoise.spec.precision) == ("native", "int16")
    assert np.sqrt(np.mean(error**2)) <= 0.02 and 0.005 < np.abs(error).max() <= 0.25
    exact = toolkit.load("ct-dfds", precision="fp32")
    assert max_error(exact(CROWDED), expected) < 0.005 and exact.spec.precision == "fp32"


def test_a_model_that_int16_would_spoil_gets_fp32():
    denoise = toolkit.load(network := Wide(gain=4), **RANGE)
    assert max_error(denoise(CROWDED), Eager(resolve(network, RANGE).module).run(CROWDED)) < 0.05
    assert (denoise.runtime, denoise.spec.precision) == ("native", "fp32")
    assert "in int16 failed verification" in denoise.spec.reduction.trials[0].lost
    with pytest.raises(toolkit.VerificationError, match="Drop --precision"):
        toolkit.load(network, precision="int16", **RANGE)(CROWDED)


def test_swin_blocks_stay_in_int16_where_only_the_convolutions_fail():
    denoise = toolkit.load("ct-dfds", precision="int16", max_error=0.008)
    layers = denoise.prepare(128, 128).reduction.layers
    assert len(layers) == 6 and all(name.startswith("Swin") for name in layers)


def test_wrong_code_is_never_used(tmp_path, monkeypatch):
    model = toolkit.export_model(Wide(gain=0.1), tmp_path / "wide.onnx", res=32, **RANGE).path
    image, read = phantom((1, 1, 32, 32)), native.reader.read
    off = lambda *given: native.reader.graph.pointwise("Add", read(*given), 0.1)  # noqa: E731
    monkeypatch.setattr(native.reader, "read", off)
    with pytest.raises(toolkit.VerificationError, match="on native failed verification"):
        toolkit.load(model, runtime="native")(image)
    with pytest.warns(toolkit.ToolkitWarning, match="failed verification.* It runs on openvino"):
        output = toolkit.load(model)(image)
    assert (output == toolkit.load(model, runtime="openvino")(image)).all()


def test_an_exported_file_stays_in_fp32_unless_int16_is_asked_for(tiny, tiny_onnx, tiny_fixed):
    image = phantom((5, 1, 40, 56))
    for path in (tiny_onnx, tiny_fixed):
        denoise = toolkit.load(path)
        assert max_error(denoise(image), reference(tiny, image)) < 0.01
        assert (denoise.runtime, denoise.spec.precision) == ("native", "fp32")
    denoise = toolkit.load(tiny_onnx, precision="int16", max_error=0.2)
    assert_within(denoise(image), reference(tiny, image), 0.2)
    assert denoise.spec.precision == "int16"
    with pytest.raises(toolkit.UnavailableError, match="openvino has no int16"):
        toolkit.load(tiny_onnx, runtime="openvino", precision="int16")
    with pytest.raises(toolkit.ToolkitError, match="no file holds it"):
        toolkit.export_model(tiny, tiny.with_name("never.onnx"), precision="int16")


def test_a_graph_that_is_not_covered_goes_to_openvino_and_the_command_says_why(tmp_path):
    model = toolkit.export_model(Sorts(), tmp_path / "sorts.onnx", res=32, **RANGE).path
    np.save(source := tmp_path / "in.npy", phantom((1, 1, 32, 32))[0, 0])
    why = "native cannot run sorts.onnx: there is no kernel for its Softmax."
    for name in ("first.npy", "cached.npy"):
        done = cli("denoise", source, "-o", tmp_path / name, "--model", model, "--unit", "HU")
        assert why in " ".join(done.stderr.split()) and "on openvino" in done.stdout
    with pytest.raises(toolkit.UnavailableError, match=why):
        toolkit.load(model, runtime="native").prepare(32, 32)


def test_a_cpu_that_is_not_covered_goes_to_openvino(tiny_onnx, monkeypatch):
    monkeypatch.setenv(processor.VARIABLE, "sse2")
    with pytest.raises(toolkit.ToolkitError, match="TOOLKIT_ISA is 'sse2'"):
        toolkit.load(tiny_onnx)
    monkeypatch.setattr(processor, "supported", tuple)
    with pytest.warns(toolkit.ToolkitWarning, match="with AVX2. It runs on openvino"):
        (denoise := toolkit.load(tiny_onnx)).prepare(32, 32)
    assert denoise.runtime == "openvino"
    with pytest.raises(toolkit.UnavailableError, match="with AVX2"):
        toolkit.load(tiny_onnx, runtime="native")


@pytest.mark.parametrize(
    ("times", "runtime"),
    [([[1, 99]], "native"), ([[9, 10], [9, 9.5]], "native"), ([[9, 10], [9, 3]], "openvino")],
)
def test_auto_searches_openvinos_mixes_only_if_one_could_win(tmp_path, monkeypatch, times, runtime):
    model = save_checkpoint(tmp_path / "m.safetensors", tiny_network(len(str(times)), nt=0), nt=0)
    answers, searched, start = iter(times), [], cpu_choice.first_use.start

    def without_search(model, shape, workers, target, request, progress):
        searched.append(target.runtime == "openvino")
        return start(model, shape, workers, target, type(request)(), progress)

    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu_choice, "median_times", lambda *_, **__: next(answers))
    monkeypatch.setattr(cpu_choice.first_use, "start", without_search)
    monkeypatch.setattr(cpu_choice.warnings, "warn", lambda *_, **__: None)
    for _ in ("timed", "cached"):
        (denoise := toolkit.load(model, precision="auto")).prepare(32, 32)
        assert denoise.runtime == runtime
    assert any(searched) == (len(times) > 1)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_graph_is_that_of_its_checkpoint(name):
    """If this fails, run benchmarks/scripts/ship_graphs.py."""
    graph, spec = shipped_graph(resolve(name)), resolve(name).spec
    assert graph.spec.verification.against == "pytorch"
    assert (graph.spec.range, graph.spec.normalize) == (spec.range, spec.normalize)
    image = native.in_unit(scene((2, 1, 75, 50), 1), spec)
    found = native.reference_of(graph).run(image)
    assert max_error(found, reference(name, image)) < (0.005 if spec.unit else 5e-6)


def test_a_shipped_model_needs_no_torch_and_survives_a_fork_and_the_exit(tmp_path):
    code = f"""
import atexit, os, sys, numpy as np
os.environ["TOOLKIT_CACHE"] = {str(tmp_path)!r}
import toolkit
denoise, image = toolkit.load("ct-fast", threads=3), np.zeros((64, 64))
expected = denoise(image)
if not (child := os.fork()):
    os._exit(int((denoise(image) != expected).any()))
print("torch" in sys.modules, os.waitpid(child, 0)[1])
atexit.register(lambda: print((denoise(image) == expected).all()))
"""
    assert python(code).split() == ["False", "0", "True"]
