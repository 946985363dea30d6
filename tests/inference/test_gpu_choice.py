"""The choice of a runtime on a GPU, on a stand-in for one."""

import pytest

import toolkit
from fake_gpu import FakeGpu
from helpers import max_error, reference, save_checkpoint, tiny_network
from toolkit import ToolkitWarning, VerificationError
from toolkit.compiler import backends
from toolkit.inference import gpu_choice
from toolkit.kernels.triton import support
from toolkit.simulation.scenes import phantom

pytest.importorskip("tensorrt_rtx")

IMAGE = phantom((1, 1, 16, 16), 3)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Without Swin blocks it exports sooner."""
    path = tmp_path_factory.mktemp("fastest") / "m.safetensors"
    return save_checkpoint(path, tiny_network(nt=0), nt=0)


@pytest.fixture
def gpu(monkeypatch, tmp_path, tiny):
    """It has TensorRT and PyTorch, whose `times` are given in this order."""
    gpu = FakeGpu(monkeypatch, lambda batch: reference(tiny, batch)).with_tensorrt().with_torch()
    gpu.times = []
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(support, "OLDEST_CAPABILITY", 9.0)
    monkeypatch.setattr(backends, "build_plan", lambda graph, spec: graph)
    monkeypatch.setattr(gpu_choice, "median_times", lambda runs, batch: gpu.times.pop())
    return gpu


def chosen(model, **options):
    with toolkit.load(model, device="cuda", **options) as denoise:
        assert max_error(denoise(IMAGE), reference(model, IMAGE)) < 0.05
        return denoise.runtime


def test_the_fastest_runtime_is_kept_until_a_library_changes(gpu, tiny, monkeypatch):
    gpu.times = [[2, 1]]
    assert chosen(tiny) == "torch" and not gpu.held
    gpu.engines.clear()
    gpu.times = [[1, 2]]
    assert chosen(tiny) == "torch" and not gpu.engines
    assert chosen(tiny, runtime="tensorrt") == "tensorrt" and gpu.times
    monkeypatch.setattr(gpu_choice, "_installed", lambda: [("tensorrt", "99")])
    assert chosen(tiny) == "tensorrt"


def test_a_runtime_that_is_wrong_is_left_out_and_named(gpu, tiny, tmp_path):
    gpu.compute = lambda batch: reference(tiny, batch) + 1
    with pytest.warns(ToolkitWarning, match="tensorrt is left out.*failed verification"):
        assert chosen(tiny) == "torch"
    # PyTorch cannot run this one.
    exported = toolkit.export_model(tiny, tmp_path / "m.onnx", res=16).path
    with pytest.raises(VerificationError, match="on tensorrt failed verification"):
        toolkit.load(exported, device="cuda")(IMAGE)


def test_a_runtime_that_lacked_memory_is_tried_again(gpu, tiny):
    gpu.failing = "cuMemsetD32Async"
    with pytest.warns(ToolkitWarning, match="tensorrt is left out.*OUT_OF_MEMORY"):
        assert chosen(tiny) == "torch"
    gpu.failing, gpu.times = None, [[1, 2]]
    assert chosen(tiny) == "tensorrt"
