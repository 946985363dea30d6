"""Engines are really built. Without a GPU, running them is checked only against a stand-in."""

import gc
import json
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

import toolkit
from fake_gpu import FakeGpu
from helpers import cli, max_error, python, reference
from toolkit import ToolkitError, UnavailableError, VerificationError
from toolkit.api.doctor import check_runtime
from toolkit.compiler.onnx.tracing import export_graph
from toolkit.compiler.passes.quantization import Arithmetic, layers_of
from toolkit.compiler.tensorrt import engine as building
from toolkit.models import rebuild_step, resolve
from toolkit.runtimes import nvidia
from toolkit.runtimes.torch import Eager
from toolkit.simulation.scenes import phantom
from toolkit.validation.parity import probe_input

trt = pytest.importorskip("tensorrt_rtx")
HAS_GPU = check_runtime("tensorrt", "cuda").ok
no_gpu = pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")


@pytest.fixture(scope="module")
def built(tiny_fixed):
    return toolkit.export_model(tiny_fixed, tiny_fixed.with_suffix(".engine")).path


@pytest.fixture
def engine(built, tmp_path):
    shutil.copy(f"{built}.json", tmp_path / "m.engine.json")
    return shutil.copy(built, tmp_path / "m.engine")


def edit_sidecar(engine, **changes):
    sidecar = engine.with_name("m.engine.json")
    spec = json.loads(sidecar.read_text())
    spec["engine"] |= changes
    sidecar.write_text(json.dumps(spec))


@no_gpu
def test_the_shipped_model_builds_and_says_that_it_was_not_run(tmp_path):
    done = cli("export", "--res", "256", "-o", tmp_path / "ct.engine")
    assert done.returncode == 0, done.stderr
    assert "NOT RUN" in done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ct.engine", "ct.engine.json"]
    spec = resolve(tmp_path / "ct.engine").spec
    assert (spec.engine.status, spec.verification, spec.engine.gpu) == ("not run", None, None)
    assert (spec.engine.version, spec.size, spec.batch) == (trt.__version__, (256, 256), 1)
    assert (tmp_path / "ct.engine").stat().st_size > 3e6
    assert rebuild_step(spec, "a b.engine").endswith("export ct-dfds -o 'a b.engine' --res 256x256")


@pytest.mark.parametrize("size", [(512, 512), None])
def test_the_shipped_model_in_fp16_has_fused_attention_and_plans_little_memory(size, monkeypatch):
    model = resolve("ct-dfds").module
    mix = dict.fromkeys(layers_of(model.network), Arithmetic("fp16", attention="fp16"))
    graph, spec = export_graph(
        model, replace(model.spec, size=size, batch=1), for_cpu=False, qconfig=mix
    )
    messages = []
    monkeypatch.setattr(type(nvidia.logger(trt)), "log", lambda *call: messages.append(call[2]))
    plan = building.build_plan(graph, replace(spec, max_side=512))
    (planned,) = re.findall(r"Total Activation Memory: (\d+)", "\n".join(messages))
    assert b"_gemm_mha" in plan and len(plan) < 20e6
    # One block's scores would take 67 MB more, had it not been fused.
    assert int(planned) <= (100e6 if size else 150e6)


@no_gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_each_precision_builds_and_is_probed_to_its_budget(tiny, precision, tmp_path, monkeypatch):
    path = tmp_path / "m.engine"
    spec = toolkit.export_model(tiny, path, res=32, precision=precision, max_error=4).spec
    assert (spec.precision, spec.engine.status) == (precision, "not run")
    assert b"_gemm_mha" in path.read_bytes()
    gpu = FakeGpu(monkeypatch, lambda batch: reference(tiny, batch) + 0.9).with_tensorrt()
    assert toolkit.load(path).spec.reduction.budget.bias == 1
    gpu.compute = lambda batch: reference(tiny, batch) + 1.1
    with pytest.raises(VerificationError, match="stored probe"):
        toolkit.load(path)


@no_gpu
def test_auto_needs_the_gpu_that_it_times_on(tiny, tmp_path):
    with pytest.raises(UnavailableError, match="use --precision fp16"):
        toolkit.export_model(tiny, tmp_path / "m.engine", precision="auto")
    assert not list(tmp_path.iterdir())


def test_a_dynamic_onnx_file_becomes_an_engine_without_torch(tiny_onnx, tmp_path):
    python(
        "import sys, toolkit\n"
        f"toolkit.export_model({str(tiny_onnx)!r}, {str(tmp_path / 'm.engine')!r})\n"
        "assert 'torch' not in sys.modules"
    )
    spec = resolve(tmp_path / "m.engine").spec
    assert (spec.size, spec.batch, spec.min_side, spec.max_side) == (None, 1, 16, 1024)


def test_an_onnx_file_for_another_shape_or_for_a_cpu_is_refused(tiny_fixed, tmp_path):
    with pytest.raises(ToolkitError, match="built for 40x56"):
        toolkit.export_model(tiny_fixed, tmp_path / "m.engine", res=64)
    with pytest.raises(ToolkitError, match="batches of 4"):
        toolkit.export_model(tiny_fixed, tmp_path / "m.engine", batch=2)
    tuned = Path(__file__).parents[1] / "format_1/cpu.onnx"
    with pytest.raises(ToolkitError, match="tuned for a CPU"):
        toolkit.export_model(tuned, tmp_path / "m.engine")
    assert not list(tmp_path.iterdir())


def test_an_operator_that_tensorrt_lacks_is_named(user_models, tmp_path):
    with pytest.raises(ToolkitError, match=r"(?s)TensorRT cannot build.*Col2Im"):
        toolkit.export_model(
            f"{user_models}:RawFold", tmp_path / "m.engine", res=32, range=(-200, 200)
        )
    assert not list(tmp_path.iterdir())


def test_an_existing_sidecar_is_kept(tiny_fixed, tmp_path):
    (tmp_path / "m.engine.json").write_text("mine")
    with pytest.raises(ToolkitError, match="already exists"):
        toolkit.export_model(tiny_fixed, tmp_path / "m.engine")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@no_gpu
def test_loading_without_a_gpu_is_refused(engine):
    with pytest.raises(UnavailableError, match="no usable NVIDIA GPU"):
        toolkit.load(engine)
    with pytest.raises(ToolkitError, match="only on cuda"):
        toolkit.load(engine, device="cpu")


def test_an_engine_from_another_version_is_refused_with_both(engine):
    edit_sidecar(engine, version="0.9.0")
    with pytest.raises(ToolkitError, match=f"0.9.0, but {trt.__version__} is installed"):
        toolkit.load(engine)


def test_an_altered_engine_or_a_missing_sidecar_is_refused(engine):
    engine.write_bytes(engine.read_bytes()[:-1])
    with pytest.raises(ToolkitError, match=r"SHA-256 is \w{64}, not \w{64}") as refusal:
        toolkit.load(engine)
    assert str(refusal.value).endswith("toolkit export MODEL -o m.engine --res 40x56 --batch 4")
    engine.with_name("m.engine.json").unlink()
    with pytest.raises(ToolkitError, match="json is missing"):
        toolkit.load(engine)


@no_gpu
class TestOnAStandIn:
    @pytest.fixture
    def gpu(self, monkeypatch, tiny, built):
        return FakeGpu(monkeypatch, partial(reference, tiny)).with_tensorrt()

    def test_a_right_engine_passes_its_probe_runs_and_frees_its_memory(self, gpu, engine, tiny):
        images, seen = phantom((5, 1, 40, 56)), []
        gpu.compute = lambda batch: seen.append(batch.copy()) or reference(tiny, batch)
        with toolkit.load(engine) as denoise:
            assert np.array_equal(seen[-1], probe_input(denoise.spec)) and gpu.held
            # No model would answer so, so each result can only have come from its own place.
            gpu.compute = lambda batch: batch + np.arange(4, dtype="f4")[:, None, None, None]
            assert np.array_equal((denoise(images) - images).mean((1, 2, 3)), [0, 1, 2, 3, 0])
        gc.collect()
        assert not gpu.held

    def test_a_wrong_engine_is_caught_when_it_is_loaded(self, gpu, engine, tiny):
        gpu.compute = lambda batch: reference(tiny, batch)[::-1]
        with pytest.raises(VerificationError, match="stored probe"):
            toolkit.load(engine)

    def test_a_failed_launch_is_an_error(self, gpu, engine):
        gpu.succeeds = False
        with pytest.raises(ToolkitError, match="could not run the engine"):
            toolkit.load(engine)

    def test_an_engine_for_another_gpu_is_refused_with_both(self, gpu, engine):
        edit_sidecar(engine, gpu="Other", capability="7.5")
        with pytest.raises(ToolkitError, match=r"7\.5 \(Other\), but this GPU has 8\.9"):
            toolkit.load(engine)

    def test_an_export_that_can_run_is_verified_or_not_written(self, gpu, tiny_fixed, tmp_path):
        right, gpu.compute = gpu.compute, lambda batch: batch
        with pytest.raises(VerificationError):
            toolkit.export_model(tiny_fixed, tmp_path / "m.engine")
        assert not list(tmp_path.iterdir())
        gpu.compute = right
        spec = toolkit.export_model(tiny_fixed, tmp_path / "m.engine").spec
        assert (spec.engine.status, spec.engine.capability) == ("verified", "8.9")
        assert spec.verification.runtimes == ("tensorrt",)

    @pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
    def test_full_tensorrt_gets_its_timing_cache_back(self, gpu, tiny_fixed, monkeypatch):
        attached, attach = [], building._attach_timings
        monkeypatch.setattr(trt, "__name__", "tensorrt")

        def spy(config, stored):
            attach(config, b"")  # TensorRT-RTX has the calls, but keeps nothing.
            attached.append(stored)
            return SimpleNamespace(serialize=lambda: b"timings")

        monkeypatch.setattr(building, "_attach_timings", spy)
        model = resolve(tiny_fixed)
        assert all(building.build_plan(model.content, model.spec) for _ in range(2))
        assert attached == [b"", b"timings"]

    def test_auto_on_cuda_builds_an_engine_for_each_candidate(self, gpu, user_models):
        name = f"{user_models}:Small"
        gpu.compute = Eager(resolve(name, {"range": (-1024, 3071)}).module).run
        denoise = toolkit.load(name, range=(-1024, 3071), device="cuda", precision="auto")
        reduction = denoise.prepare(32, 32).reduction
        assert reduction.timed_on.endswith("Fake GPU")
        assert all(trial.latency_ms for trial in reduction.trials[:4])

    def test_a_checkpoint_on_cuda_is_built_and_verified_on_first_use(self, gpu, tiny):
        image = phantom((1, 1, 32, 48))
        with toolkit.load(tiny, device="cuda") as denoise:
            assert denoise.runtime == "tensorrt"
            assert max_error(denoise(image), reference(tiny, image)) < 0.01


def test_a_lean_engine_needs_the_full_builder_and_gets_both_flags(
    tiny_fixed, tmp_path, monkeypatch
):
    for name in ("m.engine", "m.onnx"):
        with pytest.raises(ToolkitError, match="--lean is for engines of the full TensorRT"):
            toolkit.export_model("ct-dfds", tmp_path / name, lean=True)
    flags = []
    monkeypatch.setattr(trt.IBuilderConfig, "set_flag", lambda _, flag: flags.append(flag.name))
    model = resolve(tiny_fixed)
    spec = replace(model.spec, lean=True)
    building.build_plan(model.content, spec)
    assert flags == ["VERSION_COMPATIBLE", "EXCLUDE_LEAN_RUNTIME"]
    assert rebuild_step(spec, "m.engine").endswith("--lean")
