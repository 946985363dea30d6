"""When the kernels are used, on a stand-in for the GPU."""

import copy
import json
import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from msgspec.structs import replace
from typer.testing import CliRunner

import toolkit
from fake_gpu import FakeGpu
from helpers import assert_within, contract, max_error, reference, save_checkpoint, tiny_network
from toolkit import ToolkitError, ToolkitWarning
from toolkit.bench import worker
from toolkit.cli.main import app
from toolkit.compiler import backends
from toolkit.compiler.passes.manager import rewrite
from toolkit.compiler.passes.quantization import halves, layers_of
from toolkit.compiler.precision import autotuning
from toolkit.compiler.tensorrt import plugin
from toolkit.kernels.triton import support
from toolkit.simulation.scenes import phantom
from toolkit.validation import inputs

pytest.importorskip("triton")

import triton

from toolkit.kernels.triton import autotune, matmul
from toolkit.kernels.triton.launch import Launch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
IMAGE = phantom((1, 1, 16, 16), 9)
SHAPE = {"width": 32, "nc": 0, "nt": 1}


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    """The interpreter is slow, so times are given, and there are few images."""
    times = {True: 1, False: 2}
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        autotuning.Autotuner,
        "_time",
        lambda _, runs: [times[bool(c.spec.reduction.fused)] for c in runs],
    )
    monkeypatch.setattr(autotuning, "verification_cases", lambda *_, **__: {"scene 1": IMAGE})
    few = {"CALIBRATION_SEEDS": range(2), "TUNING_SEEDS": range(3)}
    for name, value in ({"SCENES": 1, "STUDY_SIDE": 32} | few).items():
        monkeypatch.setattr(inputs, name, value)
    return times


@pytest.fixture
def model(tmp_path):
    return save_checkpoint(tmp_path / "m.safetensors", tiny_network(**SHAPE), **SHAPE)


@pytest.fixture
def launches(monkeypatch):
    FakeGpu(monkeypatch).with_torch()
    seen, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda self: seen.append(self) or run(self))
    return seen


def in_fp16(model, launches):
    """Return how the model ran, and how many kernels one image took."""
    options = {"runtime": "torch", "device": "cuda", "precision": "fp16", "max_error": 5}
    denoise = toolkit.load(model, **options)
    reduction = denoise.prepare(16, 16).reduction
    launches.clear()
    assert_within(denoise(IMAGE), reference(model, IMAGE), 5)
    return reduction, len(launches)


def test_kernels_that_pass_and_win_are_used_and_remembered(model, launches, monkeypatch):
    reduction, count = in_fp16(model, launches)
    assert (len(reduction.fused), reduction.unfused, count) == (8, {}, 10)
    monkeypatch.delattr(autotuning, "Autotuner")
    assert in_fp16(model, launches) == (reduction, 10)


def test_the_default_precision_gets_the_kernels_within_the_limit_of_fp32(model, launches):
    denoise = toolkit.load(model, device="cuda", runtime="torch")
    assert max_error(denoise(IMAGE), reference(model, IMAGE)) < 0.05
    assert denoise.spec.precision == "fp32" and launches
    assert denoise.spec.reduction.kernel_notes() == [
        "Fused kernels run 8 of 8 layers and blocks, with each fp32 value as a sum of two in fp16."
    ]


def test_kernels_with_the_error_of_fp16_do_not_pass_for_fp32(model, launches, monkeypatch):
    monkeypatch.setitem(matmul.PARTS, "fp32", 1)
    with pytest.warns(ToolkitWarning, match="ordinary layers are used.*failed verification"):
        assert (
            not toolkit.load(model, device="cuda", runtime="torch").prepare(16, 16).reduction.fused
        )


def test_the_fastest_tile_that_fits_and_is_right_is_chosen_once(monkeypatch):
    def run(self, tile="slow"):
        if tile == "too large":
            raise triton.OutOfResources(2, 1, "shared memory")
        source = self.arguments[0]
        return self.output.copy_(source.flip(0) if tile == "wrong" else source)

    times = {"slow": 3, "too large": 1, "wrong": 1, "fast": 2}
    launch = Launch(None, None, (torch.zeros(9), torch.zeros(9)), {}, list(times))
    monkeypatch.setattr(Launch, "run", run)
    monkeypatch.setattr(Launch, "warm_up", lambda self, tile: None)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(autotune, "_milliseconds", lambda launch, tile: times[tile])
    assert autotune.choose(launch, "a call", "a GPU") == "fast"
    times["slow"] = 0
    assert autotune.choose(launch, "a call", "a GPU") == "fast"
    assert autotune.choose(launch, "a call", "another GPU") == "slow"


def test_kernels_that_lose_are_not_used(model, launches, quick):
    quick[True] = 3
    reduction, count = in_fp16(model, launches)
    assert (reduction.fused, count) == ((), 0)
    assert set(reduction.unfused.values()) == {"the kernels took 3 ms, against 2"}


@pytest.mark.parametrize("fault", ["failed verification", "no compiler"])
def test_kernels_that_are_wrong_or_broken_are_not_used(model, launches, monkeypatch, fault):
    def run(self):
        if fault == "no compiler":
            raise RuntimeError(fault)
        return self.arguments[-1].fill_(0.5)

    monkeypatch.setattr(Launch, "run", run)
    with pytest.warns(ToolkitWarning, match=f"ordinary layers are used.*{fault}"):
        reduction, _ = in_fp16(model, launches)
    assert not reduction.fused and fault in reduction.unfused["head"]


def test_the_output_says_why_a_part_has_no_kernel(tmp_path, model, launches, monkeypatch):
    shape = SHAPE | {"width": 8}
    narrow = save_checkpoint(tmp_path / "narrow.safetensors", tiny_network(**shape), **shape)
    _, note = in_fp16(narrow, launches)[0].kernel_notes()
    assert note.startswith("Ordinary layers in stages.0.swins.0, stages.1.swins.0,")
    assert note.endswith("stages.2.swins.0: the Swin kernel covers widths 32 and 64, not 8.")
    monkeypatch.setattr(support, "OLDEST_CAPABILITY", 9.0)
    assert "capability 9.0, not 8.9" in in_fp16(model, launches)[0].kernel_notes()[0]


@pytest.mark.parametrize("verdict", ["wins", "loses", "wrong", "absent"])
def test_an_engine_holds_the_plugin_only_if_it_ran_passed_and_won(
    model, quick, verdict, monkeypatch, tmp_path
):
    trt = pytest.importorskip("tensorrt_rtx")
    gpu = FakeGpu(monkeypatch).with_tensorrt()
    quick[True] = 3 if verdict == "loses" else 1
    if verdict != "absent":
        monkeypatch.setattr(trt, "QuickPluginCreationRequest", None, raising=False)
    # Here a plan is its graph, so that it shows whether it has the plugin.
    monkeypatch.setattr(backends, "build_plan", lambda graph, spec: graph)

    def compute(batch):
        wrong = verdict == "wrong" and b"swin_block" in gpu.engines[-1].plan
        return reference(model, batch) + 3 * wrong

    gpu.compute = compute
    with warnings.catch_warnings(record=True) as seen:
        spec = toolkit.export_model(model, tmp_path / "m.engine", res=16, precision="fp16").spec
    assert spec.engine.status == "verified"
    assert (b"swin_block" in (tmp_path / "m.engine").read_bytes()) == (verdict == "wins")
    assert len(spec.reduction.fused) == 3 * (verdict == "wins")
    assert bool(spec.reduction.unfused) == (verdict != "wins")
    assert any("kernels failed" in str(w.message) for w in seen) == (verdict == "wrong")
    if verdict == "wins":
        assert "fixed size" in plugin.obstacle(replace(spec, size=None))


def test_off_the_cpu_reduced_layers_multiply_in_fp16_and_no_tensor_stays_behind():
    model = contract(tiny_network())
    mix = halves(dict.fromkeys(list(layers_of(model.network))[::2], "fp16"))
    module = copy.deepcopy(rewrite(model, (2, 1, 20, 40), for_cpu=False, qconfig=mix))
    products = []

    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if any(name in str(function) for name in ("mm", "convolution")):
                products.append({x.dtype for x in arguments if torch.is_tensor(x)})
            return function(*arguments, **options or {})

    with Products():
        output = module.to("meta")(torch.empty(2, 1, 20, 40, device="meta"))
    assert output.dtype == torch.float32
    assert set(map(frozenset, products)) == {frozenset([torch.half]), frozenset([torch.float])}


def test_a_gpu_benchmark_has_its_baselines_and_outlives_a_failure(monkeypatch, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    tiny = save_checkpoint(tmp_path / "m.safetensors", tiny_network(nt=0), nt=0)
    gpu = FakeGpu(monkeypatch, lambda batch: reference(tiny, batch)).with_tensorrt().with_torch()
    monkeypatch.setattr(support, "OLDEST_CAPABILITY", 9.0)
    nvml = mock.create_autospec(pytest.importorskip("pynvml"))
    nvml.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(
        used=2**20 * (50 + 400 * ("cuDevicePrimaryCtxRetain" in gpu.calls))
        + sum(getattr(block, "nbytes", 0) for block in gpu.held.values())
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(worker, "GPU_WARM_UP_SECONDS", 0.01)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=RuntimeError("no compiler")))

    times = {(True, "fp32"): 12, (True, "fp16"): 6, (False, "fp32"): 4, (False, "fp16"): 2}

    def in_this_process(command, **options):
        gpu.calls.clear()
        job = json.loads(Path(command[-1]).read_text())
        gpu.model_ms = times[job["plain"], job["precision"]]
        try:
            worker.main(command[-2], Path(command[-1]))
        except ToolkitError as error:
            return SimpleNamespace(returncode=1, stderr=str(error).splitlines()[0])
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr(
        "toolkit.bench.runner.subprocess",
        SimpleNamespace(run=in_this_process, TimeoutExpired=subprocess.TimeoutExpired),
    )
    words = f"bench {tiny} --res 16 --runs 3 --device cuda --precision fp16 --max-error 5 --json"
    done = CliRunner().invoke(app, [*words.split(), str(tmp_path / "r.json")])
    assert done.exit_code == 1
    found = json.loads((tmp_path / "r.json").read_text())["models"][0]["cases"]
    assert {
        (c["runtime"], c["variant"], c["precision"], c["compiled"]): c["status"] for c in found
    } == {
        **{
            (runtime, variant, precision, False): "ok"
            for runtime in ("torch", "tensorrt")
            for variant in ("plain", "ours")
            for precision in ("fp32", "fp16")
        },
        ("torch", "plain", "fp16", True): "failed",
        ("onnxruntime", "plain", "fp32", False): "not run",
        ("onnxruntime", "ours", "fp32", False): "not run",
    }
    for case in (case for case in found if case["status"] == "ok"):
        # The baseline that failed might have been the fastest. It is not one in fp32.
        assert case["device_speedup"] is case["speedup_any"] is None and case["speedup"] > 0
        assert case["context_mib"] == 400 and 0 < case["device_mib"] < 1
        assert case["device_ms"] == times[case["variant"] == "plain", case["precision"]]
