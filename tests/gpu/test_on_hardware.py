"""What needs a real NVIDIA GPU, on each runtime that is installed."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import toolkit
from helpers import assert_within, max_error, reference, write_ct
from toolkit import ToolkitError
from toolkit.api.doctor import check_runtime
from toolkit.simulation.scenes import phantom, scene

pytestmark = pytest.mark.filterwarnings("error::toolkit.ToolkitWarning")
IMAGES = phantom((7, 1, 40, 56))


def on_cuda(runtime):
    if not (found := check_runtime(runtime, "cuda")).ok:
        pytest.skip(found.detail.splitlines()[0])


@pytest.fixture(scope="module", params=["torch", "onnxruntime", "tensorrt"])
def denoise(request, tiny):
    on_cuda(request.param)
    with toolkit.load(tiny, runtime=request.param, device="cuda") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def expected(tiny):
    return reference(tiny, IMAGES)


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", ["ct-dfds", "ct-fast"])
def test_the_shipped_models_run_on_kernels_within_their_limits(name, precision):
    on_cuda("torch")
    pytest.importorskip("triton")
    images = scene((3, 1, 250, 380), 7)
    with toolkit.load(name, runtime="torch", device="cuda", precision=precision) as denoise:
        output, expected = denoise(images), reference(name, images)
        assert denoise.spec.reduction.fused and not denoise.spec.reduction.unfused
        # A race between streams would show as a result that changes.
        assert all(np.array_equal(denoise(images), output) for _ in range(30))
    if precision:
        assert_within(output, expected, 1)
    else:
        assert max_error(output, expected) < 0.05


def test_the_caller_can_capture_a_graph_of_its_own_afterwards(tiny, expected):
    on_cuda("torch")
    with torch.inference_mode():
        denoise = toolkit.load(tiny, runtime="torch", device="cuda")
        denoise(IMAGES)
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + torch.rand_like(x)
    graph.replay()
    assert (y >= 1).all() and max_error(denoise(IMAGES), expected) < 0.05


class Greedy(torch.nn.Module):
    def forward(self, x):
        return x + x.new_zeros(2**40 if x.is_cuda else 1)[0]


class Impatient(torch.nn.Module):
    def forward(self, x):
        if x.is_cuda:
            torch.cuda.synchronize()
        return x


@pytest.mark.parametrize(
    ("network", "cause"), [(Greedy, "not enough memory"), (Impatient, "as a CUDA graph")]
)
def test_a_failure_is_named_and_leaves_the_gpu_usable(network, cause, tiny, expected):
    on_cuda("torch")
    with pytest.raises(ToolkitError, match=cause):
        toolkit.load(network(), range=(-1024, 3071), runtime="torch", device="cuda")(IMAGES)
    assert torch.rand(4, device="cuda").sum() > 0
    assert max_error(toolkit.load(tiny, device="cuda")(IMAGES), expected) < 0.05


def test_a_series_is_right_in_fp32_whatever_the_callers_settings(denoise, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert max_error(denoise(IMAGES), expected) < 0.05


def test_threads_share_a_denoiser(denoise, expected):
    with ThreadPoolExecutor(4) as pool:
        assert all(max_error(out, expected) < 0.05 for out in pool.map(denoise, [IMAGES] * 8))


def test_torch_tensors_follow_the_current_stream(denoise, expected):
    on_cuda("torch")
    images = torch.from_numpy(IMAGES).cuda()
    source = torch.full_like(images, torch.nan)
    denoise(images)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        doubled = 2 * denoise.enqueue(source.copy_(images))
        assert max_error(doubled.cpu().numpy() / 2, expected) < 0.05
    denoise.wait()
    source[3, 0, 20, 20] = torch.nan
    with pytest.raises(ToolkitError, match="NaN"):
        denoise(source)


def test_cupy_arrays_stay_on_the_gpu(denoise, expected):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        clean = denoise(cupy.asarray(IMAGES[:, 0]))
        assert isinstance(clean, cupy.ndarray)
        assert max_error(clean.get(), expected[:, 0]) < 0.05


def test_the_pycuda_example_runs(tiny, tmp_path):
    on_cuda("torch")
    pytest.importorskip("pycuda")
    write_ct(tmp_path / "in.dcm", IMAGES[0, 0].astype(np.int16))
    example = Path(__file__).parents[2] / "export/examples/pycuda_host.py"
    printed = subprocess.check_output([sys.executable, example, tiny, tmp_path], text=True)
    assert printed.endswith("HU from (1, 1, 40, 56)\n")


def test_a_dynamic_engine_is_verified_and_takes_sizes_in_turn(tiny, expected, tmp_path):
    on_cuda("tensorrt")
    exported = toolkit.export_model(tiny, tmp_path / "m.engine")
    assert exported.spec.engine.status == "verified"
    denoise, other = toolkit.load(exported.path), phantom((2, 1, 33, 17))
    for images, right in [(IMAGES, expected), (other, reference(tiny, other))] * 2:
        assert max_error(denoise(images), right) < 0.05
