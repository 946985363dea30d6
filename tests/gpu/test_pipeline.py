"""Transfers, streams and device arrays, on a stand-in that runs queued work in a random order."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from numpy.testing import assert_array_equal

import toolkit
from fake_gpu import FakeGpu
from helpers import max_error, reference
from toolkit import ToolkitError, ToolkitWarning, UnavailableError, VerificationError, runtimes
from toolkit.compiler.onnx.tracing import trace
from toolkit.compiler.tensorrt.engine import target_gpu
from toolkit.gpu import arrays
from toolkit.gpu.pipeline import IN_FLIGHT
from toolkit.inference.denoiser import Denoiser
from toolkit.models import Model, resolve
from toolkit.networks.contract import Contract
from toolkit.spec import Spec

trt = pytest.importorskip("tensorrt_rtx")

SPEC = Spec(network="flip", range=(-1024, 3071), normalize=(0, 400))
IMAGES = np.random.default_rng(0).normal(0, 300, (11, 16, 24)).astype(np.float32)


def flip(images):
    return images[..., ::-1] + 1


def load(batch=1):
    return Denoiser(Model("m.engine", "engine", replace(SPEC, batch=batch), None, b"plan"))


@pytest.fixture
def gpu(monkeypatch):
    """As full TensorRT, whose graph we capture."""
    monkeypatch.setattr(trt, "__name__", "tensorrt")
    return FakeGpu(monkeypatch, flip).with_tensorrt()


@pytest.mark.parametrize("seed", range(20))
def test_a_series_is_right_in_whatever_order_the_streams_run(gpu, seed):
    gpu.random.seed(seed)
    assert_array_equal(load(batch=1 + seed % 4)(IMAGES), flip(IMAGES))


def test_a_series_is_queued_ahead_in_bounded_memory_and_replays_one_graph(gpu):
    denoise, buffer = load(), np.empty((16, 24), np.float32)

    def refilled():
        for image in IMAGES:
            buffer[:] = image
            yield buffer

    outputs = denoise.stream(refilled(), len(IMAGES), 16, 24)
    first = next(outputs)
    assert gpu.calls.count("cuGraphLaunch") == IN_FLIGHT
    assert_array_equal(np.concatenate([first, *outputs]), flip(IMAGES))
    counts = [
        gpu.calls.count(f"cu{n}") for n in ("MemHostAlloc", "GraphInstantiate", "GraphLaunch")
    ]
    assert counts == [IN_FLIGHT, 1, len(IMAGES)]


def test_interleaved_streams_of_many_sizes_keep_their_own_results(gpu):
    denoise = load()
    sets = [IMAGES, -IMAGES, *(IMAGES[..., :width] for width in (16, 17, 18, 19))]
    streams = [denoise.stream(images, len(images), *images.shape[1:]) for images in sets]
    for images, outputs in zip(sets, zip(*zip(*streams, strict=True), strict=True), strict=True):
        assert_array_equal(np.concatenate(outputs), flip(images))
    assert {engine.memory // 64 // 16 for engine in gpu.engines} == {16, 17, 18, 19, 24}


def test_threads_share_a_denoiser_and_get_their_contexts_back(gpu):
    denoise = load()

    def work(shift):
        gpu.contexts[threading.get_ident()] = ["theirs"]
        right = np.array_equal(denoise(IMAGES + shift), flip(IMAGES + shift))
        return right, gpu.contexts[threading.get_ident()]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [(True, ["theirs"])] * 8


def test_closing_frees_everything_without_the_collector_even_part_way(gpu):
    gpu.eagerness = 0
    gc.disable()
    try:
        with load() as denoise:
            outputs = denoise.stream(IMAGES, len(IMAGES), 16, 24)
            next(outputs)
            del outputs
            denoise.enqueue(out := gpu.array(IMAGES[..., :16]), out)
    finally:
        gc.enable()
    assert not gpu.held
    for stream in list(gpu.queues):
        gpu.cuStreamSynchronize(stream)  # This fails on work that outlived its memory.
    assert_array_equal(out.values, flip(IMAGES[..., :16]))


def test_every_failed_call_is_reported_and_leaks_nothing(gpu):
    array = gpu.array(IMAGES)

    def use():
        with load() as denoise:
            denoise(IMAGES)
            denoise.enqueue(array, array)

    use()
    # Capturing is tested below, and a failure to clean up has no caller to tell.
    apart = ("Capture", "GraphInst", "Destroy", "Free", "Unload", "Ctx", "Synchronize")
    names = {name for name in gpu.calls if not any(word in name for word in apart)}
    assert len(names) >= 14
    for gpu.failing in sorted(names):
        with pytest.raises(ToolkitError, match=f"{gpu.failing} failed with CUDA_ERROR_OUT_OF"):
            use()
    gc.collect()
    assert not gpu.held


def test_an_engine_that_cannot_be_captured_runs_with_a_warning(gpu):
    gpu.failing = "cuGraphInstantiate"
    with pytest.warns(ToolkitWarning, match="without a CUDA graph"):
        assert_array_equal(load()(IMAGES), flip(IMAGES))


def test_an_engine_whose_output_has_another_shape_is_not_run(gpu, monkeypatch):
    monkeypatch.setattr("fake_gpu.FakeEngine.get_tensor_shape", lambda *_: (1, 1, 32, 48))
    with pytest.raises(ToolkitError, match=r"gives \(1, 1, 32, 48\)"):
        load()(IMAGES)
    assert gpu.clock == 0


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_tensorrt_rtx_is_not_used_on_a_gpu_that_its_engines_do_not_run_on(monkeypatch, capability):
    gpu = FakeGpu(monkeypatch, flip).with_tensorrt().with_torch()
    gpu.capability = capability
    assert runtimes.choose("module", None, "cuda") == ("torch", "cuda")
    with pytest.raises(UnavailableError, match=r"do not run on Fake GPU.*\n.*--runtime torch"):
        load()
    # It still builds engines for other machines, which are marked as not run.
    assert target_gpu() is None and not gpu.engines


def test_tensorrt_rtx_captures_for_itself_and_gets_its_kernels_back(monkeypatch):
    gpu = FakeGpu(monkeypatch, flip).with_tensorrt()
    for _ in range(2):
        assert_array_equal(load()(IMAGES), flip(IMAGES))
    assert [engine.restored for engine in gpu.engines] == [None, b"kernels"]
    assert gpu.engines[0].cuda_graph_strategy == trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
    assert "cuStreamBeginCapture" not in gpu.calls
    assert gpu.engines[0].memory == 64 * 16 * 24


@pytest.mark.parametrize("seed", range(12))
def test_device_arrays_take_their_place_on_the_callers_stream(gpu, seed):
    gpu.random.seed(seed)
    own, given = [(5, None), (None, 5), (5, 6)][seed % 3]
    denoise, seen = load(batch=1 + seed % 4), []
    source = gpu.array(IMAGES * np.nan, own)
    out = source if seed % 2 else gpu.array(IMAGES * 0)
    denoise.enqueue(warm := gpu.array(IMAGES), warm)
    gpu.calls.clear()
    gpu.queue(5, lambda: np.copyto(source.values, IMAGES))
    assert denoise.enqueue(source, out, stream=given) is out
    assert not {"cuStreamSynchronize", "cuMemHostAlloc", "cuMemAlloc"}.intersection(gpu.calls)
    gpu.queue(given or own, lambda: seen.append(out.values.copy()))
    gpu.cuStreamSynchronize(given or own)
    assert_array_equal(seen[0], flip(IMAGES))
    denoise.wait()


def test_a_call_gives_an_array_of_the_callers_library(gpu, monkeypatch):
    kind = type("GPUArray", (SimpleNamespace,), {"__module__": "pycuda.gpuarray"})
    maker = SimpleNamespace(empty_like=lambda x: kind(**vars(gpu.array(x.values * 0))))
    monkeypatch.setitem(arrays.sys.modules, "pycuda.gpuarray", maker)
    clean = load()(kind(**vars(gpu.array(IMAGES[0]))))
    assert isinstance(clean, kind)
    assert_array_equal(clean.values, flip(IMAGES[0]))


def test_nan_on_the_device_is_reported_once_by_wait_close_or_the_next_size(gpu):
    denoise, bad = load(), IMAGES.copy()
    bad[-1, -1, 0] = np.inf
    good, small = gpu.array(IMAGES), gpu.array(IMAGES[..., :16].copy())
    for notice in (denoise.wait, lambda: denoise.enqueue(small, small), denoise.close):
        denoise.enqueue(source := gpu.array(bad), source)
        denoise.enqueue(good, good)
        with pytest.raises(ToolkitError, match="NaN or infinite"):
            notice()
        denoise.wait()


def test_a_check_for_nan_that_does_not_work_is_noticed(gpu):
    gpu.cuLaunchKernel = lambda *arguments: None
    with pytest.raises(ToolkitError, match="check for NaN does not work"):
        load().enqueue(source := gpu.array(IMAGES), source)


def test_arrays_that_would_be_misread_are_refused(gpu, tiny_onnx):
    denoise, good, elsewhere, private = load(), *(gpu.array(IMAGES) for _ in range(3))
    address = good.values.ctypes.data
    gpu.owners = {elsewhere.values.ctypes.data: (1, 0), private.values.ctypes.data: (0, 3)}
    for source, out, message in [
        (gpu.array(IMAGES.astype(np.int16)), good, "holds int16"),
        (gpu.array(IMAGES.astype(">f4")), good, "holds >f4"),
        (gpu.array(np.asfortranarray(IMAGES)), good, "not contiguous"),
        (gpu.array(IMAGES[0, 0]), good, "cannot take the shape"),
        (good, None, "cannot make a SimpleNamespace"),
        (good, IMAGES, "ndarray is not on a GPU"),
        (good, gpu.array(IMAGES[1:]), r"`out` is \(10, 16, 24\)"),
        (good, gpu.array(IMAGES, data=(address, True)), "read-only"),
        (good, gpu.array(IMAGES, data=(address + 4, False)), "overlaps"),
        (elsewhere, good, "on GPU 1, and the model on GPU 0"),
        (good, private, "autoprimaryctx"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            denoise.enqueue(source, out)
    with pytest.raises(ToolkitError, match="str is not a CUDA stream"):
        denoise.enqueue(good, good, stream="default")
    with pytest.raises(ToolkitError, match="model is on the CPU"):
        toolkit.load(tiny_onnx)(good)
    denoise.wait()
    assert_array_equal(good.values, IMAGES)


def test_onnxruntime_is_bound_to_our_buffers_and_stream_at_a_fixed_size(
    monkeypatch, tiny, tiny_onnx
):
    pytest.importorskip("onnxruntime")
    gpu = FakeGpu(monkeypatch).with_onnxruntime()
    output = toolkit.load(tiny_onnx, runtime="onnxruntime", device="cuda")(IMAGES)
    assert max_error(output[:, None], reference(tiny, IMAGES[:, None])) < 0.05
    assert gpu.sessions[-1].settings["use_tf32"] == "0"
    assert gpu.sessions[-1].get_inputs()[0].shape == [1, 1, 16, 24]
    assert gpu.calls.count("cuGraphLaunch") == 1 + len(IMAGES)
    # A file that was verified on a CPU is verified again on the GPU.
    monkeypatch.setattr(gpu, "cuMemcpyAsync", lambda *arguments: None)
    with pytest.raises(VerificationError):
        toolkit.load(tiny_onnx, runtime="onnxruntime", device="cuda").prepare(17, 17)


def test_onnxruntime_gets_a_graph_with_no_more_nodes_than_a_plain_one(monkeypatch, tiny):
    ort = pytest.importorskip("onnxruntime")
    gpu, graphs = FakeGpu(monkeypatch).with_onnxruntime(), []
    session = ort.InferenceSession
    monkeypatch.setattr(
        ort, "InferenceSession", lambda g, *a, **k: graphs.append(g) or session(g, *a, **k)
    )
    images = np.tile(IMAGES[:1, None], (1, 1, 3, 2))
    output = toolkit.load(tiny, runtime="onnxruntime", device="cuda")(images)
    assert gpu.sessions and max_error(output, reference(tiny, images)) < 0.05
    model = resolve(tiny).module
    plain = trace(Contract(model.network, replace(model.spec, size=(48, 48), batch=1)).eval())
    assert len(onnx.load_from_string(graphs[-1]).graph.node) < 0.9 * len(plain.graph.node)


def test_each_librarys_stream_is_understood():
    streams = [9, SimpleNamespace(handle=9), SimpleNamespace(ptr=9)]
    streams.append(SimpleNamespace(__cuda_stream__=lambda: (0, 9)))
    assert {arrays.stream_handle(stream) for stream in streams} == {9}
    assert arrays.stream_handle(0) == 1
