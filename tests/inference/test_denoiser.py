from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import toolkit
from helpers import max_error, python, reference, save_checkpoint, tiny_network
from toolkit import ToolkitError, ToolkitWarning, UnavailableError, VerificationError, cache
from toolkit.api.doctor import check_runtime
from toolkit.inference import workers
from toolkit.simulation.scenes import phantom

IMAGES = phantom((5, 1, 40, 56), seed=3)


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime", "torch"])
def test_each_runtime_matches_the_module_and_keeps_the_shape(tiny, runtime):
    expected = reference(tiny, IMAGES)
    with toolkit.load(tiny, runtime=runtime) as denoise:
        for pick in (np.s_[:], np.s_[:, 0], np.s_[0, 0], np.s_[:0, 0]):
            output = denoise(IMAGES[pick].astype(np.int16))
            assert output.dtype == np.float32
            np.testing.assert_allclose(output, expected[pick], rtol=0, atol=0.01, strict=True)


def test_the_default_is_the_shipped_model_on_native_code_and_it_denoises():
    noisy = 40 + np.random.default_rng(0).normal(0, 25, (512, 512))
    with toolkit.load() as denoise:
        assert (denoise.name, denoise.runtime, denoise.device) == ("ct-dfds", "native", "cpu")
        clean = denoise(noisy)
    assert max_error(clean, reference("ct-dfds", np.float32(noisy)[None, None])[0, 0]) < 0.25
    assert clean.std() < 0.8 * noisy.std()


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
def test_five_slices_at_batch_four_equal_batch_one(tiny, tiny_fixed, runtime):
    output = toolkit.load(tiny_fixed, runtime=runtime)(IMAGES)
    assert max_error(output, reference(tiny, IMAGES)) < 0.01


def test_one_denoiser_takes_many_sizes_and_strided_arrays(tiny, tiny_onnx):
    denoise = toolkit.load(tiny_onnx)
    for size in [(16, 16), (33, 35), (32, 128), (72, 17), (16, 16)]:
        image = phantom((1, 1, *size))[..., ::-1, :].swapaxes(2, 3)
        assert max_error(denoise(image), reference(tiny, image.copy())) < 0.01


def test_threads_can_share_a_denoiser(tiny):
    images = phantom((5, 1, 100, 120))
    with toolkit.load(tiny, precision="fp32") as denoise, ThreadPoolExecutor(4) as pool:
        outputs = np.stack(list(pool.map(denoise, list(images[:, 0]) * 4)))
    assert max_error(outputs, np.tile(reference(tiny, images)[:, 0], (4, 1, 1))) < 0.01


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("size", [(40, 56), (100, 120)])
def test_a_long_series_runs_one_slice_per_core_in_order(tiny, runtime, size, monkeypatch):
    monkeypatch.setattr(workers, "FEWEST_BATCHES", 2)
    monkeypatch.setattr(workers, "thread_count", lambda: 2)
    images = phantom((7, 1, *size))
    with toolkit.load(tiny, runtime=runtime) as denoise:
        assert max_error(denoise(images), reference(tiny, images)) < 0.01
        assert [len(started) for _, (started, _) in denoise._loaded.values()] == [2]


@pytest.mark.parametrize(
    ("slices", "side", "expected"),
    [(1, 512, 1), (100, 512, 4), (130, 512, 4), (999, 512, 16), (999, 2048, 1)],
)
def test_lanes_divide_the_cores_and_are_bounded_by_memory(slices, side, expected, monkeypatch):
    monkeypatch.setattr(workers, "thread_count", lambda: 16)
    assert workers.worker_count(slices, side * side) == expected


def test_threads_that_make_openvinos_first_calls_at_once_do_not_deadlock(tiny_fixed):
    code = f"""
import faulthandler, threading, numpy, toolkit
from toolkit.runtimes.openvino import WholeGraph
faulthandler.dump_traceback_later(30, exit=True)
shape, gate, done = (4, 1, 40, 56), threading.Barrier(4), []
graphs = [WholeGraph(open({str(tiny_fixed)!r}, "rb").read(), shape) for _ in range(4)]
def run(graph):
    gate.wait()
    done.append(graph.run(numpy.zeros(shape, "f4")))
threads = [threading.Thread(target=run, args=(graph,)) for graph in graphs]
for step in (threading.Thread.start, threading.Thread.join):
    list(map(step, threads))
print(len(done))
"""
    # It is a race, which a fresh process lost about one time in three.
    assert [python(code) for _ in range(5)] == ["4\n"] * 5


def test_a_stream_takes_images_only_as_it_needs_them(tiny_fixed):
    images = iter(np.tile(IMAGES, (2, 1, 1, 1)))
    outputs = toolkit.load(tiny_fixed).stream(images, 10, 40, 56)
    assert next(outputs).shape == (1, 40, 56) and len(list(images)) == 6
    with pytest.raises(ToolkitError, match="Slice 1 has the shape"):
        list(
            toolkit.load(tiny_fixed.with_name("tiny.safetensors")).stream(
                [IMAGES[0], IMAGES[0, :, 1:]], 2, 40, 56
            )
        )


@pytest.mark.parametrize("runtime", ["openvino", "torch"])
def test_the_callers_torch_settings_do_not_lower_the_precision(tiny, runtime):
    image = phantom((1, 1, 39, 41))
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            output = toolkit.load(tiny, runtime=runtime)(image)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert max_error(output, reference(tiny, image)) < 0.01


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.zeros(40), "cannot take the shape"),
        (np.zeros((1, 3, 40, 56)), "cannot take the shape"),
        (np.zeros((40, 56), complex), "complex"),
        (np.zeros((56, 40)), "built for 40x56, but the image is 56x40"),
        (np.where(np.arange(5)[:, None, None] == 4, np.nan, IMAGES[:, 0]), "Slice 4 of the input"),
    ],
)
def test_bad_pixels_are_refused(tiny_fixed, pixels, message):
    with pytest.raises(ToolkitError, match=message):
        toolkit.load(tiny_fixed)(pixels)


def test_nan_on_one_slice_only_is_caught(user_models):
    images = IMAGES.copy()
    images[3, 0, 20, 20] = 2048.5
    denoise = toolkit.load(
        f"{user_models}:NanAtOneValue", range=(0, 4096), clamp=(0, 4096), runtime="torch"
    )
    with pytest.raises(ToolkitError, match="NaN or infinite values for slice 3"):
        denoise(images)


def test_a_graph_made_on_first_use_is_verified(user_models):
    with pytest.raises(VerificationError, match="errors up to"):
        toolkit.load(f"{user_models}:WrongWhenExported", range=(-1024, 3072))(IMAGES)


def test_a_closed_denoiser_says_so(tiny_fixed):
    with toolkit.load(tiny_fixed) as denoise:
        pass
    with pytest.raises(ToolkitError, match="closed"):
        denoise(IMAGES)


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "tensorrt"])
def test_cuda_runs_on_a_gpu_or_is_refused_and_never_runs_on_the_cpu(tiny, runtime):
    if check_runtime(runtime, "cuda").ok:
        output = toolkit.load(tiny, runtime=runtime, device="cuda")(IMAGES)
        assert max_error(output, reference(tiny, IMAGES)) < 0.05
    else:
        with pytest.raises(UnavailableError):
            toolkit.load(tiny, runtime=runtime, device="cuda")


def test_a_runtime_that_cannot_serve_is_not_replaced(tiny_onnx):
    for options, message in [
        ({"runtime": "torch"}, "Choose from: native, openvino, onnxruntime"),
        ({"runtime": "openvino", "device": "cuda"}, "openvino cannot run this model on cuda"),
        ({"runtime": "ort"}, "no runtime 'ort'"),
        ({"device": "gpu"}, "no device 'gpu'"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            toolkit.load(tiny_onnx, **options)


def test_onnx_files_and_cached_models_run_without_torch_or_telemetry(tiny, tiny_onnx):
    toolkit.load(tiny)(IMAGES)
    python(
        "import os, sys, numpy, toolkit\n"
        f"for model in {str(tiny)!r}, {str(tiny_onnx)!r}:\n"
        "    toolkit.load(model)(numpy.zeros((40, 56)))\n"
        "assert 'torch' not in sys.modules and 'openvino' in sys.modules\n"
        "assert not [n for n, m in sys.modules.items() if m and n.startswith('openvino_telem')]\n"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )


def test_the_cache_serves_neither_old_weights_nor_damaged_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    network, path = tiny_network(nt=0), tmp_path / "m.safetensors"

    def builds():
        tasks = []
        output = toolkit.load(path, progress=lambda *report: tasks.append(report))(IMAGES)
        assert max_error(output, reference(path, IMAGES)) < 0.01
        return len(tasks)

    save_checkpoint(path, network, nt=0)
    assert [builds(), builds()] == [1, 0]
    network.tail.bias.data[0] += 0.01
    save_checkpoint(path, network, nt=0)
    assert builds() == 1
    for entry in (tmp_path / "cache").iterdir():
        content = entry.read_bytes()
        entry.write_bytes(content[: len(content) // 2] + bytes(len(content) // 2))
    assert builds() == 1


def test_the_cache_is_bounded_and_leaves_other_files_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "LIMIT_BYTES", 2500)
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    for name in "abcde":
        cache.put(name, bytes(1000))
    assert sum(cache.get(name) is not None for name in "abcde") == 2
    assert (tmp_path / "notes.txt").exists()


def test_an_unwritable_cache_only_warns(tmp_path, tiny_fixed, tiny, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "file/cache"))
    with pytest.warns(ToolkitWarning, match="TOOLKIT_CACHE"):
        assert max_error(toolkit.load(tiny_fixed)(IMAGES), reference(tiny, IMAGES)) < 0.01
