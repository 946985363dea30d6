"""ONNX Runtime. Its CUDA path has never run on a GPU."""

import functools
import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from types import ModuleType
from typing import Any

import numpy as np
import onnx.parser

from toolkit.errors import ToolkitError, UnavailableError, first_line, require
from toolkit.gpu.driver import Cuda, gpu
from toolkit.gpu.pipeline import Bound, Pipeline
from toolkit.runtimes import Batch, Runtime, out_of_memory
from toolkit.runtimes.threads import thread_count, thread_limit
from toolkit.spec import AXES, INPUT, OUTPUT, Precision, Shape, Spec

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
EXTRAS = {"cpu": "cpu", "cuda": "gpu"}


def check(device: str) -> str:
    ort = require("onnxruntime", EXTRAS[device])
    if PROVIDERS[device] not in ort.get_available_providers():
        raise UnavailableError(
            'This onnxruntime has no CUDA provider.\nUninstall it, then: pip install ".[gpu]"'
        )
    if device == "cpu":
        return str(ort.__version__)
    name = gpu().name
    _try_cuda(ort)
    return f"{ort.__version__} on {name}"


def precisions(device: str) -> set[Precision]:
    return {"int8"} if device == "cpu" else {"fp16"}


def start(program: bytes, spec: Spec, shape: Shape, device: str, workers: int = 1) -> Runtime:
    if device == "cuda":
        spec.check_suits_gpu()
        cuda = Cuda()
        return Pipeline(cuda, shape, lambda: _bind(cuda, program, shape))
    return WholeGraph(program, (thread_limit() or 0) if workers == 1 else thread_count() // workers)


class WholeGraph:
    """A graph on ONNX Runtime's own threads: so many, or with 0 as many as it likes."""

    def __init__(self, graph: bytes, threads: int) -> None:
        self._session = _cpu_session(graph, threads)

    def run(self, batch: Batch) -> Batch:
        with _explained(batch.shape):
            return np.asarray(self._session.run(None, {INPUT: batch})[0])


def _bind(cuda: Cuda, graph: bytes, shape: Shape) -> Bound:
    ort, stream = require("onnxruntime", "gpu"), cuda.stream()
    session = _cuda_session(graph, shape, device_id=cuda.ordinal, user_compute_stream=stream)
    source, target = (cuda.memory(4 * math.prod(shape)) for _ in range(2))
    binding = session.io_binding()
    binding.bind_input(INPUT, "cuda", cuda.ordinal, np.float32, shape, source)
    binding.bind_output(OUTPUT, "cuda", cuda.ordinal, np.float32, shape, target)
    options = ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def enqueue() -> None:
        with _explained(shape):
            session.run_with_iobinding(binding, options)

    cuda.call("cuMemsetD32Async", source, 0, math.prod(shape), stream)
    # ONNX Runtime's own CUDA graphs belong to the thread that recorded them.
    return Bound(source, target, stream, cuda.captured(enqueue, stream))


@contextmanager
def _explained(shape: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its errors share no base class.
        if re.search("Failed to allocate|out of memory|ALLOC_FAILED", str(error)):
            raise out_of_memory(shape) from error
        raise ToolkitError(
            f"ONNX Runtime cannot run the graph on {shape}: {_cause(error)}.\n"
            "Export it for that size with --res."
        ) from error


def _cause(error: Exception) -> str:
    """It buries CUDA's faults among C++ signatures and the machine's name."""
    fault = re.search(r"CU\w+ failure [^;]*[^; ]", str(error))
    return fault[0] if fault else first_line(error)


def _cpu_session(graph: bytes, threads: int) -> Any:
    options = require("onnxruntime", "cpu").SessionOptions()
    options.intra_op_num_threads = threads
    return _session(graph, options, "cpu", {})


def _cuda_session(graph: bytes, shape: Shape, **settings: int) -> Any:
    """No node may run on the CPU. With the sizes fixed, those that compute shapes fold away."""
    options = require("onnxruntime", "gpu").SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for axis, name in AXES.items():
        options.add_free_dimension_override_by_name(name, shape[axis])
    session = _session(graph, options, "cuda", settings | {"use_tf32": 0})
    # Without CUDA it can make a working CPU session instead.
    if session.get_providers()[0] != PROVIDERS["cuda"]:
        raise UnavailableError(
            "ONNX Runtime cannot use CUDA here.\nCheck the driver, CUDA and cuDNN, or use the CPU."
        )
    return session


def _session(graph: bytes, options: Any, device: str, settings: dict[str, int]) -> Any:
    ort = require("onnxruntime", EXTRAS[device])
    options.log_severity_level = 4  # What matters is raised.
    provider = (PROVIDERS[device], {key: str(value) for key, value in settings.items()})
    try:
        return ort.InferenceSession(graph, options, [provider], enable_fallback=False)
    except Exception as error:  # As above.
        raise (UnavailableError if device == "cuda" else ToolkitError)(
            f"ONNX Runtime cannot load the graph on {device}: {_cause(error)}.\n"
            "Run `toolkit doctor`, or choose another runtime."
        ) from error


@functools.cache
def _try_cuda(ort: ModuleType) -> None:
    """The provider is listed with or without its libraries; only a session tells."""
    with redirect_stdout(io.StringIO()):  # It prints what it cannot find.
        ort.preload_dlls()
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[1] x) => (float[1] y) { y = Abs(x) }'
    graph = onnx.parser.parse_model(text).SerializeToString()
    _cuda_session(graph, (1, 1, 1, 1), device_id=gpu().ordinal)
