"""What needs a real NVIDIA GPU, on each runtime that is installed. None of this has run yet."""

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
from toolkit.environment import check_runtime
from toolkit.images.phantom import phantom
from toolkit.images.scenes import scene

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


def test_the_shipped_model_runs_on_kernels_within_its_budget():
    on_cuda("torch")
    pytest.importorskip("triton")
    images = scene((3, 1, 250, 380), 7)
    with toolkit.load(runtime="torch", device="cuda", precision="fp16") as denoise:
        assert_within(denoise(images), reference("ct-dfds", images), 1)
        assert denoise.spec.reduction.fused and not denoise.spec.reduction.unfused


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
    example = Path(__file__).parents[1] / "export/examples/pycuda_host.py"
    printed = subprocess.check_output([sys.executable, example, tiny, tmp_path], text=True)
    assert printed.endswith("HU from (1, 1, 40, 56)\n")


def test_a_dynamic_engine_is_verified_and_takes_sizes_in_turn(tiny, expected, tmp_path):
    on_cuda("tensorrt")
    exported = toolkit.export_model(tiny, tmp_path / "m.engine")
    assert exported.spec.engine.status == "verified"
    denoise, other = toolkit.load(exported.path), phantom((2, 1, 33, 17))
    for images, right in [(IMAGES, expected), (other, reference(tiny, other))] * 2:
        assert max_error(denoise(images), right) < 0.05
